"""The three walks over a dense array with a channel dimension.

Elementwise kernels take packs of eight elements, as a [PACKS, 8] block: a pack has one byte of
mask. Sums see the array as a matrix with one row for each index outside the channels, and take a
[ROWS, COLUMNS] tile at a time. Each program writes its own sums, so their order is fixed. A last
kernel walks the channels, and adds those partial sums up.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastreg._kernels.triton.launch import DEVICE, Array, block, ceil_div, load

# How a pack lies along a dimension: in two indices at most, in eight consecutive ones, or anyhow.
PLANES, LANES, ANY = map(tl.constexpr, range(3))


class Axis(NamedTuple):
    """One dimension: element i lies at index (i // stride) % size along it."""

    size: int
    stride: int
    LIE: tl.constexpr


def axis(size: int, stride: int) -> Axis:
    if stride >= 8:
        return Axis(size, stride, PLANES.value)
    return Axis(size, stride, (LANES if stride == 1 and size % 8 == 0 else ANY).value)


class Elements(NamedTuple):
    """The elements that a kernel has in hand."""

    i: tl.tensor  # their offsets
    pack: tl.tensor  # i // 8, in any shape that broadcasts to i's
    valid: tl.tensor  # None if all exist


def packing(numel: int) -> tuple[tuple[int], int]:
    """The grid of an elementwise kernel, and PACKS."""
    packs = block(256, ceil_div(numel, 8))
    return (ceil_div(numel, 8 * packs),), packs


@triton.jit
def own_packs(numel: tl.int64, PACKS: tl.constexpr) -> tl.tuple:
    """This program's pack numbers, its elements' offsets, and whether they all exist.

    A load under a mask that may end anywhere is split into scalars, so only the last has one.
    """
    first = tl.program_id(0).to(tl.int64) * PACKS
    pack = first + tl.arange(0, PACKS)[:, None]
    return pack, pack * 8 + tl.arange(0, 8)[None, :], (first + PACKS) * 8 <= numel


@triton.jit
def along(values: Array, pack: tl.tensor, axis: Axis, A: tl.constexpr) -> tl.tensor:
    """Each element's value, of an array with one for each index of a dimension."""
    lane = tl.arange(0, 8)[None, :]
    if axis.LIE == LANES:
        found = load(values, pack % (axis.size // 8) * 8 + lane, None, A)
    elif axis.LIE == PLANES:
        plane = pack * 8 // axis.stride
        here = plane % axis.size
        left = tl.minimum((plane + 1) * axis.stride - pack * 8, 8).to(tl.int32)
        following = load(values, tl.where(here + 1 < axis.size, here + 1, 0), None, A)
        found = tl.where(lane < left, load(values, here, None, A), following)
    else:
        found = load(values, (pack * 8 + lane) // axis.stride % axis.size, None, A)
    return found


class Matrix(NamedTuple):
    """Each row has `inner` consecutive elements for each channel."""

    rows: int
    row: int  # its length
    inner: int


class Tiling(NamedTuple):
    """How the programs of a sum share the matrix out.

    A row is cut into segments: planes if they are large, else it is one. A program takes COLUMNS
    columns of one segment, in one part of the rows.
    """

    matrix: Matrix
    segment: int
    steps: int  # tiles in a part
    parts: int
    ROWS: tl.constexpr
    COLUMNS: tl.constexpr
    PLANAR: tl.constexpr
    ALIGNED: tl.constexpr


def matrix_of(numel: int, channels: Axis) -> Matrix:
    row = channels.size * channels.stride
    return Matrix(rows=numel // row, row=row, inner=channels.stride)


def tile(matrix: Matrix, count: int) -> tuple[tuple[int], Tiling, torch.Tensor]:
    """The grid of a kernel that takes `count` sums, its tiling, and room for its partial sums."""
    rows, row, inner = matrix
    planar = inner >= 32
    segment = inner if planar else row
    height, width = (32, 64) if rows > 8 or segment <= 64 else (2, 1024)
    height = block(height, rows)
    width = block(width, segment if planar else min(row, 2 * width))
    strips = row // segment * ceil_div(segment, width)
    # Enough programs to fill a large GPU, and no lane adding more than 64 terms in float.
    steps = min(max(ceil_div(rows, height) * strips // 1024, 4), 64)
    parts = ceil_div(rows, steps * height)
    aligned = segment % 8 == 0
    tiling = Tiling(
        matrix, segment, steps, parts, ROWS=height, COLUMNS=width, PLANAR=planar, ALIGNED=aligned
    )
    terms = parts * (ceil_div(inner, width) if planar else inner)
    sums = torch.empty(row // inner, terms, count, dtype=torch.float64, device=DEVICE)
    return (strips * parts,), tiling, sums


class Strip(NamedTuple):
    """One program's share of the matrix."""

    top: tl.tensor  # its first row
    end: tl.tensor
    pitch: tl.tensor  # a row's length
    column: tl.tensor
    exists: tl.tensor  # for each column
    slot: tl.tensor  # of its partial sums


@triton.jit
def own_strip(tiling: Tiling) -> Strip:
    row = tiling.matrix.row
    segment = tiling.segment
    if tiling.ALIGNED:  # no change, but the compiler now knows that it may use vectors
        row = row // 8 * 8
        segment = segment // 8 * 8
    blocks = tl.cdiv(segment, tiling.COLUMNS)
    strips = row // segment * blocks
    program = tl.program_id(0).to(tl.int64)
    part = program // strips
    strip = program % strips
    within = strip % blocks * tiling.COLUMNS + tl.arange(0, tiling.COLUMNS)[None, :]
    column = strip // blocks * segment + within
    slot = (strip if tiling.PLANAR else column) * tiling.parts + part
    top = part * tiling.steps * tiling.ROWS
    end = tl.minimum(top + tiling.steps * tiling.ROWS, tiling.matrix.rows)
    return Strip(top=top, end=end, pitch=row, column=column, exists=within < segment, slot=slot)


@triton.jit
def tile_at(top: tl.tensor, strip: Strip, ROWS: tl.constexpr) -> Elements:
    row = top + tl.arange(0, ROWS)[:, None]
    i = row * strip.pitch + strip.column
    return Elements(i=i, pack=i >> 3, valid=(row < strip.end) & strip.exists)


@triton.jit
def put_sum(
    sums: Array, slot: tl.tensor, exists: tl.tensor, lanes: tl.tensor, PLANAR: tl.constexpr
) -> None:
    lanes = lanes.to(tl.float64)
    if PLANAR:
        tl.store(sums + slot, tl.sum(lanes))
    else:
        tl.store(sums + slot, tl.sum(lanes, 0, keep_dims=True), mask=exists)


class Totals(NamedTuple):
    """What a kernel that walks the channels adds up."""

    sums: Array  # [channels, terms, count], or None if nothing was summed
    channels: int
    terms: int
    CHANNELS: tl.constexpr  # for each program


def totalling(sums: torch.Tensor | None, channels: int) -> tuple[tuple[int], Totals]:
    """The grid of a kernel that walks the channels, and its argument."""
    size = block(8, channels)
    terms = 0 if sums is None else sums.size(1)
    return (ceil_div(channels, size),), Totals(sums, channels, terms, CHANNELS=size)


class Channels(NamedTuple):
    """The channels that a kernel has in hand."""

    c: tl.tensor
    valid: tl.tensor
    size: tl.tensor  # how many there are in all


@triton.jit
def own_channels(totals: Totals) -> Channels:
    c = tl.program_id(0).to(tl.int64) * totals.CHANNELS + tl.arange(0, totals.CHANNELS)
    return Channels(c=c, valid=c < totals.channels, size=totals.channels)


@triton.jit
def total(totals: Totals, at: Channels, WHICH: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Each channel's total of one of COUNT interleaved sums."""
    lanes = tl.zeros((totals.CHANNELS, 128), tl.float64)
    done = tl.zeros((), tl.int64)
    while done < totals.terms:
        k = done + tl.arange(0, 128)[None, :]
        i = (at.c[:, None] * totals.terms + k) * COUNT
        lanes += tl.load(totals.sums + WHICH + i, at.valid[:, None] & (k < totals.terms), 0)
        done += 128
    return tl.sum(lanes, 1)
