"""Augmentation: one launch for contrast's mean, and one for everything else.

A program makes a block of one output image, in up to four channels. It computes each pixel from the
source, and its partner's too if the image is mixed, so nothing is stored in between. A step whose
draw does nothing is skipped at run time. The formulas are those of csrc/common/augment.h.
"""

from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastreg._kernels.triton.epilogue import philox
from fastreg._kernels.triton.launch import DEVICE, Array, block, ceil_div, kernel, store, widen
from fastreg.reference._augment_params import COLUMN, NEUTRAL

# Where each field starts in a row of the table of draws. Triton checks each global at each launch,
# so these are one.
STARTS = tl.constexpr(SimpleNamespace(**COLUMN))
WIDTH = tl.constexpr(len(NEUTRAL))
PARTS = tl.constexpr(16)  # programs that share an image's mean


class Source(NamedTuple):
    """What the steps before contrast read."""

    images: Array
    draws: Array
    channels: int
    source_height: int
    source_width: int
    height: int
    width: int
    CHANNELS: tl.constexpr  # 1 or 3, or 0 for any other number
    INTERLEAVED: tl.constexpr


class Augment(NamedTuple):
    source: Source
    batch_size: int
    noise_key: Array
    mean: Array
    std: Array
    out: Array


class Planes(NamedTuple):
    """Four channels of one image."""

    image: tl.tensor
    first: tl.tensor  # channel


@triton.jit
def _drawn(draw: Array, FIELD: tl.constexpr) -> tl.tensor:
    """A field's first value in a row of the table. With `draw + 1` it is the second."""
    return tl.load(draw + getattr(STARTS.value, FIELD))


@triton.jit
def _size(source: Source) -> tl.tuple:
    """The output's height and width, in 32 bits, which divide sooner."""
    return tl.cast(source.height, tl.int32), tl.cast(source.width, tl.int32)


@triton.jit
def _channels(source: Source) -> tl.tensor:
    """A constant where it is known, so that the code for the absent ones goes."""
    return source.channels if source.CHANNELS == 0 else tl.full((), source.CHANNELS, tl.int32)


@triton.jit
def _offsets(
    source: Source, image: tl.tensor, c: tl.tensor, pixel: tl.tensor, pixels: tl.tensor
) -> tl.tensor:
    """In a batch with the source's channels and layout, and `pixels` in each plane."""
    if source.INTERLEAVED:
        i = (image * pixels + pixel) * 3 + c
    else:
        i = (image * _channels(source) + c) * pixels + pixel
    return i


@triton.jit
def _tap(source: Source, planes: Planes, y: tl.tensor, x: tl.tensor) -> tl.tuple:
    """The cropped and flipped image at whole coordinates. Outside it is zero."""
    draw = source.draws + planes.image * WIDTH
    height, width = _size(source)
    valid = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    y += tl.floor(_drawn(draw, "top"))
    x = tl.floor(_drawn(draw, "left")) + tl.where(_drawn(draw, "flip") != 0, width - 1 - x, x)
    valid &= (y >= 0) & (y < source.source_height) & (x >= 0) & (x < source.source_width)
    row = tl.where(valid, y, 0).to(tl.int64)
    pixel = row * source.source_width + tl.where(valid, x, 0).to(tl.int64)
    pixels = tl.cast(source.source_height, tl.int64) * source.source_width
    found = ()
    for k in tl.static_range(4):
        c = planes.first + k
        i = _offsets(source, planes.image, c, pixel, pixels)
        value = widen(tl.load(source.images + i, valid & (c < _channels(source)), 0), tl.float32)
        found += (value * (1 / 255) if source.images.dtype.element_ty == tl.uint8 else value,)
    return found


@triton.jit
def _towards(a: tl.tuple, b: tl.tuple, t: tl.tensor) -> tl.tuple:
    return (
        a[0] + (b[0] - a[0]) * t,
        a[1] + (b[1] - a[1]) * t,
        a[2] + (b[2] - a[2]) * t,
        a[3] + (b[3] - a[3]) * t,
    )


