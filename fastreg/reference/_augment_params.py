"""The random draws of an augmentation, which the kernels apply."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

# Each field's columns of the table, and the value with which it does nothing.
# csrc/common/augment.h has the same layout.
FIELDS = {
    "top": [0],
    "left": [0],
    "flip": [0],
    "angle": [0],
    "translate": [0, 0],
    "scale": [1],
    "brightness": [1],
    "contrast": [1],
    "saturation": [1],
    "hue": [0],
    "noise": [0],
    "erase": [0, 0, 0, 0],
    "cutout": [0, 0, 0, 0],
    "cutmix": [0, 0, 0, 0],
    "mixup": [1],
}
NEUTRAL = [float(value) for values in FIELDS.values() for value in values]
_OWNERS = [name for name, values in FIELDS.items() for _ in values]
COLUMN = {name: _OWNERS.index(name) for name in FIELDS}
_NEUTRAL_BYTES = array("f", NEUTRAL).tobytes()

Function = TypeVar("Function", bound=Callable[..., Any])


def is_intercepted() -> bool:
    """Whether a tracer, a dispatch mode or a `torch.func` transform sees this thread's ops."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
    )


def tensor_cache(make: Function) -> Function:
    """Caches a function that makes tensors, except where ops are intercepted.

    A fake tensor is of no use outside its mode, and a real one of none inside it.
    """
    cached = lru_cache(maxsize=256)(make)

    @wraps(make)
    def get(*arguments: Any) -> Any:
        return make(*arguments) if is_intercepted() else cached(*arguments)

    return cast(Function, get)


@tensor_cache
def constant(
    values: tuple[object, ...], device: torch.device, dtype: torch.dtype = torch.float32, /
) -> Tensor:
    """Cached, since a copy to a GPU would wait for it."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def centre_offset(size: int, crop: int) -> int:
    """Where torchvision's `center_crop` starts. It is negative if the image has to be padded."""
    if crop > size:
        return -((crop - size) // 2)
    spare = size - crop
    return (spare + spare // 2 % 2) // 2  # round(spare / 2), which a symbolic size cannot do


@dataclass(frozen=True, eq=False)
class AugmentParams:
    """One row of draws for each image. Each field is a view of `table`, and may be written to.

    Attributes:
        top, left: The crop's corner in the image; negative within the padding.
        flip: 1 to mirror, else 0.
        angle, translate, scale: As for torchvision's `affine`: degrees, and pixels as (x, y).
        brightness, contrast, saturation, hue: The factors of torchvision's `adjust_*`.
        noise: The standard deviation. `noise_key` decides the noise itself.
        erase, cutout, cutmix: Boxes as (top, left, bottom, right), which may reach past the image.
        mixup: The image's own share. Mixup and CutMix take the rest from the image before it.
    """

    table: Tensor
    noise_key: Tensor

    def __getattr__(self, name: str) -> Tensor:
        if name not in FIELDS:
            raise AttributeError(name)
        width = len(FIELDS[name])
        if width == 1:
            return self.table.select(1, COLUMN[name])
        return self.table.narrow(1, COLUMN[name], width)

    def __getstate__(self) -> dict[str, Any]:
        """With each column's field name, so that a release with another table can read it."""
        return vars(self) | {"columns": _OWNERS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        columns = state.pop("columns")
        if columns != _OWNERS:
            state["table"] = _rearranged(state["table"], columns)
        vars(self).update(state)

    def own_share(self, height: int, width: int) -> Tensor:
        """How much of each output image is its own, once CutMix's box is clipped to the image."""
        device = self.table.device
        size = constant((height, width), device)
        corners = self.cutmix.view(-1, 2, 2).ceil().clamp_(constant((0,), device), size)
        starts, ends = corners.unbind(1)
        rows, columns = (ends - starts).relu_().div_(size).unbind(1)
        own = self.mixup
        return torch.addcmul(own, own, rows * columns, value=-1)


def _rearranged(stored: Tensor, columns: list[str]) -> Tensor:
    """Today's table from one with these columns. A field that it lacks does nothing."""
    if unknown := sorted(set(columns) - set(FIELDS)):
        raise ValueError(
            f"fastreg.AugmentParams: the stored draws have the unknown fields {unknown}. "
            "Load them with the release of fastreg that saved them, or a newer one"
        )
    table = stored.new_tensor(NEUTRAL).repeat(len(stored), 1)
    for name in set(columns):
        start = columns.index(name)
        width = columns.count(name)
        table.narrow(1, COLUMN[name], width).copy_(stored.narrow(1, start, width))
    return table


def is_neutral(params: AugmentParams, first: str, last: str) -> bool:
    """Whether the fields from `first` to `last` hold the values with which they do nothing."""
    start = COLUMN[first]
    stop = COLUMN[last] + len(FIELDS[last])
    columns = params.table.numpy(force=True)[:, start:stop]  # quicker than torch's ops
    return columns.tobytes() == _NEUTRAL_BYTES[4 * start : 4 * stop] * len(columns)
