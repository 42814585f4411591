"""Public models under the back end, against themselves without it and with the same draws."""

import copy
import importlib
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fastreg
from fastreg._compile import backend as fuser
from tests.compile.replay import Replay

pytestmark = pytest.mark.models


def torchvision(name):
    return getattr(importlib.import_module("torchvision.models"), name)(num_classes=10)


def timm(name):
    drops = {"drop_rate": 0.1} | ({} if "dense" in name else {"drop_path_rate": 0.2})
    return importlib.import_module("timm").create_model(name, num_classes=10, **drops)


def transformers(name):
    library = importlib.import_module("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = getattr(library, f"{name}Config")(**sizes, vocab_size=99, use_cache=False)
    return getattr(library, f"{name}Model")(config)


def encoder(_):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


# How many calls are BatchNorm, how many of those take their activation, and how many drop.
MODELS = {
    (torchvision, "resnet18"): (20, 17, 0),
    (torchvision, "resnet50"): (53, 49, 0),
    (torchvision, "densenet121"): (121, 121, 0),
    (torchvision, "mobilenet_v2"): (52, 35, 1),
    (torchvision, "mobilenet_v3_small"): (34, 23, 1),
    (torchvision, "efficientnet_b0"): (49, 33, 10),
    (timm, "resnet18"): (20, 17, 8),
    (timm, "resnet50"): (53, 49, 16),
    (timm, "densenet121"): (121, 121, 1),
    (timm, "mobilenetv2_100"): (52, 35, 11),
    (timm, "mobilenetv3_small_100"): (34, 23, 7),
    (timm, "efficientnet_b0"): (49, 33, 10),
    (encoder, "torch"): (0, 0, 6),
    (transformers, "Bert"): (0, 0, 5),
    (transformers, "GPT2"): (0, 0, 5),
}
models = pytest.mark.parametrize("key", MODELS, ids=lambda key: f"{key[0].__name__}-{key[1]}")


def build(key):
    torch.compiler.reset()
    library, name = key
    model = library(name)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            # As initialised, a deep network's gradients are chaotic, or with timm's zeros trivial.
            nn.init.uniform_(norm.weight, 0.3, 0.6)
            nn.init.uniform_(norm.bias, 0.4, 0.9)
    if library is transformers:
        return model, torch.randint(99, (3, 7))
    return model, torch.randn((3, 7, 32) if library is encoder else (8, 3, 32, 32))


def step(model, module, x, autocast=False):
    """The outputs, the gradients and the buffers, each as one vector."""
    torch.manual_seed(1)
    with torch.autocast("cpu", enabled=autocast):
        outputs = tree_leaves(model(x))
    sum((y * torch.arange(y.numel()).view(y.shape).sin()).sum() for y in outputs).backward()
    parts = outputs, [p.grad for p in module.parameters()], [torch.ones(1), *module.buffers()]
    return [torch.cat([t.detach().double().flatten() for t in part]) for part in parts]


def errors(found, expected):
    return [float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]


def fused_step(model, x, **options):
    twin, replay = copy.deepcopy(model), Replay()
    with replay.recording():
        return step(torch.compile(twin, backend=fuser), twin, x, **options), replay


def stock_step(model, x, replay, **options):
    model, again = copy.deepcopy(model), Replay()
    again.draws = copy.deepcopy(replay.draws)
    with again:
        found = step(model, model, x, **options)
    again.assert_all_used()
    return found


def exactly(model, x):
    return copy.deepcopy(model).double(), x.double() if x.is_floating_point() else x


def channels_last(model, x):
    if x.dim() != 4:
        return model, x
    return model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)


@models
def test_training(key):
    model, x = exactly(*build(key))
    found, replay = fused_step(model, x)
    assert max(errors(found, stock_step(model, x, replay))) < 1e-9
    norms = [a for a in replay.calls if a["op"] == "batch_norm"]
    active = sum(a["activation"] != "none" for a in norms)
    assert (len(norms), active, sum(a["p"] + a["path_p"] > 0 for a in replay.calls)) == MODELS[key]


@models
@pytest.mark.parametrize("training", [True, False], ids=["autocast", "eval"])
def test_channels_last_is_as_near_float64_as_stock(key, training):
    model, x = channels_last(*build(key))
    model.train(training)
    found, replay = fused_step(model, x, autocast=training)
    assert sum(a["op"] == "batch_norm" for a in replay.calls) == MODELS[key][0]
    exact = stock_step(*exactly(model, x), replay)
    stock = errors(stock_step(model, x, replay, autocast=training), exact)
    assert max(stock) < 0.5, "the comparison would mean nothing"
    for ours, theirs in zip(errors(found, exact), stock, strict=True):
        assert ours <= 2 * theirs + 1e-6


def t5(_):
    library = importlib.import_module("transformers")
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    return library.T5EncoderModel(library.T5Config(**sizes, vocab_size=99))


def vit(_):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 4}
    return importlib.import_module("timm").models.VisionTransformer(**sizes, attn_drop_rate=0.1)


class Padded(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        mask = torch.arange(7) < torch.tensor([[7], [4], [6]])
        return self.model(input_ids=ids, attention_mask=mask.long())


@pytest.mark.parametrize(
    "key",
    [(transformers, "Bert"), (transformers, "GPT2"), (t5, ""), (vit, ""), (encoder, "")],
    ids=lambda key: key[1] or key[0].__name__,
)
def test_transformers_draw_no_mask_through_stock(key):
    model, x = build(key)
    if key[0] in (transformers, t5):
        model, x = Padded(model), torch.randint(99, (3, 7))
    model, x = exactly(model, x)
    found, replay = fused_step(model, x)
    assert len(replay.attentions) == 2
    # T5's norms compute in float32.
    assert max(errors(found, stock_step(model, x, replay))) < (1e-5 if key[0] is t5 else 1e-9)
    with torch.profiler.profile() as profile:
        torch.compile(model, backend=fuser)(x)
    assert not [event.name for event in profile.events() if "bernoulli" in event.name]


def test_explain_on_resnet_50():
    found = fastreg.explain(*build((torchvision, "resnet50")))
    assert Counter(" ".join(site.steps) for site in found.fused) == {
        "batch_norm relu": 33,
        "batch_norm add relu": 16,
        "batch_norm": 4,
    }
    assert found.left == found.graph_breaks == []


def test_timm_keeps_its_activations_when_synchronised():
    model, x = exactly(*build((timm, "efficientnet_b0")))
    converted = fastreg.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    assert sum(isinstance(m, fastreg.nn.SyncBatchNorm) for m in converted.modules()) == 49
    assert max(errors(step(converted, converted, x), step(model, model, x))) < 1e-9
