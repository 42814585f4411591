"""Whole training steps of public models: `python -m bench --models`.

Ours is the back end with fastreg's SGD. The peers have `SGD(fused=True)`. A GPU gets larger batches
and bfloat16 autocast.
"""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fastreg
from bench.memory import allocated
from fastreg._compile import backend

# Batch sizes on a CPU.
IMAGES = {
    "resnet18": 16,
    "resnet50": 8,
    "densenet121": 8,
    "mobilenet_v2": 16,
    "mobilenet_v3_large": 16,
    "efficientnet_b0": 16,
}
# The batch size on a CPU, the length, the width, the heads and the layers.
TEXT = {
    "encoder": (8, 256, 384, 12, 6),
    "bert": (4, 128, 768, 12, 12),
    "gpt2": (4, 512, 256, 4, 4),
}


def build(name, scale, tiny):
    if name in IMAGES:
        models = pytest.importorskip("torchvision.models")
        shape = (2, 3, 32, 32) if tiny else (IMAGES[name] * scale, 3, 224, 224)
        return getattr(models, name)(), torch.randn(shape)
    batch, length, width, heads, layers = (2, 8, 32, 4, 2) if tiny else TEXT[name]
    batch *= scale
    if name == "encoder":
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True)
        return nn.TransformerEncoder(layer, layers), torch.randn(batch, length, width)
    library = pytest.importorskip("transformers")
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers}
    if name == "bert":
        model = library.BertModel(library.BertConfig(**sizes, intermediate_size=4 * width))
    else:
        model = library.GPT2Model(library.GPT2Config(**sizes, use_cache=False))
    return model, torch.randint(30000, (batch, length))


class Step:
    def __init__(self, model, x, compiler, kind):
        model = copy.deepcopy(model)
        # So small a rate that the work stays the same.
        self.optimizer = kind(model.parameters(), 1e-6, 0.9, weight_decay=1e-4, fused=True)
        self.model, self.x = torch.compile(model, backend=compiler) if compiler else model, x

    def forward(self):
        with torch.autocast("cuda", torch.bfloat16, enabled=self.x.is_cuda):
            return tree_leaves(self.model(self.x))[0].float().sin().mean()

    def __call__(self):
        self.forward().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


@pytest.mark.parametrize("case", [*(f"{m}-{f}" for m in IMAGES for f in ("nchw", "nhwc")), *TEXT])
def test_step(race, pytestconfig, case):
    option, (name, _, layout) = pytestconfig.option, case.partition("-")
    gpu = option.gpu and not option.rehearse
    torch.compiler.reset()
    torch.manual_seed(0)
    model, x = (
        t.to("cuda" if gpu else "cpu") for t in build(name, 8 if gpu else 1, option.rehearse)
    )
    if layout == "nhwc":
        model, x = (t.to(memory_format=torch.channels_last) for t in (model, x))
    ours = Step(model, x, backend, fastreg.optim.SGD)
    peers = {"eager": Step(model, x, None, torch.optim.SGD)}
    if not option.no_compile:
        peers["compile"] = Step(model, x, "inductor", torch.optim.SGD)
    row = race("training step", ours, peers, rounds=5)
    steps = {"ours": ours, **peers}
    held = {f"Held, {name}": allocated(step.forward, gpu)[0] for name, step in steps.items()}
    peaks = {f"Peak, {name}": allocated(step, gpu)[1] for name, step in steps.items()}
    row.memory = held | peaks
