"""Augmentation: one launch for contrast's mean, and one for everything else.

A program makes a block of one output image, in up to four channels. It computes each pixel from the
source, and its partner's too if the image is mixed, so nothing is stored in between. A step whose
draw does nothing is skipped at run time. The formulas are those of csrc/common/augment.h.
"""

import torch
import triton
import triton.language as tl

from fastreg._kernels.triton.launch import DEVICE, Array, block, kernel, store, widen
from fastreg.reference._augment_params import COLUMN, NEUTRAL

(
    TOP, LEFT, FLIP, ANGLE, TRANSLATE, SCALE, BRIGHTNESS, CONTRAST, SATURATION, HUE, NOISE,
    ERASE, CUTOUT, CUTMIX, MIXUP,
) = map(tl.constexpr, COLUMN.values())  # fmt: skip
WIDTH = tl.constexpr(len(NEUTRAL))
PARTS = tl.constexpr(16)  # programs that share an image's mean


@triton.jit
def _offsets(
    image: tl.tensor, c: tl.tensor, pixel: tl.tensor, channels: tl.tensor, pixels: tl.tensor,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return (
        (image * pixels + pixel) * 3 + c if INTERLEAVED else (image * channels + c) * pixels + pixel
    )


@triton.jit
def _tap(
    source: tl.tuple, draw: tl.tensor, image: tl.tensor, first: tl.tensor,
    y: tl.tensor, x: tl.tensor,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Four channels of the cropped and flipped image at whole coordinates. Outside it is zero."""
    images, channels, source_height, source_width, height, width = source
    valid = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    y += tl.floor(tl.load(draw + TOP))
    x = tl.floor(tl.load(draw + LEFT)) + tl.where(tl.load(draw + FLIP) != 0, width - 1 - x, x)
    valid &= (y >= 0) & (y < source_height) & (x >= 0) & (x < source_width)
    pixel = tl.where(valid, y, 0).to(tl.int64) * source_width + tl.where(valid, x, 0).to(tl.int64)
    found = ()
    for k in tl.static_range(4):
        i = _offsets(image, first + k, pixel, channels, source_height * source_width, INTERLEAVED)
        value = widen(tl.load(images + i, valid & (first + k < channels), 0), tl.float32)
        found += (value * (1 / 255) if images.dtype.element_ty == tl.uint8 else value,)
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
def _unit(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, tl.where(x > 1, 1, x))


@triton.jit
def _blend(p: tl.tuple, other: tl.tensor, factor: tl.tensor) -> tl.tuple:
    if factor != 1:
        rest = other * (1 - factor)
        p = (
            _unit(p[0] * factor + rest), _unit(p[1] * factor + rest),
            _unit(p[2] * factor + rest), _unit(p[3] * factor + rest),
        )  # fmt: skip
    return p


@triton.jit
def _brightened(
    source: tl.tuple, draw: tl.tensor, image: tl.tensor, first: tl.tensor,
    y: tl.tensor, x: tl.tensor,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Every step that comes before contrast."""
    angle, scale = tl.load(draw + ANGLE) * 0.017453292519943295, tl.load(draw + SCALE)
    shift_x, shift_y = tl.load(draw + TRANSLATE), tl.load(draw + TRANSLATE + 1)
    if (angle != 0) | (scale != 1) | (shift_x != 0) | (shift_y != 0):
        centre_y, centre_x = (source[4] - 1) * 0.5, (source[5] - 1) * 0.5
        cos, sin = tl.cos(angle) / scale, tl.sin(angle) / scale
        dx, dy = x - centre_x - shift_x, y - centre_y - shift_y
        u, v = cos * dx + sin * dy + centre_x, cos * dy - sin * dx + centre_y
        column, row = tl.floor(u), tl.floor(v)
        upper = _towards(
            _tap(source, draw, image, first, row, column, INTERLEAVED),
            _tap(source, draw, image, first, row, column + 1, INTERLEAVED),
            u - column,
        )
        lower = _towards(
            _tap(source, draw, image, first, row + 1, column, INTERLEAVED),
            _tap(source, draw, image, first, row + 1, column + 1, INTERLEAVED),
            u - column,
        )
        p = _towards(upper, lower, v - row)
    else:
        p = _tap(source, draw, image, first, y, x, INTERLEAVED)
    return _blend(p, 0.0, tl.load(draw + BRIGHTNESS))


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
def _add_noise(
    p: tl.tuple, sigma: tl.tensor, key: tl.tensor, group: tl.tensor, index: tl.tensor
) -> tl.tuple:
    counter = tl.load(key + 1) + group + tl.zeros_like(index)
    words = tl.philox(
        tl.load(key), counter.to(tl.uint32), (counter >> 32).to(tl.uint32),
        index.to(tl.uint32), (index >> 32).to(tl.uint32),
    )  # fmt: skip
    found = ()
    for c in tl.static_range(0, 4, 2):
        radius = sigma * tl.sqrt(-2 * tl.log(((words[c] >> 9).to(tl.float32) + 0.5) * 2**-23))
        angle = ((words[c + 1] >> 9).to(tl.float32) + 0.5) * (6.28318531 * 2**-23)
        found += (_unit(p[c] + radius * tl.cos(angle)), _unit(p[c + 1] + radius * tl.sin(angle)))
    return found


@triton.jit
def _inside(box: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    return (
        (y >= tl.load(box))
        & (x >= tl.load(box + 1))
        & (y < tl.load(box + 2))
        & (x < tl.load(box + 3))
    )


@triton.jit
def _normalized(
    source: tl.tuple, tables: tl.tuple, image: tl.tensor, first: tl.tensor, pixel: tl.tensor,
    CHANNELS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Every step but the mixing."""
    _, channels, _, _, height, width = source
    table, key, mean, std, sums = tables
    draw, y, x = (
        table + image * WIDTH,
        (pixel // width).to(tl.float32),
        (pixel % width).to(tl.float32),
    )
    p = _brightened(source, draw, image, first, y, x, INTERLEAVED)
    if CHANNELS is not None:
        grey = tl.sum(tl.load(sums + image * PARTS + tl.arange(0, PARTS))) / (height * width)
        p = _blend(p, grey, tl.load(draw + CONTRAST))
    if CHANNELS == 3:
        p = _blend(p, _grey(p, 3), tl.load(draw + SATURATION))
        if tl.load(draw + HUE) != 0:
            p = _rotate_hue(p, tl.load(draw + HUE))
    if tl.load(draw + NOISE) != 0:
        p = _add_noise(p, tl.load(draw + NOISE), key, first // 4, image * height * width + pixel)
    erased = _inside(draw + ERASE, y, x) | _inside(draw + CUTOUT, y, x)
    found = ()
    for k in tl.static_range(4):
        c = tl.minimum(first + k, channels - 1)
        found += (tl.where(erased, 0, (p[k] - tl.load(mean + c)) * (1 / tl.load(std + c))),)
    return found


@kernel
def _grey_sums_kernel(
    images: tl.tensor, table: tl.tensor, sums: tl.tensor,
    source_height: tl.int64, source_width: tl.int64, height: tl.int64, width: tl.int64,
    CHANNELS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    image, part = tl.program_id(0).to(tl.int64) // PARTS, tl.program_id(0) % PARTS
    rows, columns = height.to(tl.int32), width.to(tl.int32)
    source = images, CHANNELS, source_height.to(tl.int64), source_width, rows, columns
    draw, lanes = table + image * WIDTH, tl.zeros((BLOCK,), tl.float32)
    start = tl.where(tl.load(draw + CONTRAST) != 1, part * BLOCK, rows * columns)
    while start < rows * columns:
        pixel = start + tl.arange(0, BLOCK)
        y, x = (pixel // columns).to(tl.float32), (pixel % columns).to(tl.float32)
        grey = _grey(_brightened(source, draw, image, 0, y, x, INTERLEAVED), CHANNELS)
        lanes += tl.where(pixel < rows * columns, grey, 0)
        start += PARTS * BLOCK
    tl.store(sums + tl.program_id(0), tl.sum(lanes))


@kernel
def _augment_kernel(
    images: tl.tensor, table: tl.tensor, key: tl.tensor, mean: tl.tensor, std: tl.tensor,
    sums: tl.tensor, out: tl.tensor, count: tl.int64, channels: tl.int64,
    source_height: tl.int64, source_width: tl.int64, height: tl.int64, width: tl.int64,
    CHANNELS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """CHANNELS is 1 or 3, or None for any other number."""
    rows, columns = height.to(tl.int32), width.to(tl.int32)
    blocks = tl.cdiv(rows * columns, BLOCK)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    pixel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    first = 4 * tl.program_id(1) if CHANNELS is None else 0
    planes = channels if CHANNELS is None else CHANNELS
    source = images, planes, source_height.to(tl.int64), source_width, rows, columns
    tables = table, key, mean, std, sums

    p = _normalized(source, tables, image, first, pixel, CHANNELS, INTERLEAVED)
    share = tl.load(table + image * WIDTH + MIXUP)
    cut = _inside(table + image * WIDTH + CUTMIX, pixel // columns, pixel % columns)
    if (share != 1) | (tl.max(cut.to(tl.int32)) > 0):
        other = _normalized(
            source, tables, (image + count - 1) % count, first, pixel, CHANNELS, INTERLEAVED
        )
        mixed = _towards(other, p, share)
        found = ()
        for k in tl.static_range(4):
            found += (tl.where(cut, other[k], tl.where(share != 1, mixed[k], p[k])),)
        p = found
    for k in tl.static_range(4 if CHANNELS is None else CHANNELS):
        i = _offsets(image, first + k, pixel, planes, rows * columns, INTERLEAVED)
        store(out, i, (pixel < rows * columns) & (first + k < planes), p[k])


def apply(
    count: int, channels: int, sizes: tuple[int, int, int, int], interleaved: bool,
    images: Array, table: Array, key: Array, mean: Array, std: Array, out: Array,
) -> None:  # fmt: skip
    """`sizes` is the source's height and width, then the output's."""
    pixels, sums = sizes[2] * sizes[3], None
    known, size = channels if channels in (1, 3) else None, block(512, pixels)
    if known:
        sums = torch.empty(count * PARTS.value, dtype=torch.float32, device=DEVICE)
        _grey_sums_kernel[(len(sums),)](images, table, sums, *sizes, known, interleaved, size)
    grid = count * triton.cdiv(pixels, size), triton.cdiv(channels, 4)
    _augment_kernel[grid](
        images, table, key, mean, std, sums, out, count, channels, *sizes, known, interleaved, size
    )
