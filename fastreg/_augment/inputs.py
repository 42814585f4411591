"""Checking the images and the draws that a call is given."""

import sys

import torch
from torch import Tensor

from fastreg._arguments import FLOATS, dense_order
from fastreg._augment.draws import Settings
from fastreg.reference._augment_params import NEUTRAL, AugmentParams

# A bicubic resize overshoots [0, 1] by less. Images from 0 to 255 and normalised ones go beyond it.
_PLAUSIBLE = (-0.5, 2.0)


def refuse(name: str, expected: str, got: object) -> ValueError:
    return ValueError(f"fastreg.Augment: {name} must be {expected}, got {got}")


def check_images(
    images: Tensor, settings: Settings, mean: tuple[float, ...], std: tuple[float, ...]
) -> None:
    if type(images) is not Tensor:
        _check_type(images)
    if images.dtype != torch.uint8 and images.dtype not in FLOATS:
        raise TypeError(f"fastreg.Augment: images must be uint8 or floating, got {images.dtype}")
    shape = images.shape
    if len(shape) != 4 or 0 in shape[1:]:
        raise refuse("images", "of shape (N, C, H, W)", list(shape))
    channels = shape[1]
    if channels > 4 and shape[3] in (1, 3, 4) and len(mean) != channels:
        raise ValueError(
            f"fastreg.Augment: images must have the layout (N, C, H, W), got {list(shape)}, which "
            "looks like (N, H, W, C). Pass images.permute(0, 3, 1, 2), or, if there really are "
            f"{channels} channels, give a mean for each"
        )
    if channels not in (1, 3):
        for name, neutral in ("contrast", 1), ("saturation", 1), ("hue", 0):
            if getattr(settings, name) != (neutral, neutral):
                raise ValueError(f"fastreg.Augment: {name} needs 1 or 3 channels, got {channels}")
    for name, values in ("mean", mean), ("std", std):
        if len(values) not in (1, channels):
            raise refuse(name, f"one number or one for each of {channels} channels", values)


def _check_type(images: object) -> None:
    if not isinstance(images, Tensor):
        raise TypeError(f"fastreg.Augment: images must be a tensor, got {type(images).__name__}")
    tv_tensors = sys.modules.get("torchvision.tv_tensors")  # no dependency, and slow to import
    if tv_tensors is not None and isinstance(images, tv_tensors.Mask):
        raise TypeError(
            "fastreg.Augment: images must be images, got a tv_tensors.Mask, whose class numbers "
            "would be scaled and blended"
        )


def check_range(images: Tensor) -> None:
    """For float images that a step will clip to [0, 1]."""
    least, most = map(float, images.detach().permute(dense_order(images)).aminmax())
    if least < _PLAUSIBLE[0] or most > _PLAUSIBLE[1]:
        raise ValueError(
            "fastreg.Augment: float images must be in the range [0, 1] for a colour or noise step, "
            f"got {least:.4g} to {most:.4g}. Pass them as uint8 or divided by 255, and leave "
            "normalising to mean and std"
        )


def checked_params(params: AugmentParams, images: Tensor) -> AugmentParams:
    """The same draws, as the kernels take them."""
    if not isinstance(params, AugmentParams):
        raise TypeError(f"fastreg.Augment: params must come from sample(), got {type(params)}")
    table = params.table
    key = params.noise_key
    count = images.shape[0]
    if table.shape != (count, len(NEUTRAL)) or key.shape != (2,):
        raise refuse("params", f"for {count} images", f"a table of {list(table.shape)}")
    device = images.device
    if (
        (table.dtype, key.dtype) == (torch.float32, torch.int64)
        and table.device == key.device == device
        and table.is_contiguous()
    ):
        return params
    return AugmentParams(table.to(device, torch.float32).contiguous(), key.to(device, torch.int64))
