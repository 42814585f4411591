"""Modules. The drop-ins have torch's arguments, attributes and state_dict keys."""

from fastreg.nn.batch_norm import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    SyncBatchNorm,
    timm_sync_class,
)
from fastreg.nn.convert import register_quantized_forms, to_torch
from fastreg.nn.dropout import Dropout, DropPath, _PlainDropPath
from fastreg.nn.norm_act import NormAct, _PlainNormAct

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "DropPath",
    "Dropout",
    "NormAct",
    "SyncBatchNorm",
    "to_torch",
]

# Pickles name these by this package, as fastreg/_stored.py has them do for the public classes.
_PlainDropPath.__module__ = __name__
_PlainNormAct.__module__ = __name__

register_quantized_forms()


def __getattr__(name: str) -> type[SyncBatchNorm]:
    """How a pickle finds the one class whose making imports timm."""
    if name == "_SyncBatchNormAct":
        return timm_sync_class()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
