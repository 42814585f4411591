import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import fastreg
from tests.support import in_form, leaf

pytestmark = pytest.mark.usefixtures("one_backend")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = fastreg.nn.BatchNorm2d(4, momentum=None)
        self.second = fastreg.nn.NormAct(nn.BatchNorm2d(4), "relu", 0.2, 0.3)
        self.third = fastreg.nn.NormAct(nn.BatchNorm2d(4), nn.GELU("tanh"))
        self.dropout = fastreg.nn.Dropout(0.1, inplace=True)
        self.bias = nn.Parameter(torch.randn(4))

    def forward(self, x):
        y = self.third(self.second(self.first(x), x), x)
        y = fastreg.drop_path(self.dropout(y), 0.2, self.training, residual=x)
        y, mask = fastreg.dropout_with_mask(y.transpose(1, 3), 0.25)
        y = y + fastreg.apply_mask(x.transpose(1, 3), mask)
        return fastreg.dropout(y, 0.1, self.training, bias=self.bias, activation="silu")


def run(model, x):
    torch.manual_seed(1)
    y = model(x)
    return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()]), list(model.buffers())


@pytest.mark.parametrize(
    ("compiler", "form", "training"),
    [
        ("aot_eager", "contiguous", True),
        ("aot_eager", "channels_last", False),
        ("inductor", "channels_last", True),
    ],
)
def test_one_graph_for_all_shapes_equals_eager(compiler, form, training):
    eager = Everything().train(training)
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(copy.deepcopy(eager), backend=counter, fullgraph=True, dynamic=True)
    with torch._inductor.config.patch(fallback_random=True):
        for shape, stance in ((6, 4, 5, 3), "default"), ((9, 4, 7, 10), "fail_on_recompile"):
            x = leaf(in_form(torch.randn(shape), form))
            with torch.compiler.set_stance(stance):
                found = run(compiled, x)
            torch.testing.assert_close(found, run(eager, x))
    assert "fastreg.batch_norm" in counter.graphs[-1].code


@pytest.mark.parametrize("compiler", ["aot_eager", "fastreg"])
def test_a_module_with_a_cast_counter_and_a_transposed_input(compiler):
    ours, stock = (space.BatchNorm1d(3).type(torch.float32) for space in (fastreg.nn, nn))
    compiled = torch.compile(lambda x: ours(x).relu().view(4, -1), backend=compiler, fullgraph=True)
    x = torch.randn(4, 7, 3).transpose(1, 2)
    torch.testing.assert_close(compiled(x), stock(x).relu().reshape(4, -1))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("compiler", ["aot_eager", "fastreg"])
def test_the_bias_may_change_before_backward(compiler):
    block, x = fastreg.nn.NormAct(nn.BatchNorm1d(3), "relu"), leaf(torch.randn(8, 3))
    (expected,) = torch.autograd.grad(block(x).square().sum(), x)
    y = torch.compile(block, backend=compiler)(x)
    block.norm.bias.detach().add_(5)
    torch.testing.assert_close(torch.autograd.grad(y.square().sum(), x)[0], expected)


def test_two_calls_on_one_input_are_unrelated():
    def twice(x):
        return fastreg.dropout(x), fastreg.dropout(x)

    compiled, x = torch.compile(twice, fullgraph=True), leaf(torch.ones(4096))
    masks = torch.stack([*compiled(x), *compiled(x)]).detach() - 1
    assert ((masks @ masks.T).triu(1).abs() < 6 * 64).all()


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_checkpointing(compiler):
    def function(x):
        return checkpoint(
            lambda x: fastreg.dropout(x, activation="leaky_relu"), x, use_reentrant=False
        )

    x = leaf(torch.ones(500))
    y = torch.compile(function, backend=compiler, fullgraph=True)(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_mask_crosses_the_graph_boundary():
    x = torch.ones(5, 9)
    y, mask = torch.compile(fastreg.dropout_with_mask, backend="aot_eager", fullgraph=True)(x)
    again = torch.compile(fastreg.apply_mask, backend="aot_eager", fullgraph=True)(x, mask)
    assert torch.equal(y, again)
    assert torch.equal(y != 0, mask.to_bool())


def test_compiled_autograd():
    model, x = Everything(), leaf(torch.randn(6, 4, 5, 3))
    expected = run(model, x)[1][0]
    torch.manual_seed(1)
    loss = model(x).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    torch.testing.assert_close(x.grad, expected)


def test_optimizer_inside_a_compiled_step():
    weight = nn.Parameter(torch.ones(3))
    optimizer = fastreg.optim.SGD([weight], lr=0.1, momentum=0.5)

    @torch.compile(backend="aot_eager")
    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    step()
    step()
    torch.testing.assert_close(weight.detach(), torch.full((3,), 0.75))
