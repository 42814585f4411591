"""The Augment module: its arguments, its checks, and the labels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastreg import reference
from fastreg._arguments import FLOATS, has_values, is_exporting, probability
from fastreg._augment import draws
from fastreg._augment.inputs import check_images, check_range, checked_params, refuse
from fastreg._kernels import load
from fastreg.reference._augment import centre_crop
from fastreg.reference._augment_params import AugmentParams, constant, is_neutral

Numbers = float | Sequence[float]

_NEEDS_CLASSES = "fastreg.Augment: mixing class labels needs num_classes"


def _flat(value: Any) -> list[Any]:
    """Without making a tensor, which a device or fake mode would take over."""
    return list(np.ravel(value.tolist() if hasattr(value, "tolist") else value).tolist())


def _or_off(value: Any) -> Any:
    return 0 if value is None else value


def _numbers(
    name: str, value: Any, lengths: Sequence[int], low: float, high: float = math.inf
) -> tuple[Any, ...]:
    """One or more finite numbers within limits, repeated to the last of `lengths`."""
    found = value.tolist() if hasattr(value, "tolist") else value
    found = tuple(found) if isinstance(found, Sequence) else (found,)
    if len(found) not in lengths:
        raise refuse(name, f"{' or '.join(map(str, lengths))} numbers", value)
    if not all(isinstance(v, int | float) and low <= v <= high and math.isfinite(v) for v in found):
        raise refuse(name, f"finite and within [{low}, {high}]", value)
    return found * (lengths[-1] // len(found))


def _pixels(name: str, value: Any, lengths: Sequence[int], low: int) -> tuple[int, ...]:
    found = _numbers(name, value, lengths, low, 2**20)
    if any(v != int(v) for v in found):
        raise refuse(name, "whole pixels", value)
    return tuple(map(int, found))


def _range(name: str, value: Any, centre: float, low: float, high: float = math.inf) -> draws.Range:
    """(min, max), or how far to go on either side of `centre`."""
    if len(_flat(value)) == 1:
        (reach,) = _numbers(name, value, [1], 0, high)
        return max(centre - reach, low), centre + reach
    least, most = _numbers(name, value, [2], low, high)
    if least > most:
        raise refuse(name, "(min, max)", value)
    return least, most


def _kernel_for(images: Tensor) -> Any:
    """The native op, or None if the reference must run. Only the reference has a gradient."""
    if load.extension is None or (images.requires_grad and torch.is_grad_enabled()):
        return None
    # A subclass that only marks a tensor, as torchvision's Image does, is served.
    if torch._C._dispatch_isTensorSubclassLike(images) or torch._C._is_tracing():
        return None
    served = images.is_cpu or load.has_kernel("augment", images.device)
    return load.extension.augment if served else None


def _is_binary(labels: Tensor) -> Tensor:
    return (labels == labels.bool()).all()


class Augment(torch.nn.Module):
    """Turns a batch of images into a normalised training batch, with a separate draw for each.

    The steps run in the order of the arguments, which mean what torchvision's do. In eval mode it
    only centre-crops, normalises and casts. None turns a step off.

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

    # The checks that have read a GPU's values. Each does so once, because it waits for the GPU.
    _passed_on_gpu: frozenset[str] = frozenset()

    def __init__(
        self,
        *,
        crop: int | Sequence[int] | None = None,
        padding: int | Sequence[int] | None = 0,
        hflip: float | None = 0.0,
        degrees: Numbers | None = 0.0,
        translate: Numbers | None = 0.0,
        scale: Numbers | None = None,
        brightness: Numbers | None = 0.0,
        contrast: Numbers | None = 0.0,
        saturation: Numbers | None = 0.0,
        hue: Numbers | None = 0.0,
        noise: float | None = 0.0,
        erase: float | None = 0.0,
        cutout: int | None = 0,
        mixup: float | None = 0.0,
        cutmix: float | None = 0.0,
        num_classes: int | None = None,
        mean: Numbers | None = None,
        std: Numbers | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.settings = draws.Settings(
            crop=None if crop is None else _pixels("crop", crop, [1, 2], 1),
            padding=_pixels("padding", _or_off(padding), [1, 2, 4], 0),
            hflip=probability("Augment", "hflip", _or_off(hflip)),
            degrees=_range("degrees", _or_off(degrees), 0, -math.inf),
            translate=_numbers("translate", _or_off(translate), [1, 2], 0, 1),
            scale=(1, 1)
            if scale is None
            else _range("scale", _numbers("scale", scale, [2], 1e-6), 1, 0),
            brightness=_range("brightness", _or_off(brightness), 1, 0),
            contrast=_range("contrast", _or_off(contrast), 1, 0),
            saturation=_range("saturation", _or_off(saturation), 1, 0),
            hue=_range("hue", _or_off(hue), 0, -0.5, 0.5),
            noise=_numbers("noise", _or_off(noise), [1], 0)[0],
            erase=probability("Augment", "erase", _or_off(erase)),
            cutout=_pixels("cutout", _or_off(cutout), [1], 0)[0],
            mixup=_numbers("mixup", _or_off(mixup), [1], 0)[0],
            cutmix=_numbers("cutmix", _or_off(cutmix), [1], 0)[0],
        )
        if num_classes is not None and not (int(num_classes) == num_classes > 0):
            raise refuse("num_classes", "a positive integer", num_classes)
        if dtype not in FLOATS:
            raise refuse("dtype", "float32, float64, bfloat16 or float16", dtype)
        self.num_classes = num_classes
        self.dtype = dtype
        means = _flat(0 if mean is None else mean)
        stds = _flat(1 if std is None else std)
        self.mean = tuple(map(float, _numbers("mean", means, [len(means) or 1], -math.inf)))
        self.std = tuple(map(float, _numbers("std", stds, [len(stds) or 1], 1e-30)))

    def sample(self, images: Tensor) -> AugmentParams:
        """The draws that a call on `images` would make, to read, change or replay."""
        check_images(images, self.settings, self.mean, self.std)
        count, _, height, width = images.shape
        make = draws.draw if self.training else draws.centred
        return make(self.settings, count, height, width, images.device)

    def forward(
        self, images: Tensor, labels: Tensor | None = None, *, params: AugmentParams | None = None
    ) -> Any:
        """The batch, or with `labels` the batch and its labels.

        Args:
            images: (N, C, H, W): uint8, or floating-point in [0, 1].
            labels: (N,) or (N, 1) classes, or (N, K) soft labels.
            params: Draws from `sample`, in place of new ones.
        """
        # is_compiling() would be true in all threads at once. Export has to trace the call.
        if torch.compiler.is_dynamo_compiling() and not is_exporting():
            return self._forward_outside_graph(images, labels, params=params)
        settings = self.settings
        check_images(images, settings, self.mean, self.std)
        count, channels, height, width = images.shape
        size = settings.output_size(height, width)
        replayed = params is not None
        if params is not None:
            params = checked_params(params, images)
        mixes = self.training and bool(settings.mixup or settings.cutmix)
        if labels is not None:
            labels = self._soft_labels(labels, count)
            self._check_mixable(labels, mixes, params, size)
            if labels.dim() == 2 and not labels.is_floating_point():
                labels = labels.float()
        elif mixes and not replayed:
            raise ValueError("fastreg.Augment: mixup and cutmix need the labels, to mix them too")
        if images.is_floating_point():
            self._check_range(images, params)

        mean = self.mean * (channels // len(self.mean))
        std = self.std * (channels // len(self.std))
        normal = constant((mean, std), images.device)
        kernel = None if torch.compiler.is_dynamo_compiling() else _kernel_for(images)
        if params is None and kernel is None and not self.training:
            batch = centre_crop(images, normal, size, self.dtype)
            return batch if labels is None else (batch, labels)
        if params is None:
            params = self.sample(images)
        apply = kernel or reference.augment
        batch = apply(images, params.table, params.noise_key, normal, size, self.dtype)
        if labels is None:
            return batch
        if labels.dim() == 2 and (mixes or replayed):
            share = params.own_share(*size) if replayed or settings.cutmix else params.mixup
            labels = labels.roll(1, 0).lerp_(labels, share.unsqueeze(1).to(labels))
        return batch, labels

    _forward_outside_graph = torch._disable_dynamo(forward)

    def _may_read(self, check: str, tensor: Tensor) -> bool:
        """Whether `check` may look at the tensor's values: always on a CPU, and once on a GPU."""
        if not has_values(tensor):
            return False
        if tensor.is_cpu:
            return True
        capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        return not capturing and check not in self._passed_on_gpu

    def _has_passed(self, check: str, tensor: Tensor) -> None:
        if not tensor.is_cpu:
            self._passed_on_gpu |= {check}

    def _check_range(self, images: Tensor, params: AugmentParams | None) -> None:
        if params is None and not (self.training and self.settings.clips()):
            return
        if self._may_read("range", images) and images.numel():
            if params is None or not is_neutral(params, "brightness", "noise"):
                check_range(images)
            self._has_passed("range", images)

    def _require(self, mixable: Tensor) -> None:
        """Where the value may not be read, the device asserts it, as it does a class's range."""
        if not self._may_read("labels", mixable):
            torch._assert_async(mixable, _NEEDS_CLASSES)
        elif mixable:
            self._has_passed("labels", mixable)
        else:
            raise ValueError(_NEEDS_CLASSES)

    def _check_mixable(
        self, labels: Tensor, mixes: bool, params: AugmentParams | None, size: tuple[int, ...]
    ) -> None:
        """Class numbers cannot be mixed. A column of 0 and 1 can: it is a probability too."""
        column = labels.dim() == 2
        if column and (labels.is_floating_point() or labels.size(1) != 1):
            return
        if mixes:
            if not column:
                raise ValueError(_NEEDS_CLASSES)
            self._require(_is_binary(labels))
        elif params is not None:
            readable = params.table.is_cpu and has_values(params.table)
            if readable and is_neutral(params, "cutmix", "mixup"):
                return
            unmixed = (params.own_share(*size) == 1).all()
            self._require(unmixed | _is_binary(labels) if column else unmixed)

    def _soft_labels(self, labels: Tensor, count: int) -> Tensor:
        """Classes stay as they are if there is no `num_classes`."""
        if not isinstance(labels, Tensor):  # as_tensor would move one to the default device
            labels = torch.as_tensor(labels)
        classes = self.num_classes
        if labels.dim() == 2 and labels.shape == (count, classes or labels.size(1)):
            return labels
        if classes and labels.shape == (count, 1) and not labels.is_floating_point():
            labels = labels.squeeze(1)
        if labels.shape != (count,):
            raise refuse(
                "labels", f"of shape ({count},) or ({count}, {classes or 'K'})", list(labels.shape)
            )
        if classes is None:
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
            raise refuse("labels", f"in [0, {classes})", f"{least} to {most}") from None

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self.settings).items())
