import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import fastreg
from fastreg.nn import DropPath, NormAct
from tests.support import FORMS, all_dtypes, gradients, in_form, leaf, unchanged

pytestmark = pytest.mark.usefixtures("backend")

HAS_BIAS_OPTION = "bias" in inspect.signature(nn.BatchNorm1d).parameters


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("BatchNorm1d", (6, 4)),
        ("BatchNorm1d", (6, 4, 5)),
        ("BatchNorm2d", (6, 4, 5, 3)),
        ("BatchNorm3d", (6, 4, 5, 3, 2)),
    ],
)
@pytest.mark.parametrize(
    ("options", "later"),
    [
        ({}, {}),
        ({"momentum": None, "eps": 0.1}, {}),
        ({"affine": False}, {}),
        ({"track_running_stats": False}, {}),
        ({}, {"track_running_stats": False}),
        ({"track_running_stats": False}, {"track_running_stats": True}),
        ({}, {"running_mean": None, "running_var": None}),
        ({"momentum": None}, {"num_batches_tracked": None}),
        ({"bias": False}, {}) if HAS_BIAS_OPTION else ({}, {"bias": None}),
    ],
    ids=str,
)
def test_batch_norm_is_a_drop_in(name, shape, options, later):
    ours, stock = (getattr(space, name)(4, **options).double() for space in (fastreg.nn, nn))
    assert isinstance(ours, type(stock))
    for param in stock.parameters():
        nn.init.normal_(param)
    ours.load_state_dict(stock.state_dict())
    for attribute, value in later.items():
        setattr(ours, attribute, value)
        setattr(stock, attribute, value)
    for training in True, True, False, True:
        x = torch.randn(shape).double() * 2 + 1
        torch.testing.assert_close(ours.train(training)(x), stock.train(training)(x))
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_dropout_modules():
    x = torch.ones(64, 32)
    assert isinstance(fastreg.nn.Dropout(), nn.Dropout)
    assert fastreg.nn.Dropout(0.75)(x).unique().tolist() == [0, 4]
    assert DropPath(0.75)(x).sum(1).unique().tolist() == [0, 128]
    assert DropPath(0.75, scale_by_keep=False)(x).sum(1).unique().tolist() == [0, 32]
    assert fastreg.nn.Dropout().eval()(x) is DropPath(0.5).eval()(x) is x
    assert fastreg.nn.Dropout(inplace=True)(x) is x
    assert not x.all()
    with pytest.raises(ValueError, match="got 2"):
        DropPath(2)


def one_by_one(block, x, residual):
    return block.dropout(block.activation(block.drop_path(block.norm(x)) + residual))


@pytest.mark.parametrize("frozen", [None, "norm", "dropout", "drop_path", ""])
@pytest.mark.parametrize(
    "activation", [nn.LeakyReLU(0.2), nn.ReLU(inplace=True), nn.Tanh()], ids=str
)
def test_norm_act_equals_its_children(frozen, activation):
    block = NormAct(nn.BatchNorm2d(4), activation, 0.5, DropPath(0.5, scale_by_keep=False))
    block.dropout.p = 0.25
    if frozen is not None:
        block.get_submodule(frozen).eval()
    twin = pickle.loads(pickle.dumps(block))
    x, residual = torch.randn(2, 16, 4, 3, 3)
    torch.manual_seed(1)
    y = block(x, residual)
    torch.manual_seed(1)
    torch.testing.assert_close(y, one_by_one(twin, x, residual))
    torch.testing.assert_close(block.state_dict(), twin.state_dict())


def test_norm_act_is_one_autograd_node(backend):
    if backend == "reference":
        pytest.skip("plain PyTorch does not fuse")
    y = NormAct(nn.BatchNorm1d(4), "silu", nn.Dropout(), 0.1)(torch.randn(8, 4), torch.randn(8, 4))
    assert "fastreg" in y.grad_fn.name()
    assert {f.name() for f, _ in y.grad_fn.next_functions if f} == {
        "torch::autograd::AccumulateGrad"
    }


@pytest.mark.parametrize("child", ["norm", "activation", "dropout", "drop_path"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "global", "patched"])
def test_norm_act_runs_hooks(child, kind):
    block, calls = NormAct(nn.BatchNorm1d(4), "relu", 0.5, 0.5), []
    module = block.get_submodule(child)

    def hook(module, *_):
        calls.append(module)

    x = torch.randn(8, 4, requires_grad=True)
    if kind == "patched":
        module.forward = lambda x: hook(module) or x
        block(x)
    else:
        register = nn.modules.module.register_module_forward_hook
        with getattr(module, f"register_{kind}_hook", register)(hook):
            block(x).sum().backward()
    assert calls.count(module) == 1


def test_norm_act_calls_a_subclass():
    class Doubled(nn.ReLU):
        def forward(self, x):
            return 2 * x.relu()

    x, norm = torch.randn(8, 4), nn.BatchNorm1d(4)
    torch.testing.assert_close(NormAct(norm, Doubled())(x), 2 * norm(x).relu())
    torch.testing.assert_close(NormAct(nn.GroupNorm(2, 4), "relu")(x), nn.GroupNorm(2, 4)(x).relu())


def test_norm_act_calls_a_function_that_replaces_a_child():
    block, x = NormAct(nn.BatchNorm1d(4)), torch.randn(8, 4)
    block.activation = torch.tanh
    torch.testing.assert_close(block(x), block.norm(x).tanh())


