"""The random draws of an augmentation, which the kernels apply."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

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


@lru_cache(maxsize=256)
def constant(
    values: tuple[object, ...], device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Cached, since a copy to a GPU would wait for it."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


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
        start, width = COLUMN[name], len(FIELDS[name])
        return self.table.select(1, start) if width == 1 else self.table.narrow(1, start, width)

    def own_share(self, height: int, width: int) -> Tensor:
        """How much of each output image is its own, once CutMix's box is clipped to the image."""
        device = self.table.device
        size = constant((height, width), device)
        corners = self.cutmix.view(-1, 2, 2).ceil().clamp_(constant((0,), device), size)
        starts, ends = corners.unbind(1)
        rows, columns = (ends - starts).relu_().div_(size).unbind(1)
        own = self.mixup
        return torch.addcmul(own, own, rows * columns, value=-1)


torch.serialization.add_safe_globals([AugmentParams])