@triton.jit
def _along_row(
    source: Source, planes: Planes, y: tl.tensor, x: tl.tensor, t: tl.tensor
) -> tl.tuple:
    return _towards(_tap(source, planes, y, x), _tap(source, planes, y, x + 1), t)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, tl.where(x > 1, 1, x))


@triton.jit
def _blend(p: tl.tuple, other: tl.tensor, factor: tl.tensor) -> tl.tuple:
    if factor != 1:
        rest = other * (1 - factor)
        p = (
            _unit(p[0] * factor + rest),
            _unit(p[1] * factor + rest),
            _unit(p[2] * factor + rest),
            _unit(p[3] * factor + rest),
        )
    return p


@triton.jit
def _brightened(source: Source, planes: Planes, y: tl.tensor, x: tl.tensor) -> tl.tuple:
    """Every step that comes before contrast."""
    draw = source.draws + planes.image * WIDTH
    angle = _drawn(draw, "angle") * 0.017453292519943295
    scale = _drawn(draw, "scale")
    shift_x = _drawn(draw, "translate")
    shift_y = _drawn(draw + 1, "translate")
    if (angle != 0) | (scale != 1) | (shift_x != 0) | (shift_y != 0):
        height, width = _size(source)
        centre_y = (height - 1) * 0.5
        centre_x = (width - 1) * 0.5
        cos = tl.cos(angle) / scale
        sin = tl.sin(angle) / scale
        dx = x - centre_x - shift_x
        dy = y - centre_y - shift_y
        u = cos * dx + sin * dy + centre_x
        v = cos * dy - sin * dx + centre_y
        column = tl.floor(u)
        row = tl.floor(v)
        upper = _along_row(source, planes, row, column, u - column)
        lower = _along_row(source, planes, row + 1, column, u - column)
        p = _towards(upper, lower, v - row)
    else:
        p = _tap(source, planes, y, x)
    return _blend(p, 0.0, _drawn(draw, "brightness"))


@triton.jit
def _grey(p: tl.tuple, CHANNELS: tl.constexpr) -> tl.tensor:
    return p[0] if CHANNELS == 1 else 0.2989 * p[0] + 0.587 * p[1] + 0.114 * p[2]


@triton.jit
def _rotate_hue(p: tl.tuple, turn: tl.tensor) -> tl.tuple:
    r, g, b, unused = p
    most = tl.maximum(tl.maximum(r, g), b)
    chroma = most - tl.minimum(tl.minimum(r, g), b)
    lean = tl.where(r == most, g - b, tl.where(g == most, b - r, r - g))
    sector = tl.where(r == most, 0, tl.where(g == most, 2, 4))
    hue = sector + lean / tl.where(chroma > 0, chroma, 1) + 6 * turn
    found = ()
    for c in tl.static_range(3):
        k = hue + (5 - 2 * c)
        k -= 6 * tl.floor(k * (1 / 6))
        found += (most - chroma * _unit(tl.minimum(k, 4 - k)),)
    return found[0], found[1], found[2], unused


@triton.jit
def _add_noise(p: tl.tuple, sigma: tl.tensor, words: tl.tuple) -> tl.tuple:
    found = ()
    for c in tl.static_range(0, 4, 2):
        radius = sigma * tl.sqrt(-2 * tl.log(((words[c] >> 9).to(tl.float32) + 0.5) * 2**-23))
        angle = ((words[c + 1] >> 9).to(tl.float32) + 0.5) * (6.28318531 * 2**-23)
        found += (_unit(p[c] + radius * tl.cos(angle)), _unit(p[c + 1] + radius * tl.sin(angle)))
    return found


