"""Augmentation in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastreg._arguments import has_values
from fastreg.reference._augment_params import AugmentParams, centre_offset


def augment(
    images: Tensor,
    table: Tensor,
    noise_key: Tensor,
    normal: Tensor,
    size: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """Apply `AugmentParams(table, noise_key)`. `normal` is a row of means and one of stds."""
    p = AugmentParams(table, noise_key)
    x = _as_float(images)
    rows = torch.arange(size[0], device=x.device).view(1, -1, 1)
    columns = torch.arange(size[1], device=x.device).view(1, 1, -1)
    x = _colour(_geometry(x, p, rows, columns), p)

    sigma = _each(p.noise)
    if not has_values(sigma) or sigma.any():
        noise = _noise(x, noise_key)
        x = torch.where(sigma != 0, (x + sigma * noise).clamp(0, 1), x)

    def inside(box: Tensor) -> Tensor:
        top, left, bottom, right = (side.view(-1, 1, 1) for side in box.unbind(1))
        return ((rows >= top) & (rows < bottom) & (columns >= left) & (columns < right))[:, None]

    mean, std = normal[:, :, None, None]
    x = ((x - mean) / std).masked_fill(inside(p.erase) | inside(p.cutout), 0)
    share = _each(p.mixup)
    other = x.roll(1, 0)
    x = torch.where(inside(p.cutmix), other, torch.where(share != 1, other.lerp(x, share), x))
    return _in_layout_of(images, x.to(dtype))


def centre_crop(images: Tensor, normal: Tensor, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """What `augment` comes to in eval mode, in the few ops that an exported model should have."""
    height, width = images.shape[2:]
    top = centre_offset(height, size[0])
    left = centre_offset(width, size[1])
    margins = (-left, left + size[1] - width, -top, top + size[0] - height)  # negative ones crop
    x = _as_float(torch.nn.functional.pad(images, margins))
    mean, std = normal[:, :, None, None]
    return _in_layout_of(images, ((x - mean) / std).to(dtype))


def _as_float(images: Tensor) -> Tensor:
    return images.float() / 255 if images.dtype == torch.uint8 else images.float()


def _in_layout_of(images: Tensor, x: Tensor) -> Tensor:
    interleaved = images.size(1) == 3 and images.stride(1) == 1 and not images.is_contiguous()
    form = torch.channels_last if interleaved else torch.contiguous_format
    return x.contiguous(memory_format=form)


def _noise(x: Tensor, key: Tensor) -> Tensor:
    if not has_values(key):  # an exported graph cannot seed a generator
        return torch.randn_like(x)
    generator = torch.Generator(x.device).manual_seed(int(key[0]))
    return torch.randn(x.shape, generator=generator, device=x.device)


def _each(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def _geometry(x: Tensor, p: AugmentParams, rows: Tensor, columns: Tensor) -> Tensor:
    """Crop, flip, and sample bilinearly through the inverse of the affine map."""
    height = rows.numel()
    width = columns.numel()
    top = p.top.view(-1, 1, 1).floor()
    left = p.left.view(-1, 1, 1).floor()
    flip = p.flip.view(-1, 1, 1) != 0
    angle = p.angle.view(-1, 1, 1).deg2rad()
    scale = p.scale.view(-1, 1, 1)
    shift_x, shift_y = p.translate[:, :, None, None].unbind(1)
    dx = columns - (width - 1) / 2 - shift_x
    dy = rows - (height - 1) / 2 - shift_y
    cos = angle.cos() / scale
    sin = angle.sin() / scale
    u = cos * dx + sin * dy + (width - 1) / 2
    v = cos * dy - sin * dx + (height - 1) / 2

    def tap(row: Tensor, column: Tensor) -> Tensor:
        weight = (1 - (v - row).abs()) * (1 - (u - column).abs())
        valid = (row >= 0) & (row < height) & (column >= 0) & (column < width) & (weight > 0)
        row = row + top
        column = left + torch.where(flip, width - 1 - column, column)
        valid = valid & (row >= 0) & (row < x.size(2)) & (column >= 0) & (column < x.size(3))
        index = (row.long() * x.size(3) + column.long()).where(valid, 0).flatten(1)
        index = index[:, None].expand(-1, x.size(1), -1)
        taken = x.flatten(2).gather(2, index).unflatten(2, (height, width))
        return torch.where(valid[:, None], taken * weight[:, None], 0)

    row = v.floor()
    column = u.floor()
    return tap(row, column) + tap(row, column + 1) + tap(row + 1, column) + tap(row + 1, column + 1)


def _grey(x: Tensor) -> Tensor:
    return x if x.size(1) == 1 else 0.2989 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def _blend(x: Tensor, other: Tensor | float, factor: Tensor) -> Tensor:
    factor = _each(factor)
    return torch.where(factor != 1, (x * factor + other * (1 - factor)).clamp(0, 1), x)


def _colour(x: Tensor, p: AugmentParams) -> Tensor:
    x = _blend(x, 0, p.brightness)
    if x.size(1) in (1, 3):
        x = _blend(x, _grey(x).mean((1, 2, 3), keepdim=True), p.contrast)
    if x.size(1) != 3:
        return x
    x = _blend(x, _grey(x), p.saturation)
    r, g, b = x.split(1, 1)
    most = x.amax(1, keepdim=True)
    chroma = most - x.amin(1, keepdim=True)
    safe = chroma.where(chroma > 0, 1)
    sixths = torch.where(
        r == most, (g - b) / safe, torch.where(g == most, 2 + (b - r) / safe, 4 + (r - g) / safe)
    )
    k = torch.cat([sixths + 6 * _each(p.hue) + n for n in (5, 3, 1)], 1).remainder(6)
    return torch.where(_each(p.hue) != 0, most - chroma * k.minimum(4 - k).clamp(0, 1), x)
