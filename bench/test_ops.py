"""Dropout and BatchNorm, on shapes from real models."""

import pytest

from bench.cases import batch_norm, cases, dtypes, empty, epilogues
from fastreg import _workloads

DROPOUT = {
    "tiny": (32, 64),
    "mlp": (128, 256),
    "gpt": (8, 128, 1024),
    "bert": (16, 512, 768),
    "attention": (8, 12, 512, 512),
}
BATCH_NORM = {
    "mlp": (128, 256),
    "wide_mlp": (1024, 1024),
    "cifar": (128, 16, 32, 32),
    "resnet_stem": (32, 64, 112, 112),
    "resnet_2": (32, 128, 28, 28),
    "resnet_4": (32, 2048, 7, 7),
    "mobilenet": (32, 96, 14, 14),
}


@dtypes
@cases(DROPOUT)
def test_dropout(race_op, shape, layout, dtype):
    x = empty(shape, layout, dtype)
    race_op("dropout" if x.numel() >= 2**20 else "dropout, small", _workloads.dropout(x))


@dtypes
@cases({"gpt": (8, 128, 4096)})
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_activation_dropout(race_op, activation, shape, layout, dtype):
    race_op(
        "activation + dropout", _workloads.dropout(empty(shape, layout, dtype), 0.1, activation)
    )


@dtypes
@cases(BATCH_NORM, ("nchw", "nhwc"))
@epilogues
def test_batch_norm(race_op, family, shape, layout, dtype):
    race_op(family, batch_norm(family, empty(shape, layout, dtype)))


@dtypes
@cases({"efficientnet": (32, 144, 28, 28)}, ("nchw", "nhwc"))
@pytest.mark.parametrize("activation", ["silu", "hardswish"])
def test_batch_norm_smooth(race_op, activation, shape, layout, dtype):
    race_op(
        "BN + smooth activation", _workloads.batch_norm(empty(shape, layout, dtype), activation)
    )