@triton.jit
def _inside(draw: Array, BOX: tl.constexpr, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    top = _drawn(draw, BOX)
    left = _drawn(draw + 1, BOX)
    bottom = _drawn(draw + 2, BOX)
    right = _drawn(draw + 3, BOX)
    return (y >= top) & (x >= left) & (y < bottom) & (x < right)


@triton.jit
def _normalized(call: Augment, grey_sums: Array, planes: Planes, pixel: tl.tensor) -> tl.tuple:
    """Every step but the mixing."""
    height, width = _size(call.source)
    draw = call.source.draws + planes.image * WIDTH
    y = (pixel // width).to(tl.float32)
    x = (pixel % width).to(tl.float32)
    p = _brightened(call.source, planes, y, x)
    if call.source.CHANNELS != 0:
        parts = tl.load(grey_sums + planes.image * PARTS + tl.arange(0, PARTS))
        p = _blend(p, tl.sum(parts) / (height * width), _drawn(draw, "contrast"))
    if call.source.CHANNELS == 3:
        p = _blend(p, _grey(p, 3), _drawn(draw, "saturation"))
        if _drawn(draw, "hue") != 0:
            p = _rotate_hue(p, _drawn(draw, "hue"))
    if _drawn(draw, "noise") != 0:
        words = philox(call.noise_key, planes.first // 4, planes.image * height * width + pixel)
        p = _add_noise(p, _drawn(draw, "noise"), words)
    erased = _inside(draw, "erase", y, x) | _inside(draw, "cutout", y, x)
    found = ()
    for k in tl.static_range(4):
        c = tl.minimum(planes.first + k, _channels(call.source) - 1)
        normal = (p[k] - tl.load(call.mean + c)) * (1 / tl.load(call.std + c))
        found += (tl.where(erased, 0, normal),)
    return found


@kernel
def _grey_sums_kernel(source: Source, grey_sums: Array, BLOCK: tl.constexpr) -> None:
    image = tl.program_id(0).to(tl.int64) // PARTS
    part = tl.program_id(0) % PARTS
    height, width = _size(source)
    has_contrast = _drawn(source.draws + image * WIDTH, "contrast") != 1
    start = tl.where(has_contrast, part * BLOCK, height * width)
    lanes = tl.zeros((BLOCK,), tl.float32)
    while start < height * width:
        pixel = start + tl.arange(0, BLOCK)
        y = (pixel // width).to(tl.float32)
        x = (pixel % width).to(tl.float32)
        grey = _grey(_brightened(source, Planes(image, 0), y, x), source.CHANNELS)
        lanes += tl.where(pixel < height * width, grey, 0)
        start += PARTS * BLOCK
    tl.store(grey_sums + tl.program_id(0), tl.sum(lanes))


@kernel
def _augment_kernel(call: Augment, grey_sums: Array, BLOCK: tl.constexpr) -> None:
    height, width = _size(call.source)
    blocks = tl.cdiv(height * width, BLOCK)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    pixel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    first = 4 * tl.program_id(1) if call.source.CHANNELS == 0 else 0

    p = _normalized(call, grey_sums, Planes(image, first), pixel)
    draw = call.source.draws + image * WIDTH
    share = _drawn(draw, "mixup")
    cut = _inside(draw, "cutmix", pixel // width, pixel % width)
    if (share != 1) | (tl.max(cut.to(tl.int32)) > 0):
        partner = (image + call.batch_size - 1) % call.batch_size
        other = _normalized(call, grey_sums, Planes(partner, first), pixel)
        mixed = _towards(other, p, share)
        found = ()
        for k in tl.static_range(4):
            found += (tl.where(cut, other[k], tl.where(share != 1, mixed[k], p[k])),)
        p = found
    for k in tl.static_range(4 if call.source.CHANNELS == 0 else call.source.CHANNELS):
        i = _offsets(call.source, image, first + k, pixel, height * width)
        store(call.out, i, (pixel < height * width) & (first + k < _channels(call.source)), p[k])


def apply(call: Augment) -> None:
    source = call.source
    pixels = source.height * source.width
    size = block(512, pixels)
    grey_sums = None
    if source.CHANNELS:
        programs = call.batch_size * PARTS.value
        grey_sums = torch.empty(programs, dtype=torch.float32, device=DEVICE)
        _grey_sums_kernel[(programs,)](source, grey_sums, BLOCK=size)
    grid = call.batch_size * ceil_div(pixels, size), ceil_div(source.channels, 4)
    _augment_kernel[grid](call, grey_sums, BLOCK=size)
