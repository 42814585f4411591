"""torch's own tools, applied to a model with fastreg's modules, keep its function."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.optim.swa_utils import AveragedModel, update_bn

import fastreg
from fastreg.nn import DropPath, NormAct, SyncBatchNorm
from tests.support import python


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 1), fastreg.nn.BatchNorm2d(4)
        self.join = NormAct(nn.BatchNorm2d(4), "gelu", 0.1, 0.1)
        self.tail = nn.Sequential(SyncBatchNorm(4), DropPath(0.1), fastreg.nn.Dropout())

    def forward(self, x):
        y = self.norm(self.conv(x))
        return self.tail(self.join(y.sin(), y))


@pytest.fixture
def x(request):
    for name in {"backend", "kernels"}.intersection(request.fixturenames):
        request.getfixturevalue(name)  # it sets the default device, so it has to come first
    return torch.randn(5, 3, 4, 4) + 1


@pytest.fixture
def model(x):
    model = Model()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model(x)
    return model.eval()


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


TOOLS = {
    "deepcopy": lambda model: model,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "save": saved_and_loaded,
    "torch_sync": nn.SyncBatchNorm.convert_sync_batchnorm,
    "our_sync": SyncBatchNorm.convert_sync_batchnorm,
    "fx": torch.fx.symbolic_trace,
    "fx_pickled": lambda model: saved_and_loaded(torch.fx.symbolic_trace(model)),
    "fx_fuse": fuse,
    "averaged": lambda model: AveragedModel(model).module,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_function_and_keys_are_kept_in_both_modes(tool, model, x, backend):
    changed = TOOLS[tool](copy.deepcopy(model))
    for training in False, True, False:
        results = []
        for one in model, changed:
            torch.manual_seed(1)
            results.append((one.train(training)(x), one.state_dict()))
        torch.testing.assert_close(*results)


def test_fx_records_the_functions(x, kernels):
    def function(x, bias):
        y, mask = fastreg.dropout_with_mask(fastreg.dropout(x, bias=bias, activation="relu"))
        y = fastreg.drop_path(y, 0.5, residual=fastreg.apply_mask(x, mask))
        return fastreg.batch_norm(y, None, None, training=True, dropout=0.1)

    results, bias = [], torch.randn(4, requires_grad=True)
    for one in function, torch.fx.symbolic_trace(function):
        torch.manual_seed(1)
        results.append(one(x, bias))
    assert torch.equal(*results)
    assert "fastreg" in results[1].grad_fn.name()


def test_fx_traces_a_module_of_ours_alone(x):
    for module in fastreg.nn.BatchNorm2d(3), NormAct(nn.BatchNorm2d(3), "relu", 0.5):
        traced = torch.fx.symbolic_trace(module.eval(), {"residual": None})
        torch.testing.assert_close(traced(x), module(x))


def test_update_bn(model, x, backend):
    batches = [x, x * 2, x - 3]
    stock = nn.Sequential(model.conv, nn.BatchNorm2d(4))
    update_bn(batches, stock)
    update_bn(batches, model)
    torch.testing.assert_close(list(model.norm.buffers()), list(stock.buffers()))
    assert [int(n.num_batches_tracked) for n in (model.join.norm, model.tail[0])] == [3, 3]


def test_conv_bn_folding(model, x, backend):
    model, x = model.double(), x.double()  # a GPU's float32 convolution rounds its weights
    block = NormAct(model.norm, "silu")
    expected = block(model.conv(x))
    folded, block.norm = fuse_conv_bn_eval(model.conv, block.norm), nn.Identity()
    torch.testing.assert_close(block(folded(x)), expected)


def test_inference_mode_and_meta_device(model, x, backend):
    expected = model(x)
    with torch.inference_mode():
        assert torch.equal(model(x), expected)
        assert not fastreg.dropout(x + 1, inplace=True).all()
    assert model.train().to("meta")(x.to("meta")).shape == expected.shape


def test_an_export_runs_without_fastreg(model, x, tmp_path):
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(model, (x,), dynamic_shapes=[batch])
    assert (
        sum(node.target is torch.ops.aten.batch_norm.default for node in program.graph.nodes) == 3
    )
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((x[:3], model(x[:3]).detach()), tmp_path / "sample.pt")
    code = """if True:
        import sys, torch
        x, expected = torch.load("sample.pt")
        torch.testing.assert_close(torch.export.load("model.pt2").module()(x), expected)
        assert "fastreg" not in sys.modules"""
    result = python("-c", code, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("strict", [False, True])
def test_export_in_training_mode(model, x, strict):
    program = torch.export.export(copy.deepcopy(model).train(), (x,), strict=strict)
    assert not any("fastreg" in str(node.target) for node in program.graph.nodes)
    exported = program.module()
    exported(x), model.train()(x)
    torch.testing.assert_close(exported.norm.running_var, model.norm.running_var)


@pytest.mark.models
def test_onnx(model, x, tmp_path):
    from onnxruntime import InferenceSession

    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"])
    session = InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x))


def test_converter_keeps_what_a_norm_has():
    group, shared, calls = object(), nn.BatchNorm1d(2, 0.5, None).eval(), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.Sequential(shared, shared, nn.SyncBatchNorm(2, process_group=group))
    first, second, third = SyncBatchNorm.convert_sync_batchnorm(model)
    assert first is second
    assert type(first) is type(third) is SyncBatchNorm
    assert first.weight is shared.weight
    assert (first.eps, first.momentum, first.training) == (0.5, None, False)
    assert third.process_group is copy.deepcopy(third).process_group is group
    first(torch.ones(3, 2))
    assert calls == [1]


def test_converter_refuses_to_lose_a_forward():
    class WithRelu(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    for odd, words in (WithRelu(2), "'1' without losing"), (nn.LazyBatchNorm1d(), "lazy '1'"):
        model = nn.Sequential(nn.BatchNorm1d(2), odd)
        with pytest.raises(TypeError, match=words):
            SyncBatchNorm.convert_sync_batchnorm(model)
        assert type(model[0]) is nn.BatchNorm1d
