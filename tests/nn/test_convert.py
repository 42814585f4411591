"""`to_torch`, and the conversions of torch, timm and opacus."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrize, prune

import fastreg
from fastreg.nn import DropPath, NormAct, SyncBatchNorm, to_torch
from tests.support import python

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(3, 4, 1), fastreg.nn.BatchNorm2d(4), nn.ReLU()
        self.join = NormAct(fastreg.nn.BatchNorm2d(4, momentum=None), "gelu", drop_path=0.4)
        self.plain = NormAct(nn.BatchNorm2d(4), dropout=0.0)
        self.tail = nn.Sequential(DropPath(0.3, scale_by_keep=False), fastreg.nn.Dropout(0.0))
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        y = self.relu(self.norm(self.conv(x)))
        return self.tail(self.plain(self.join(y.sin(), y)))


@pytest.fixture
def x():
    return torch.randn(9, 3, 4, 4) + 1


def assert_same_function(model, other, x, modes=(True, False)):
    for training in modes:
        results = []
        for one in model, other:
            torch.manual_seed(1)
            results.append((one.train(training)(x), one.state_dict()))
        torch.testing.assert_close(*results)
        assert list(results[0][1]) == list(results[1][1])


@pytest.mark.parametrize(
    "tool",
    [
        lambda m: m,
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda m: pickle.loads(pickle.dumps(m)),
    ],
    ids=["itself", "script", "fx", "pickle"],
)
def test_the_copy_computes_the_same_with_torchs_ops(tool, x):
    model, x = Model().double(), x.double()
    twin = tool(to_torch(model))
    assert_same_function(model, twin.train(), x, modes=[True])
    assert_same_function(model, tool(to_torch(model.eval())), x, modes=[False])
    with torch.profiler.profile() as profile:
        twin(x)
    assert not any("fastreg" in event.name for event in profile.events())


@pytest.mark.parametrize(
    "name", ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm", "Dropout"]
)
def test_each_drop_in_becomes_torchs_class(name):
    ours = getattr(fastreg.nn, name)(1).eval().requires_grad_(False)
    theirs = to_torch(ours)
    assert (type(ours), type(theirs)) == (getattr(fastreg.nn, name), getattr(nn, name))
    assert repr(theirs) == repr(getattr(nn, name)(1))
    assert not theirs.training
    for kept, copied in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert not copied.requires_grad
        assert copied.data_ptr() != kept.data_ptr()


def test_the_copy_keeps_sharing_groups_pruning_and_parametrizations():
    class Group:
        def __deepcopy__(self, memo):
            raise TypeError("a process group cannot be copied")

    shared, pruned, parametrized = (fastreg.nn.BatchNorm1d(2) for _ in range(3))
    prune.custom_from_mask(pruned, "weight", torch.tensor([1, 0]))
    parametrize.register_parametrization(parametrized, "weight", nn.Sigmoid())
    synced = [kind(2, process_group=Group()) for kind in (SyncBatchNorm, nn.SyncBatchNorm)]
    model = nn.Sequential(shared, shared, *synced, pruned, parametrized)
    twin = to_torch(model)
    assert twin[0] is twin[1]
    assert twin[2].process_group is synced[0].process_group
    assert parametrize.type_before_parametrizations(twin[-1]) is nn.BatchNorm1d
    assert_same_function(model, twin, torch.randn(8, 2))
    with pytest.raises(TypeError, match="must be a module, got dict"):
        to_torch({})


def test_fuse_modules(x):
    model = Model().eval()
    folded = quantization.fuse_modules(to_torch(model), [["conv", "norm", "relu"]])
    assert type(folded.norm) is nn.Identity
    torch.testing.assert_close(folded(x), model(x), rtol=1e-5, atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("aware", [False, True], ids=["static", "qat"])
@pytest.mark.parametrize("name", ["BatchNorm2d", "BatchNorm3d"])
def test_quantization_takes_the_drop_ins_as_they_are(name, aware, x):
    x, results = x if name == "BatchNorm2d" else x[:, :, None], []
    for space in nn, fastreg.nn:
        layers = getattr(space, name)(3), space.Dropout(0.0)
        model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
        model.qconfig = quantization.default_qat_qconfig if aware else quantization.default_qconfig
        model = quantization.prepare_qat(model) if aware else quantization.prepare(model.eval())
        model(x)
        model = quantization.convert(model.eval())
        results.append(([type(layer) for layer in model], model(x)))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1])


def test_pickles_name_the_public_package():
    stored = pickle.dumps([Model(), SyncBatchNorm(2), to_torch(Model())])
    assert b"fastreg.nn" in stored
    assert b"fastreg.nn." not in stored


@pytest.mark.models
def test_opacus_replaces_the_copys_norms(x):
    from opacus.validators import ModuleValidator

    twin = to_torch(Model())
    assert len(ModuleValidator.validate(twin)) >= 3
    fixed = ModuleValidator.fix(twin)
    assert sum(type(module) is nn.GroupNorm for module in fixed.modules()) == 3
    assert fixed(x).shape == (9, 4, 4, 4)


@pytest.fixture
def timm_model(x):
    from timm.layers import BatchNormAct2d

    model = nn.Sequential(nn.BatchNorm2d(3), nn.SyncBatchNorm(3), BatchNormAct2d(3))
    model(x)
    return model


def synchronised(model):
    return SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))


@pytest.mark.models
@pytest.mark.parametrize("stored", [False, True])
def test_timm_freezes_a_synchronised_model(timm_model, x, stored):
    from timm.utils import freeze

    model = synchronised(synchronised(timm_model))
    model = pickle.loads(pickle.dumps(model)) if stored else model
    freeze(model)
    before = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(model.train()(x), timm_model.eval()(x))
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.models
def test_later_conversions_keep_timms_activation(timm_model, x):
    from timm.layers import convert_sync_batchnorm

    for convert in convert_sync_batchnorm, to_torch:
        converted = convert(synchronised(timm_model))
        assert all(isinstance(norm, nn.SyncBatchNorm) for norm in converted)
        assert_same_function(copy.deepcopy(timm_model), converted, x)
        assert_same_function(converted, synchronised(converted), x)


@pytest.mark.models
def test_a_synchronised_timm_model_opens_without_timm(timm_model, x, tmp_path):
    model = synchronised(timm_model).eval()
    torch.save((model, x, model(x).detach()), tmp_path / "model.pt")
    code = """if True:
        import sys, torch
        sys.modules["timm"] = None
        model, x, expected = torch.load("model.pt", weights_only=False)
        assert torch.equal(model(x), expected)"""
    result = python("-c", code, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
