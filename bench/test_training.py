"""The optimizer, and the example's whole training step."""

import importlib
from functools import partial
from pathlib import Path

import pytest
import torch

from fastreg import _workloads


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


def weights_of(model, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype) * 0.03 for shape in MODELS[model]]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("extras", [{}, {"l1": 1e-5, "max_norm": 1.0}], ids=["l2", "l1_max_norm"])
def test_sgd(race, model, extras):
    weights = weights_of(model)
    step = partial(_workloads.sgd, weights, **extras)
    peers = {"eager": step(False), "fused": step(False, fused=True)}
    family = "SGD + L1 + max-norm" if extras else "SGD"
    race(family, step(True), peers, 5 * sum(w.nbytes for w in weights))


@pytest.mark.parametrize("model", MODELS)
def test_sgd_bf16(race, model):
    """With Kahan summation, which stock lacks. Its fused CPU step is wrong in 16 bits: no peer."""
    weights = weights_of(model, torch.bfloat16)
    step = partial(_workloads.sgd, weights)
    race("SGD, bfloat16", step(True), {"eager": step(False)}, 9 * sum(w.nbytes for w in weights))


def test_mlp_step(race, monkeypatch, request):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    mlp = importlib.import_module("mlp")
    x, y = torch.rand(mlp.BATCH, 784), torch.randint(10, (mlp.BATCH,))

    def step(stock, wrap=lambda model: model):
        model, optimizer = mlp.build(stock)
        optimizer.param_groups[0]["lr"] = 1e-5  # fitting one batch would end in slow denormals
        return partial(mlp.train_step, wrap(model), optimizer, x, y)

    peers = {"fused": step(True)}
    if not request.config.getoption("--no-compile"):
        peers["compile"] = step(True, torch.compile)
    race("training step", step(False), peers)
