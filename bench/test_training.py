"""The optimizers, and the example's whole training step."""

import importlib
from functools import partial
from pathlib import Path

import pytest
import torch

from bench.cases import (
    ADAMW_MODELS,
    MODELS,
    adamw_families,
    race_adamw,
    race_adamw_bf16,
    race_sgd,
    regularizers,
    weights_of,
)
from fastreg import _workloads


@pytest.mark.parametrize("model", MODELS)
@regularizers
def test_sgd(race, model, extras):
    race_sgd(race, weights_of(model), extras)


@pytest.mark.parametrize("model", MODELS)
def test_sgd_bf16(race, model):
    """With Kahan summation, which stock lacks. Its fused CPU step is wrong in 16 bits: no peer."""
    weights = weights_of(model, torch.bfloat16)
    step = partial(_workloads.optimizer_step, "SGD", weights)
    race("SGD, bfloat16", step(True), {"eager": step(False)}, 9 * sum(w.nbytes for w in weights))


@pytest.mark.parametrize("model", ADAMW_MODELS)
@adamw_families
def test_adamw(race, model, family, extras):
    race_adamw(race, weights_of(model), family, extras)


@pytest.mark.parametrize("model", ADAMW_MODELS)
def test_adamw_bf16(race, model):
    race_adamw_bf16(race, weights_of(model, torch.bfloat16))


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
