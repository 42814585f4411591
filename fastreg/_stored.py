"""What pickles call fastreg's objects, and the migrations that open those of older releases.

A pickle names each class and function by its module. So that files can move, each is stored under a
public package. `tests/stored` has files that release 0.2.2 wrote, when that was not yet so.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastreg import nn, optim, reference
from fastreg._augment import Augment
from fastreg._augment.draws import Settings
from fastreg._compile import backend
from fastreg._compile.explain import explain
from fastreg._compile.explanation import Explanation, Site
from fastreg._early_stopping import EarlyStopping
from fastreg._early_stopping.weights_file import WeightsFile
from fastreg._ops.batch_norm import batch_norm, fused, torch_order
from fastreg._ops.dropout import apply_mask, drop_path, dropout, dropout_with_mask
from fastreg.reference._augment_params import AugmentParams
from fastreg.reference._mask import Mask

State = dict[str, Any]

# What is not public, but is part of a pickled object or is called by a model that torch.fx traced.
# Each is stored as `fastreg.<name>`, so these names must stay.
_INTERNAL: dict[str, Any] = {
    "_AugmentSettings": Settings,
    "_ExplanationSite": Site,
    "_WeightsFile": WeightsFile,
    "_compile_backend": backend,
    "_fused_batch_norm": fused,
    "_torch_order": torch_order,
}


def _positional_batch_norm(x: Tensor, *values: Any) -> Tensor:
    """What a model that torch.fx traced under release 0.2.2 calls. Loading it traces it anew."""
    names = """
        running_mean running_var batches weight bias residual training momentum eps dim_order
        activation slope p path_p scale_by_keep generator group ranks
    """
    y: Tensor = fused(x, **dict(zip(names.split(), values, strict=True)))
    return y


# Where each object was in release 0.2.2.
_OLD_PATHS: dict[str, Any] = {
    "fastreg._augment.draws.Settings": Settings,
    "fastreg._augment.module.Augment": Augment,
    "fastreg._augment_params.AugmentParams": AugmentParams,
    "fastreg._batch_norm.batch_norm": batch_norm,
    "fastreg._batch_norm.fused": _positional_batch_norm,
    "fastreg._dropout.apply_mask": apply_mask,
    "fastreg._dropout.drop_path": drop_path,
    "fastreg._dropout.dropout": dropout,
    "fastreg._dropout.dropout_with_mask": dropout_with_mask,
    "fastreg._early_stopping.EarlyStopping": EarlyStopping,
    "fastreg._explain.Explanation": Explanation,
    "fastreg._explain.Site": Site,
    "fastreg._explain.explain": explain,
    "fastreg._mask.Mask": Mask,
    "fastreg.optim._groups.param_groups": optim.param_groups,
    "fastreg.optim._sgd.SGD": optim.SGD,
    "fastreg.reference._sgd.SgdOptions": reference.SgdOptions,
    "fastreg.reference._sgd.sgd_step": reference.sgd_step,
}

# Release 0.2.2 stored AugmentParams' table without the names of its columns.
_OLD_COLUMNS = [
    *("top", "left", "flip", "angle", "translate", "translate", "scale"),
    *("brightness", "contrast", "saturation", "hue", "noise"),
    *(["erase"] * 4 + ["cutout"] * 4 + ["cutmix"] * 4),
    "mixup",
]


def install(root: ModuleType) -> None:
    """Called once, when `root`, the package, has all its public names."""
    _name_publicly(root)
    torch.serialization.add_safe_globals([AugmentParams, Mask])
    for path, target in _OLD_PATHS.items():
        _keep_path(path, target)
    _complete_state(AugmentParams, lambda: {"columns": _OLD_COLUMNS})
    _complete_state(EarlyStopping, lambda: {"_file": WeightsFile()})


def _name_publicly(root: ModuleType) -> None:
    for package in root, nn, optim, reference:
        for name in package.__all__:
            public = getattr(package, name)
            if not isinstance(public, ModuleType):
                public.__module__ = package.__name__
    for name, internal in _INTERNAL.items():
        internal.__module__ = root.__name__
        internal.__qualname__ = name
        setattr(root, name, internal)


def _keep_path(path: str, target: Any) -> None:
    """Let pickles find `target` at `path`, whose module may be gone."""
    module_name, _, name = path.rpartition(".")
    module = sys.modules.setdefault(module_name, ModuleType(module_name))
    vars(module).setdefault(name, target)
    if isinstance(target, type):
        torch.serialization.add_safe_globals([(_blank_maker(target), path)])


def _blank_maker(kind: Any) -> type:
    """What an old path stands for under `weights_only=True`, which looks classes up by their path.

    It can only make a blank `kind`, and torch fills that in only if `kind` itself is allowed. So an
    old path is exactly as trusted as the class is.
    """
    return type(kind.__name__, (), {"__new__": lambda _, *fields: kind.__new__(kind, *fields)})


def _complete_state(kind: Any, added: Callable[[], State]) -> None:
    """Supply the entries that `kind`'s state has gained, where an older pickle lacks them."""
    restore = getattr(kind, "__setstate__", lambda self, state: self.__dict__.update(state))
    kind.__setstate__ = lambda self, state: restore(self, added() | state)
