"""The GPU benchmarks: `python -m bench --gpu`. Large cases overflow an H100's 50 MB of L2."""

import pytest
import torch

from bench.cases import (
    ADAMW_MODELS,
    MEAN,
    MODELS,
    STD,
    TRAINING_RECIPE,
    adamw_families,
    batch_norm,
    cases,
    dtypes,
    empty,
    epilogues,
    race_adamw,
    race_adamw_bf16,
    race_sgd,
    regularizers,
    weights_of,
)
from fastreg import Augment, _workloads

DROPOUT = {"bert": (64, 512, 768), "gpt": (32, 1024, 4096), "attention": (32, 12, 1024, 1024)}
SMALL_DROPOUT = {"mlp": (128, 256), "medium": (8, 128, 1024), "cached": (16, 512, 768)}
RESNET_50 = {
    f"c{channels}s{side}": (256, channels, side, side)
    for side, widths in {
        112: [64],
        56: [64, 128, 256],
        28: [128, 256, 512],
        14: [256, 512, 1024],
        7: [512, 2048],
    }.items()
    for channels in widths
}
SMALL_BATCH_NORM = {
    "mlp": (128, 256),
    "cifar": (128, 16, 32, 32),
    "resnet_3": (32, 256, 14, 14),
    "resnet_4": (32, 512, 7, 7),
}

# A small case's kernels end before the host has queued the next, so it is timed both ways.
clocks = pytest.mark.parametrize("clock", ["events", "graph"])


@pytest.fixture
def make(pytestconfig):
    if pytestconfig.option.rehearse:
        return lambda shape, *rest: empty([min(size, 8) for size in shape], *rest)
    return lambda *arguments: empty(*arguments, "cuda")


@dtypes
@cases(DROPOUT)
def test_dropout(race_op, make, shape, layout, dtype):
    race_op("dropout", _workloads.dropout(make(shape, layout, dtype)))


@dtypes
@cases(SMALL_DROPOUT)
@clocks
def test_small_dropout(race_op, make, clock, shape, layout, dtype):
    race_op("dropout, within L2", _workloads.dropout(make(shape, layout, dtype)), clock)


@dtypes
@cases({"gpt": DROPOUT["gpt"]})
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_activation_dropout(race_op, make, activation, shape, layout, dtype):
    race_op("activation + dropout", _workloads.dropout(make(shape, layout, dtype), 0.1, activation))


@dtypes
@cases(SMALL_BATCH_NORM, ("nchw", "nhwc"))
@clocks
def test_small_batch_norm(race_op, make, clock, shape, layout, dtype):
    race_op("BN + ReLU, within L2", batch_norm("BN + ReLU", make(shape, layout, dtype)), clock)


@pytest.mark.parametrize("model", MODELS)
@regularizers
@clocks
def test_sgd(race, make, clock, model, extras):
    race_sgd(race, weights_of(model, device=make([1], "nchw", None).device), extras, clock)


def adamw_weights(make, model, dtype):
    return [make(shape, "nchw", dtype).normal_(0, 0.03) for shape in ADAMW_MODELS[model]]


@pytest.mark.parametrize("model", ADAMW_MODELS)
@adamw_families
@clocks
def test_adamw(race, make, clock, model, family, extras):
    race_adamw(race, adamw_weights(make, model, torch.float32), family, extras, clock)


@pytest.mark.parametrize("model", ADAMW_MODELS)
def test_adamw_bf16(race, make, model):
    race_adamw_bf16(race, adamw_weights(make, model, torch.bfloat16))


@pytest.mark.parametrize("name", ["dropout", "BN", "BN + ReLU", "BN + add + ReLU"])
def test_host_time(race_op, make, name):
    x = make((4, 16, 4, 4), "nchw", torch.float32)
    op = _workloads.dropout(x) if name == "dropout" else batch_norm(name, x)
    race_op("host time", op, clock="host")


def test_augment(race, make):
    """The peer does no augmentation: it only casts and normalises."""
    images = make((64, 3, 224, 224), "nchw", torch.uint8).random_()
    ours = Augment(**TRAINING_RECIPE, mean=MEAN, std=STD)
    mean, std = (torch.tensor(v, device=images.device).view(3, 1, 1) * 255 for v in (MEAN, STD))
    peers = {"eager": lambda: (images - mean).div_(std)}
    race("crop + flip + jitter", lambda: ours(images), peers, 5 * images.numel())


# Last, since it takes longest, and a run may be cut short.
@dtypes
@cases(RESNET_50, ("nchw", "nhwc"))
@epilogues
def test_batch_norm(race_op, make, family, shape, layout, dtype):
    race_op(family, batch_norm(family, make(shape, layout, dtype)))
