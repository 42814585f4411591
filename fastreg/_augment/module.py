"""The Augment module: its arguments, its checks, and the labels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastreg import _backend, reference
from fastreg._arguments import probability
from fastreg._augment import draws
from fastreg._augment_params import NEUTRAL, AugmentParams, constant

Numbers = float | Sequence[float]


def _refuse(name: str, expected: str, got: object) -> ValueError:
    return ValueError(f"fastreg.Augment: {name} must be {expected}, got {got}")


def _numbers(
    name: str, value: Any, lengths: Sequence[int], low: float, high: float = math.inf
) -> tuple[Any, ...]:
    """One or more finite numbers within limits, repeated to the last of `lengths`."""
    found = value.tolist() if hasattr(value, "tolist") else value
    found = tuple(found) if isinstance(found, Sequence) else (found,)
    if len(found) not in lengths:
        raise _refuse(name, f"{' or '.join(map(str, lengths))} numbers", value)
    if not all(isinstance(v, int | float) and low <= v <= high and math.isfinite(v) for v in found):
        raise _refuse(name, f"finite and within [{low}, {high}]", value)
    return found * (lengths[-1] // len(found))


def _pixels(name: str, value: Any, lengths: Sequence[int], low: int) -> tuple[int, ...]:
    found = _numbers(name, value, lengths, low, 2**20)
    if any(v != int(v) for v in found):
        raise _refuse(name, "whole pixels", value)
    return tuple(map(int, found))


def _range(name: str, value: Any, centre: float, low: float, high: float = math.inf) -> draws.Range:
    """(min, max), or how far to go on either side of `centre`."""
    if torch.as_tensor(value).numel() == 1:
        (reach,) = _numbers(name, value, [1], 0, high)
        return max(centre - reach, low), centre + reach
    least, most = _numbers(name, value, [2], low, high)
    if least > most:
        raise _refuse(name, "(min, max)", value)
    return least, most


class Augment(torch.nn.Module):
    """Turns a batch of images into a normalised training batch, with a separate draw for each.

    The steps run in the order of the arguments, which mean what torchvision's do. In eval mode it
    only centre-crops, normalises and casts.

    Args:
        crop: The output's size, or (height, width). By default the input's.
        padding: Zeros around the image before the crop, as for `RandomCrop`.
        hflip: The probability of mirroring.
        degrees, translate, scale: As for `RandomAffine`, with bilinear interpolation.
        brightness, contrast, saturation, hue: As for `ColorJitter`, always in this order.
        noise: The standard deviation of Gaussian noise, for values in [0, 1].
        erase: The probability of `RandomErasing`.
        cutout: The side of a square to erase. Both fill with `mean`.
        mixup, cutmix: The alpha of each. With both, each image gets one of them.
        num_classes: Turns class labels into soft ones. Mixing them needs it.
        mean, std: As for `Normalize`, for values in [0, 1].
        dtype: The output's.
    """

    def __init__(
        self,
        *,
        crop: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        hflip: float = 0.0,
        degrees: Numbers = 0.0,
        translate: Numbers = 0.0,
        scale: Numbers | None = None,
        brightness: Numbers = 0.0,
        contrast: Numbers = 0.0,
        saturation: Numbers = 0.0,
        hue: Numbers = 0.0,
        noise: float = 0.0,
        erase: float = 0.0,
        cutout: int = 0,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        num_classes: int | None = None,
        mean: Numbers | None = None,
        std: Numbers | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.settings = draws.Settings(
            crop=None if crop is None else _pixels("crop", crop, [1, 2], 1),
            padding=_pixels("padding", padding, [1, 2, 4], 0),
            hflip=probability("Augment", "hflip", hflip),
            degrees=_range("degrees", degrees, 0, -math.inf),
            translate=_numbers("translate", translate, [1, 2], 0, 1),
            scale=(1, 1)
            if scale is None
            else _range("scale", _numbers("scale", scale, [2], 1e-6), 1, 0),
            brightness=_range("brightness", brightness, 1, 0),
            contrast=_range("contrast", contrast, 1, 0),
            saturation=_range("saturation", saturation, 1, 0),
            hue=_range("hue", hue, 0, -0.5, 0.5),
            noise=_numbers("noise", noise, [1], 0)[0],
            erase=probability("Augment", "erase", erase),
            cutout=_pixels("cutout", cutout, [1], 0)[0],
            mixup=_numbers("mixup", mixup, [1], 0)[0],
            cutmix=_numbers("cutmix", cutmix, [1], 0)[0],
        )
        if num_classes is not None and not (int(num_classes) == num_classes > 0):
            raise _refuse("num_classes", "a positive integer", num_classes)
        if dtype not in _backend.FLOATS:
            raise _refuse("dtype", "float32, float64, bfloat16 or float16", dtype)
        self.num_classes, self.dtype = num_classes, dtype
        self.mean, self.std = (
            tuple(
                torch.as_tensor(default if given is None else given, dtype=torch.float64)
                .flatten()
                .tolist()
            )
            for given, default in ((mean, 0), (std, 1))
        )
        _numbers("mean", self.mean, [len(self.mean) or 1], -math.inf)
        _numbers("std", self.std, [len(self.std) or 1], 1e-30)

    def sample(self, images: Tensor) -> AugmentParams:
        """The draws that a call on `images` would make, to read, change or replay."""
        self._check_images(images)
        count, _, height, width = images.shape
        make = draws.draw if self.training else draws.centred
        return make(self.settings, count, height, width, images.device)

    def forward(
        self, images: Tensor, labels: Tensor | None = None, *, params: AugmentParams | None = None
    ) -> Any:
        """The batch, or with `labels` the batch and its labels.

        Args:
            images: (N, C, H, W): uint8, or floating-point in [0, 1].
            labels: (N,) classes, or (N, K) soft labels.
            params: Draws from `sample`, in place of new ones.
        """
        if torch.compiler.is_compiling():
            return self._forward_outside_graph(images, labels, params=params)
        self._check_images(images)
        count, channels, height, width = images.shape
        size = self.settings.output_size(height, width)
        mixes = self.training and bool(self.settings.mixup or self.settings.cutmix)
        if labels is not None:
            labels = self._soft_labels(labels, count, mixes)
        elif mixes and params is None:
            raise ValueError("fastreg.Augment: mixup and cutmix need the labels, to mix them too")
        replayed = params is not None
        params = self.sample(images) if params is None else _checked(params, images)

        rows = tuple(values * (channels // len(values)) for values in (self.mean, self.std))
        apply = _backend.augment_kernel(images) or reference.augment
        normal = constant(rows, images.device)
        batch = apply(images, params.table, params.noise_key, normal, size, self.dtype)
        if labels is None:
            return batch
        if labels.dim() == 2 and (mixes or replayed):
            share = params.own_share(*size) if replayed or self.settings.cutmix else params.mixup
            labels = labels.roll(1, 0).lerp_(labels, share.unsqueeze(1).to(labels))
        return batch, labels

    _forward_outside_graph = torch._disable_dynamo(forward)

    def _check_images(self, images: Tensor) -> None:
        if not isinstance(images, Tensor):
            raise TypeError(
                f"fastreg.Augment: images must be a tensor, got {type(images).__name__}"
            )
        if images.dtype != torch.uint8 and images.dtype not in _backend.FLOATS:
            raise TypeError(
                f"fastreg.Augment: images must be uint8 or floating, got {images.dtype}"
            )
        if images.dim() != 4 or 0 in images.shape[1:]:
            raise _refuse("images", "of shape (N, C, H, W)", list(images.shape))
        channels, s = images.size(1), self.settings
        if channels not in (1, 3):
            for name, neutral in ("contrast", 1), ("saturation", 1), ("hue", 0):
                if getattr(s, name) != (neutral, neutral):
                    raise ValueError(
                        f"fastreg.Augment: {name} needs 1 or 3 channels, got {channels}"
                    )
        for name, values in ("mean", self.mean), ("std", self.std):
            if len(values) not in (1, channels):
                raise _refuse(name, f"one number or one for each of {channels} channels", values)

    def _soft_labels(self, labels: Tensor, count: int, mixes: bool) -> Tensor:
        """Classes stay as they are if there is no `num_classes`."""
        labels, classes = torch.as_tensor(labels), self.num_classes
        if labels.dim() == 2 and labels.shape == (count, classes or labels.size(1)):
            return labels if labels.is_floating_point() else labels.float()
        if labels.shape != (count,):
            raise _refuse(
                "labels", f"of shape ({count},) or ({count}, {classes or 'K'})", list(labels.shape)
            )
        if classes is None:
            if mixes:
                raise ValueError("fastreg.Augment: mixing class labels needs num_classes")
            return labels
        if labels.is_floating_point():
            raise TypeError(f"fastreg.Augment: class labels must be integers, got {labels.dtype}")
        soft = torch.zeros(count, classes, device=labels.device)
        try:
            return soft.scatter_(1, labels.long().unsqueeze(1), 1)
        except RuntimeError:  # on a GPU it is a device-side assertion, which waits for nothing
            least, most = map(int, labels.long().aminmax())
            if least >= 0 and most < classes:
                raise
            raise _refuse("labels", f"in [0, {classes})", f"{least} to {most}") from None

    def extra_repr(self) -> str:
        return str(self.settings).removeprefix("Settings(").removesuffix(")")


def _checked(params: AugmentParams, images: Tensor) -> AugmentParams:
    shapes = (images.size(0), len(NEUTRAL)), (2,)
    if not isinstance(params, AugmentParams):
        raise TypeError(f"fastreg.Augment: params must come from sample(), got {type(params)}")
    if (params.table.shape, params.noise_key.shape) != shapes:
        raise _refuse(
            "params", f"for {images.size(0)} images", f"a table of {list(params.table.shape)}"
        )
    return AugmentParams(
        params.table.to(images.device, torch.float32).contiguous(),
        params.noise_key.to(images.device, torch.int64).contiguous(),
    )
