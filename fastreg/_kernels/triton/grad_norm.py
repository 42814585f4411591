"""The norm of many gradients: for each dtype one launch that sums blocks, and one that adds up.

As in csrc/common/grad_norm.h, a second sum of shrunk numbers stands in where the first overflows.
"""

import torch
import triton
import triton.language as tl

from fastreg._kernels.triton.launch import DEVICE, Array, block, kernel, load
from fastreg._kernels.triton.tensor_table import (
    GRAD,
    NUMEL,
    Words,
    array_at,
    by_dtype,
    find_entry,
    upload,
)

SHRINK_FLOAT = tl.constexpr(2.0**-73)  # the squares of a block of up to 2^16 then fit
SHRINK_DOUBLE = tl.constexpr(2.0**-600)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _double(VALUE: tl.constexpr) -> tl.tensor:
    return tl.full((), VALUE, tl.float64)


@triton.jit
def _block_squares(x: tl.tensor) -> tl.tuple:
    shrink = _double(SHRINK_DOUBLE)
    plain = tl.sum(x * x).to(tl.float64)
    if x.dtype == tl.float64:
        shrunk = tl.sum((x * shrink) * (x * shrink))
    else:
        small = x * SHRINK_FLOAT
        grow = 1 / _double(SHRINK_FLOAT)
        regrown = tl.sum(small * small).to(tl.float64) * grow * grow
        plain = tl.where(plain < INFINITY, plain, regrown)
        shrunk = plain * shrink * shrink
    return plain, shrunk


@kernel
def _squares_kernel(
    table: Array,
    count: tl.int64,
    parts: Array,
    first_part: tl.int64,
    T: tl.constexpr,
    A: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry, number = find_entry(table, count)
    i = number * BLOCK + tl.arange(0, BLOCK)
    numel = tl.load(entry + NUMEL)
    if ((number + 1) * BLOCK <= numel) & (tl.load(entry + GRAD) % 16 == 0):
        plain, shrunk = _block_squares(load(array_at(entry, GRAD, T, None), i, None, A))
    else:
        valid = i < numel
        x = load(array_at(entry, GRAD, T, valid), i, valid, A)
        plain, shrunk = _block_squares(tl.where(valid, x, 0))
    part = parts + 2 * (first_part + tl.program_id(0))
    tl.store(part, plain)
    tl.store(part + 1, shrunk)


@kernel
def _merge_kernel(parts: Array, count: tl.int64, norm: Array, BLOCK: tl.constexpr) -> None:
    plain = tl.zeros((BLOCK,), tl.float64)
    shrunk = tl.zeros((BLOCK,), tl.float64)
    done = tl.zeros((), tl.int64)
    while done < count:
        i = done + tl.arange(0, BLOCK)
        plain += tl.load(parts + 2 * i, i < count, 0)
        shrunk += tl.load(parts + 2 * i + 1, i < count, 0)
        done += BLOCK
    total = tl.sum(plain)
    regrown = tl.sqrt(tl.sum(shrunk)) / _double(SHRINK_DOUBLE)
    tl.store(norm, tl.where(total < INFINITY, tl.sqrt(total), regrown))


def grad_norm(words: Words, norm: Array) -> None:
    launches = []
    for entries, types in by_dtype(words):
        numel = entries[:, NUMEL.value]
        size = block(4096, int(numel.max()))
        launches.append((*upload(entries, -(-numel // size)), types, size))
    count = sum(grid[0] for grid, *_ in launches)
    parts = torch.empty(count, 2, dtype=torch.float64, device=DEVICE)
    done = 0
    for grid, table, types, size in launches:
        _squares_kernel[grid](table, len(table), parts, done, **types, BLOCK=size)
        done += grid[0]
    _merge_kernel[(1,)](parts, count, norm, BLOCK=block(1024, count))
