"""What the CPU and the GPU benchmarks share."""

from functools import partial

import pytest
import torch

from fastreg import _workloads

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
epilogues = pytest.mark.parametrize(
    "family", ["BN", "BN + ReLU", "BN + add + ReLU"], ids=["bn", "relu", "add"]
)
regularizers = pytest.mark.parametrize(
    "extras", [{}, {"l1": 1e-5, "max_norm": 1.0}], ids=["l2", "l1_max_norm"]
)
ADAMW_FAMILIES = {
    "plain": ("AdamW", {}),
    "clip": ("AdamW + clipping", {"max_grad_norm": 1.0}),
    "clip_l1_max_norm": (
        "AdamW + clipping + L1 + max-norm",
        {"max_grad_norm": 1.0, "l1": 1e-5, "max_norm": 1.0},
    ),
}
adamw_families = pytest.mark.parametrize(
    ("family", "extras"), ADAMW_FAMILIES.values(), ids=ADAMW_FAMILIES
)


def cases(shapes, layouts=("nchw",)):
    return pytest.mark.parametrize(
        ("shape", "layout"),
        [
            pytest.param(shape, layout, id=f"{name}-{'x'.join(map(str, shape))}{suffix}")
            for name, shape in shapes.items()
            for layout in (layouts if len(shape) == 4 else layouts[:1])
            for suffix in ["-nhwc" * (layout == "nhwc")]
        ],
    )


def empty(shape, layout, dtype, device="cpu"):
    memory_format = torch.channels_last if layout == "nhwc" else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format)


def batch_norm(family, x):
    return _workloads.batch_norm(x, "relu" if "ReLU" in family else None, "add" in family)


def resnet50_shapes():
    def conv(out, into, size):
        return [(out, into, size, size), (out,), (out,)]

    shapes, into = conv(64, 3, 7), 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        shapes += conv(4 * width, into, 1)
        for _ in range(blocks):
            shapes += conv(width, into, 1) + conv(width, width, 3) + conv(4 * width, width, 1)
            into = 4 * width
    return [*shapes, (1000, into), (1000,)]


def bert_base_shapes(width=768):
    def linear(out, into):
        return [(out, into), (out,)]

    norm = [(width,), (width,)]
    layer = (
        4 * linear(width, width) + linear(4 * width, width) + linear(width, 4 * width) + 2 * norm
    )
    return [(30522, width), (512, width), (2, width), *norm, *12 * layer, *linear(width, width)]


MODELS = {"mlp": [(256, 784), (256,), (256,), (10, 256), (10,)], "resnet50": resnet50_shapes()}

ADAMW_MODELS = MODELS | {"bert": bert_base_shapes()}


def weights_of(model, dtype=torch.float32, device="cpu"):
    return [torch.randn(shape, dtype=dtype, device=device) * 0.03 for shape in ADAMW_MODELS[model]]


def race_sgd(race, weights, extras, clock="events"):
    step = partial(_workloads.optimizer_step, "SGD", weights, **extras)
    peers = {"eager": step(False), "fused": step(False, fused=True)}
    family = "SGD + L1 + max-norm" if extras else "SGD"
    race(family, step(True), peers, 5 * sum(w.nbytes for w in weights), clock)


def race_adamw(race, weights, family, extras, clock="events"):
    step = partial(_workloads.optimizer_step, "AdamW", weights, **extras)
    capturable = clock == "graph" and weights[0].is_cuda
    peers = {
        "eager": step(False, capturable=capturable),
        "fused": step(False, fused=True, capturable=capturable),
    }
    passes = 8 if "max_grad_norm" in extras else 7
    race(family, step(True), peers, passes * sum(w.nbytes for w in weights), clock)


def race_adamw_bf16(race, weights):
    """With Kahan summation. The peer that is as accurate keeps float32 master weights."""
    ours = _workloads.optimizer_step("AdamW", weights, True)
    peers = {"fused": _workloads.master_weights_step(weights)}
    race("AdamW, bfloat16", ours, peers, 15 * sum(w.nbytes for w in weights))


MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TRAINING_RECIPE = {
    "padding": 4,
    "hflip": 0.5,
    "brightness": 0.4,
    "contrast": 0.4,
    "saturation": 0.4,
}
