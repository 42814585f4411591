"""The two walks over a dense array with a channel dimension.

Elementwise kernels take packs of eight elements, as a [PACKS, 8] block: a pack has one byte of
mask. Sums see the array as a matrix with one row for each index outside the channels, and take a
[ROWS, COLUMNS] tile at a time. Each program writes its own sums, so their order is fixed.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fastreg._kernels.triton.launch import DEVICE, block, load

# How a pack lies along a dimension: in two indices at most, in eight consecutive ones, or anyhow.
PLANES, LANES, ANY = (tl.constexpr(k) for k in range(3))


def lie(size: int, stride: int) -> int:
    return int((PLANES if stride >= 8 else LANES if stride == 1 and size % 8 == 0 else ANY).value)


def flat_launch(numel: int) -> tuple[tuple[int], int]:
    """The grid, and PACKS."""
    packs = block(256, triton.cdiv(numel, 8))
    return (triton.cdiv(numel, 8 * packs),), packs


@triton.jit
def own_packs(numel: tl.int64, PACKS: tl.constexpr) -> tl.tuple:
    """This program's pack numbers, its elements' offsets, and whether they all exist.

    A load under a mask that may end anywhere is split into scalars, so only the last has one.
    """
    first = tl.program_id(0).to(tl.int64) * PACKS
    pack = first + tl.arange(0, PACKS)[:, None]
    return pack, pack * 8 + tl.arange(0, 8)[None, :], (first + PACKS) * 8 <= numel


@triton.jit
def along(
    values: tl.tensor, pack: tl.tensor, size: tl.int64, stride: tl.int64,
    LIE: tl.constexpr, A: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each element's value, of an array with one for each index of a dimension."""
    lane = tl.arange(0, 8)[None, :]
    if LIE == LANES:
        found = load(values, pack % (size // 8) * 8 + lane, None, A)
    elif LIE == PLANES:
        plane = pack * 8 // stride
        here = plane % size
        left = tl.minimum((plane + 1) * stride - pack * 8, 8).to(tl.int32)
        following = load(values, tl.where(here + 1 < size, here + 1, 0), None, A)
        found = tl.where(lane < left, load(values, here, None, A), following)
    else:
        found = load(values, (pack * 8 + lane) // stride % size, None, A)
    return found


class Tiling(NamedTuple):
    """How the programs of a sum share the matrix out.

    A row is cut into segments: planes if they are large, else it is one. A program takes COLUMNS
    columns of one segment, in one part of the rows.
    """

    grid: tuple[int]
    arguments: dict[str, Any]  # for `own_tile`
    terms: int  # sums that each channel gets


def tiling(numel: int, channels: int, inner: int) -> Tiling:
    row = channels * inner
    rows, planar = numel // row, inner >= 32
    segment = inner if planar else row
    height, width = (32, 64) if rows > 8 or segment <= 64 else (2, 1024)
    height, width = block(height, rows), block(width, segment if planar else min(row, 2 * width))
    strips = row // segment * triton.cdiv(segment, width)
    # Enough programs to fill a large GPU, and no lane adding more than 64 terms in float.
    steps = min(max(triton.cdiv(rows, height) * strips // 1024, 4), 64)
    parts = triton.cdiv(rows, steps * height)
    sizes = {"rows": rows, "row": row, "segment": segment, "steps": steps, "parts": parts}
    shape = {"ROWS": height, "COLUMNS": width, "PLANAR": planar, "ALIGNED": segment % 8 == 0}
    terms = parts * (triton.cdiv(inner, width) if planar else inner)
    return Tiling((strips * parts,), sizes | shape, terms)


def partial_sums(count: int, channels: int, tiles: Tiling) -> torch.Tensor:
    return torch.empty(channels, tiles.terms, count, dtype=torch.float64, device=DEVICE)


@triton.jit
def own_tile(
    rows: tl.int64, row: tl.int64, segment: tl.int64, steps: tl.int64, parts: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PLANAR: tl.constexpr, ALIGNED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's rows, its columns and which of them exist, the row length, and its slots."""
    if ALIGNED:  # no change, but the compiler now knows that it may use vectors
        row, segment = row // 8 * 8, segment // 8 * 8
    blocks = tl.cdiv(segment, COLUMNS)
    strips = row // segment * blocks
    program = tl.program_id(0).to(tl.int64)
    part, strip = program // strips, program % strips
    within = strip % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    column = strip // blocks * segment + within
    slot = (strip if PLANAR else column) * parts + part
    begin = part * steps * ROWS
    return begin, tl.minimum(begin + steps * ROWS, rows), column, within < segment, row, slot


@triton.jit
def put_sum(
    sums: tl.tensor, slot: tl.tensor, exists: tl.tensor, lanes: tl.tensor, PLANAR: tl.constexpr
) -> None:
    lanes = lanes.to(tl.float64)
    if PLANAR:
        tl.store(sums + slot, tl.sum(lanes))
    else:
        tl.store(sums + slot, tl.sum(lanes, 0, keep_dims=True), mask=exists)


def channel_launch(channels: int) -> tuple[tuple[int], int]:
    """The grid of a kernel that works on channels, and CHANNELS."""
    size = block(8, channels)
    return (triton.cdiv(channels, size),), size


@triton.jit
def own_channels(channels: tl.int64, CHANNELS: tl.constexpr) -> tl.tuple:
    c = tl.program_id(0).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    return c, c < channels


@triton.jit
def total(
    sums: tl.tensor, c: tl.tensor, valid: tl.tensor, terms: tl.int64, COUNT: tl.constexpr
) -> tl.tensor:
    """Each channel's total of the first of COUNT interleaved sums."""
    lanes = tl.zeros((c.shape[0], 128), tl.float64)
    done = tl.zeros((), tl.int64)
    while done < terms:
        k = done + tl.arange(0, 128)[None, :]
        lanes += tl.load(sums + (c[:, None] * terms + k) * COUNT, valid[:, None] & (k < terms), 0)
        done += 128
    return tl.sum(lanes, 1)
