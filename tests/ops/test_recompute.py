"""A pass that is run again for the backward pass draws the same, and counts its batch once."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg._compile import backend as fuser
from tests.support import generator, leaf, unchanged

both_checkpoints = pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def fused(function, **options):
    return torch.compile(function, backend=fuser, **options)


class Recomputes(torch.autograd.Function):
    """A hand-written checkpoint on a CPU, whose two passes may be different functions."""

    @staticmethod
    def forward(ctx, first, second, x):
        ctx.second, ctx.state = second, torch.get_rng_state()
        ctx.save_for_backward(x)
        return first(x)

    @staticmethod
    def backward(ctx, grad):
        x = leaf(ctx.saved_tensors[0])
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.set_rng_state(ctx.state)
            ctx.second(x).backward(grad)
        return None, None, x.grad


def assert_gradient_is_result(function):
    """True of any function that only scales elements, if both passes scale them alike."""
    x = leaf(torch.ones(40, 25))
    y = function(x)
    y.sum().backward()
    assert len(y.unique()) > 1
    torch.testing.assert_close(x.grad, y)


def relu_dropout(x):
    return F.dropout(x.relu())


def drop_path(x):
    return x * x.new_empty(x.size(0), 1).bernoulli_(0.5).div_(0.5)


def draws_out_of_order(x):
    first = fastreg.dropout(x)
    return first + fastreg.dropout(x, 0.75) * 1


BLOCKS = [
    relu_dropout,
    lambda x: drop_path(F.dropout(x)) + x,
    draws_out_of_order,
    lambda x: fastreg.drop_path(fastreg.dropout(x), 0.5),
    lambda x: x + fastreg.dropout(x.T.contiguous().T),
    lambda x: checkpoint(relu_dropout, x, use_reentrant=False),
]


def test_a_function_inside_a_fused_model():
    block = nn.Sequential(nn.ReLU(), nn.Dropout())
    assert_gradient_is_result(fused(lambda x: Recomputes.apply(block, block, x)))


@pytest.mark.parametrize("block", BLOCKS, ids=range(len(BLOCKS)))
def test_either_pass_may_be_the_compiled_one(block):
    compiled = fused(block)
    for passes in (compiled, block), (block, compiled), (compiled, compiled):
        assert_gradient_is_result(lambda x, passes=passes: Recomputes.apply(*passes, x))


def test_one_pass_under_inductor():
    compiled = fused(relu_dropout, options={"inductor": True})
    assert_gradient_is_result(lambda x: Recomputes.apply(compiled, relu_dropout, x))


@both_checkpoints
def test_more_blocks_than_dynamo_compiles(reentrant):
    blocks = [fused(nn.Sequential(nn.ReLU(), nn.Dropout(k / 50))) for k in range(1, 13)]

    def model(x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    for _ in range(2):
        assert_gradient_is_result(model)


@both_checkpoints
@pytest.mark.parametrize("inner", [False, True], ids=["around_hooks", "around_reentrant"])
def test_nested_checkpoints(reentrant, inner):
    block = fused(relu_dropout)

    def outer(x):
        return block(checkpoint(block, block(x), use_reentrant=inner))

    assert_gradient_is_result(lambda x: checkpoint(outer, x, use_reentrant=reentrant))


def test_dropout_stays_fused_where_both_passes_run_the_same_code():
    block, x = fused(relu_dropout), leaf(torch.ones(40, 25))
    torch.manual_seed(1)
    expected = fastreg.dropout(x)
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode():
            torch.manual_seed(1)
            assert torch.equal(block(x), expected)
    torch.manual_seed(1)
    y = checkpoint(block, x, use_reentrant=False)
    assert torch.equal(y, expected)
    # Here it is a Function's backward that asks for the saved tensors.
    assert_gradient_is_result(
        lambda x: checkpoint(
            lambda x: Recomputes.apply(torch.clone, torch.clone, block(x)), x, use_reentrant=False
        )
    )


DRAWS = {
    "dropout": lambda x, g: fastreg.dropout(x, generator=g),
    "in_place": lambda x, g: fastreg.dropout(x * 1, inplace=True, generator=g),
    "with_mask": lambda x, g: fastreg.dropout_with_mask(x, generator=g)[0],
    "drop_path": lambda x, g: fastreg.drop_path(x, 0.5, generator=g),
    "no_grad": lambda x, g: x * torch.no_grad()(fastreg.dropout)(x, generator=g),
    "batch_norm": lambda x, g: fastreg.batch_norm(
        x, None, None, training=True, dropout=0.5, generator=g
    ),
}


@both_checkpoints
@pytest.mark.parametrize("draw", DRAWS.values(), ids=list(DRAWS))
def test_a_generator_that_is_not_restored_is_refused(backend, draw, reentrant):
    source = generator(1)
    y = checkpoint(draw, leaf(torch.ones(40, 25)), source, use_reentrant=reentrant)
    state = source.get_state()
    with pytest.raises(RuntimeError, match="has not restored that generator"):
        y.sum().backward()
    assert torch.equal(source.get_state(), state)


@both_checkpoints
def test_another_generators_draws_do_not_pass_for_a_restored_state(backend, reentrant):
    x, draw = leaf(torch.ones(40, 25)), DRAWS["dropout"]
    checkpoint(lambda x, g: draw(draw(x, g), g), x, generator(1), use_reentrant=reentrant)
    y = checkpoint(draw, x, generator(1), use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="has not restored that generator"):
        y.sum().backward()


@both_checkpoints
def test_a_generator_that_is_restored_is_taken(backend, reentrant):
    own = generator(1)
    default = torch.default_generator
    if own.device.type == "cuda":
        default = torch.cuda.default_generators[torch.cuda.current_device()]
    for source in (
        lambda: own.manual_seed(2),
        lambda: torch.Generator(own.device).manual_seed(2),
        lambda: default,
    ):

        def twice(x, source=source):
            g = source()
            return fastreg.drop_path(fastreg.dropout(x, generator=g), 0.5, generator=g)

        assert_gradient_is_result(lambda x, f=twice: checkpoint(f, x, use_reentrant=reentrant))


def test_a_gradient_may_be_dropped_with_a_generator(backend):
    source, x = generator(1), leaf(torch.ones(1000))
    with torch.autograd.graph.save_on_cpu():
        y = fastreg.dropout(x, generator=source)
    y.register_hook(lambda grad: fastreg.dropout(grad, generator=source))
    y.sum().backward()
    assert x.grad.unique().tolist() == [0, 4]


def assert_counted_once(model, norm, reentrant):
    x = leaf(torch.tensor([[9.0], [11.0]]))
    y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
    with unchanged(*norm.buffers()):
        y.square().sum().backward()
    assert norm.running_mean.item() == pytest.approx(10 if norm.momentum is None else 1)
    assert norm.running_var.item() == pytest.approx(2 if norm.momentum is None else 1.1)
    assert norm.num_batches_tracked == 1


@both_checkpoints
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_batch_is_counted_once(backend, momentum, reentrant):
    for model in (
        fastreg.nn.BatchNorm1d(1, momentum=momentum),
        fastreg.nn.SyncBatchNorm(1, momentum=momentum),
        fastreg.nn.NormAct(nn.BatchNorm1d(1, momentum=momentum), "silu"),
    ):
        assert_counted_once(model, getattr(model, "norm", model), reentrant)


@both_checkpoints
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, fastreg.nn.BatchNorm1d], ids=["torch", "ours"])
def test_a_fused_batch_is_counted_once(one_backend, kind, dynamic, reentrant):
    norm = kind(1)
    assert_counted_once(fused(norm, dynamic=dynamic), norm, reentrant)
    inside = kind(1)
    model = fused(lambda x: checkpoint(inside, x, use_reentrant=reentrant), dynamic=dynamic)
    assert_counted_once(model, inside, None)


@both_checkpoints
def test_a_batch_that_is_counted_before_a_graph_break_keeps_its_share(one_backend, reentrant):
    norm = nn.BatchNorm1d(1)

    @fused
    def cumulative(x):  # as timm's norms do with momentum=None
        norm.num_batches_tracked.add_(1)
        share = 1.0 / float(norm.num_batches_tracked)
        return F.batch_norm(x, norm.running_mean, norm.running_var, None, None, True, share)

    for mean in 10.0, 20.0, 60.0:
        x = leaf(torch.tensor([[mean - 1], [mean + 1]]))
        checkpoint(cumulative, x, use_reentrant=reentrant).sum().backward()
    assert norm.running_mean.item() == pytest.approx(30)


@both_checkpoints
def test_a_captured_checkpoint_may_count_outside_a_fused_op(reentrant):
    count, x = torch.tensor(0), leaf(torch.randn(4))

    def counting(x):
        count.add_(1)
        return x.sin()

    model = fused(lambda x: checkpoint(counting, x, use_reentrant=reentrant), fullgraph=True)
    model(x).sum().backward()
    torch.testing.assert_close(x.grad, x.cos())
    assert count == 2


def test_a_batch_is_counted_once_by_a_graph_that_was_traced_in_the_backward_pass(one_backend):
    norm = fastreg.nn.BatchNorm1d(1)
    compiled = torch.compile(norm, backend="aot_eager")
    assert_counted_once(compiled, norm, True)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(leaf(torch.tensor([[9.0], [11.0]])))
    assert norm.num_batches_tracked == 2


@both_checkpoints
def test_a_checkpoint_changes_no_gradient_and_no_statistic(backend, reentrant):
    plain = fastreg.nn.NormAct(nn.BatchNorm2d(3), "gelu", 0.25)
    saving, results = copy.deepcopy(plain), []
    for model, run in (
        (plain, plain),
        (saving, lambda x: checkpoint(saving, x, use_reentrant=reentrant)),
    ):
        torch.manual_seed(1)
        for size in 4, 0, 3:
            x = leaf(torch.randn(size, 3, 2, 2))
            run(x).square().sum().backward()
        results.append([x.grad, model.state_dict(), [p.grad for p in model.parameters()]])
    torch.testing.assert_close(*results, rtol=0, atol=0)
