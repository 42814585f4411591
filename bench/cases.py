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


MODELS = {"mlp": [(256, 784), (256,), (256,), (10, 256), (10,)], "resnet50": resnet50_shapes()}


def weights_of(model, dtype=torch.float32, device="cpu"):
    return [torch.randn(shape, dtype=dtype, device=device) * 0.03 for shape in MODELS[model]]


def race_sgd(race, weights, extras, clock="events"):
    step = partial(_workloads.sgd, weights, **extras)
    peers = {"eager": step(False), "fused": step(False, fused=True)}
    family = "SGD + L1 + max-norm" if extras else "SGD"
    race(family, step(True), peers, 5 * sum(w.nbytes for w in weights), clock)


MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TRAINING_RECIPE = {
    "padding": 4,
    "hflip": 0.5,
    "brightness": 0.4,
    "contrast": 0.4,
    "saturation": 0.4,
}