def test_a_pruned_or_parametrized_weight_is_used():
    x = torch.randn(8, 4)
    for change in (
        lambda norm: prune.custom_from_mask(norm, "weight", torch.tensor([1, 0, 1, 0])),
        lambda norm: parametrize.register_parametrization(norm, "weight", nn.Sigmoid()),
    ):
        ours, stock = change(fastreg.nn.BatchNorm1d(4)), change(nn.BatchNorm1d(4))
        torch.testing.assert_close(ours(x), stock(x))


def test_norm_act_refuses_bad_children():
    with pytest.raises(ValueError, match="activation must be"):
        NormAct(nn.BatchNorm1d(4), "swish")
    with pytest.raises(TypeError, match="norm must be a module, got 4"):
        NormAct(4)
    block, x = NormAct(nn.BatchNorm1d(4), None, 0.5), torch.randn(8, 4)
    block.dropout.p = 3
    with unchanged(*block.buffers()), pytest.raises(ValueError, match="got 3"):
        block(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_module_whose_counter_has_been_cast(momentum, dtype):
    ours, stock = (
        space.BatchNorm2d(3, momentum=momentum).type(dtype) for space in (fastreg.nn, nn)
    )
    for training in True, True, False:
        x = torch.randn(4, 3, 2, 2, dtype=dtype)
        torch.testing.assert_close(ours.train(training)(x), stock.train(training)(x))
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())


VIEWS = [
    *(lambda x, form=form: in_form(x, form) for form in FORMS),
    lambda x: in_form(x, "channels_last")[:, :2],
    lambda x: in_form(x, "channels_last")[::2],
    lambda x: in_form(x, "channels_last")[:, :1],
    lambda x: in_form(x, "channels_last").transpose(-1, -2),
    lambda x: x[:, :1].expand(x.shape),
]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 7), (4, 3, 5, 2), (4, 3, 1, 1), (4, 3, 2, 5, 2)])
def test_batch_norm_modules_give_the_layout_of_torch_on_a_cpu(shape, training):
    def steps(t):  # a dimension of one has no stride to speak of
        return [stride for size, stride in zip(t.shape, t.stride(), strict=True) if size > 1]

    for view in VIEWS:
        x = view(torch.randn(shape))
        on_cpu = torch.empty_strided(x.shape, x.stride(), device="cpu")
        name = f"BatchNorm{max(x.dim() - 2, 1)}d"
        expected = getattr(nn, name)(x.size(1), device="cpu").train(training)(on_cpu)
        for kind in getattr(fastreg.nn, name), fastreg.nn.SyncBatchNorm:
            y = kind(x.size(1)).train(training)(x)
            assert steps(y) == steps(expected)
            torch.testing.assert_close(y, kind(x.size(1)).train(training)(x.contiguous()))


@all_dtypes
@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 17, 47), (5, 131, 83)], ids=str)
def test_a_transposed_input_gives_the_bits_of_its_copy(shape, dtype, threads, backend):
    if backend == "reference":
        pytest.skip("torch's own sums depend on the layout")
    threads(3)
    x, grad = (torch.randn(shape).to(dtype)[:, :, -80:].transpose(1, 2) for _ in range(2))
    for training in True, False:
        norm, results = fastreg.nn.BatchNorm1d(x.size(1)).to(dtype).train(training), []
        for values, pulled in (leaf(x), grad), (leaf(x.contiguous()), grad.contiguous()):
            y = norm(values)
            results.append((y, *gradients(y, [values], pulled)))
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_norm_act_and_the_function_keep_the_inputs_layout():
    x = torch.randn(4, 7, 3).transpose(1, 2)
    assert fastreg.nn.BatchNorm1d(3)(x).view(4, -1).shape == (4, 21)
    assert NormAct(fastreg.nn.BatchNorm1d(3), "relu")(x).stride() == x.stride()
    assert fastreg.batch_norm(x, None, None, training=True).stride() == x.stride()


def test_a_module_under_vmap_takes_channels_last():
    norm, xs = fastreg.nn.BatchNorm2d(3).eval(), torch.randn(2, 4, 5, 5, 3).movedim(-1, 2)
    torch.testing.assert_close(torch.vmap(norm)(xs), torch.stack([norm(x) for x in xs]))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_dropout_of_a_nested_tensor(layout):
    x = torch.nested.nested_tensor([torch.ones(n, 20) for n in (9, 5)], layout=layout)
    y = fastreg.nn.Dropout(0.75)(x.requires_grad_())
    (grad,) = torch.autograd.grad(y, x, x.detach())
    for piece, grad_piece in zip(y.unbind(), grad.unbind(), strict=True):
        assert piece.unique().tolist() == [0, 4]
        assert torch.equal(piece, grad_piece)
    if layout is torch.strided:
        with pytest.raises(TypeError, match="nested tensors with the strided layout"):
            fastreg.dropout(x, activation="relu")


def test_dropout_takes_any_tensor_that_torch_draws_nothing_for():
    ones = torch.ones(3, 2, dtype=torch.int64)
    for x, p in (ones, 1), (ones[:0], 0.5):
        torch.testing.assert_close(fastreg.nn.Dropout(p)(x), nn.Dropout(p)(x))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_of_an_mkldnn_tensor(momentum):
    ours, stock = (s.BatchNorm2d(3, momentum=momentum, device="cpu") for s in (fastreg.nn, nn))
    for training in True, True, False:
        x = torch.randn(4, 3, 2, 2, device="cpu").to_mkldnn()
        results = [norm.train(training)(x).to_dense() for norm in (ours, stock)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())
