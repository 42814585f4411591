import inspect
import pickle

import pytest
import torch
from support import unchanged
from torch import nn
from torch.nn.utils import parametrize, prune

import fastreg
from fastreg.nn import DropPath, NormAct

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
