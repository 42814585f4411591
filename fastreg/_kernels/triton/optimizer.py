"""The step of csrc/common/optimizer.h: for each dtype one launch, and one more for max-norm.

Tensors and their settings are rows of a table in device memory, which each program searches.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from fastreg._kernels.triton.launch import Array, block, kernel, load, narrow, store, widen
from fastreg._kernels.triton.tensor_table import (
    GRAD,
    NUMEL,
    WIDTH,
    Words,
    array_at,
    by_dtype,
    column,
    find_entry,
    has,
    setting,
    upload,
)

ROW = column("row")
PARAM = column("param")
COMPENSATION = column("compensation")
LR = column("lr")
STORED_LR = column("stored_lr")
DECAY = column("weight_decay")
L1 = column("l1")
MAX_NORM = column("max_norm")
MAXIMIZE = column("maximize")
DECOUPLED = column("decoupled")
PROXIMAL = column("proximal")
FIRST_MOMENT = column("first_moment")
# SGD's
FIRST_STEP = column("first_step")
MOMENTUM = column("momentum")
DAMPENING = column("dampening")
NESTEROV = column("nesterov")
# AdamW's. _count_kernel fills in the two factors.
SECOND_MOMENT = column("second_moment")
LARGEST_MOMENT = column("largest_moment")
STEP_COUNT = column("step_count")
BETA1 = column("beta1")
STORED_BETA1 = column("stored_beta1")
BETA2 = column("beta2")
STORED_BETA2 = column("stored_beta2")
EPS = column("eps")
MEAN_FACTOR = column("mean_factor")
DEVIATION_FACTOR = column("deviation_factor")

INFINITY = tl.constexpr(float("inf"))


class Scaling(NamedTuple):
    """That of csrc/common/optimizer.h."""

    grad_scale: Array
    found_inf: Array
    grad_norm: Array
    max_grad_norm: float


@triton.jit
def _live_setting(entry: tl.tensor, VALUE: tl.constexpr, STORED: tl.constexpr) -> tl.tensor:
    """One that may be a float32 on the device."""
    value = setting(entry, VALUE)
    if has(entry, STORED):
        value = tl.load(tl.load(entry + STORED).to(tl.pointer_type(tl.float32))).to(tl.float64)
    return value


@triton.jit
def _skips(scaling: Scaling) -> tl.tensor:
    skips = tl.full((), 0, tl.int1)
    if scaling.found_inf is not None:
        skips |= tl.load(scaling.found_inf) != 0
    if scaling.grad_norm is not None:
        skips |= (tl.load(scaling.grad_norm) < INFINITY) == 0
    return skips


@triton.jit
def _load_weight(
    entry: tl.tensor, i: tl.tensor, valid: tl.tensor, T: tl.constexpr, A: tl.constexpr
) -> tl.tuple:
    """A weight is value + rest, where rest is what 16-bit storage could not hold."""
    value = load(array_at(entry, PARAM, T, valid), i, valid, A)
    rest = tl.zeros_like(value)
    if T.primitive_bitwidth == 16:  # noqa: SIM102 (decided at compile time, unlike the next)
        if has(entry, COMPENSATION):
            # It is stale if the sum rounds to another weight: something else wrote this one since.
            rest = tl.load(array_at(entry, COMPENSATION, A, valid) + i, valid)
            rest = tl.where(widen(narrow(value + rest, T), A) == value, rest, 0)
    return value, rest


@triton.jit
def _store_weight(
    entry: tl.tensor,
    i: tl.tensor,
    valid: tl.tensor,
    value: tl.tensor,
    rest: tl.tensor,
    T: tl.constexpr,
) -> None:
    stored = narrow(value + rest, T)
    tl.store(array_at(entry, PARAM, T, valid) + i, stored, valid)
    if T.primitive_bitwidth == 16:  # noqa: SIM102
        if has(entry, COMPENSATION):
            left = rest - (widen(stored, tl.float32) - value)
            tl.store(array_at(entry, COMPENSATION, tl.float32, valid) + i, left, valid)


@triton.jit
def _sgd_direction(
    entry: tl.tensor, i: tl.tensor, valid: tl.tensor, g: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    if has(entry, FIRST_MOMENT):
        momentum = setting(entry, MOMENTUM).to(g.dtype)
        velocity = g
        if tl.load(entry + FIRST_STEP) == 0:
            velocity = load(array_at(entry, FIRST_MOMENT, T, valid), i, valid, g.dtype) * momentum
            velocity += g * (1 - setting(entry, DAMPENING)).to(g.dtype)
        store(array_at(entry, FIRST_MOMENT, T, valid), i, valid, velocity)
        g = tl.where(has(entry, NESTEROV), g + momentum * velocity, velocity)
    return g


@triton.jit
def _load_moment(
    entry: tl.tensor,
    COLUMN: tl.constexpr,
    i: tl.tensor,
    valid: tl.tensor,
    T: tl.constexpr,
    A: tl.constexpr,
) -> tl.tensor:
    """Beside a compensation, AdamW's moments are float32."""
    if has(entry, COMPENSATION):
        moment = load(array_at(entry, COLUMN, A, valid), i, valid, A)
    else:
        moment = load(array_at(entry, COLUMN, T, valid), i, valid, A)
    return moment


@triton.jit
def _store_moment(
    entry: tl.tensor,
    COLUMN: tl.constexpr,
    i: tl.tensor,
    valid: tl.tensor,
    moment: tl.tensor,
    T: tl.constexpr,
) -> None:
    if has(entry, COMPENSATION):
        store(array_at(entry, COLUMN, moment.dtype, valid), i, valid, moment)
    else:
        store(array_at(entry, COLUMN, T, valid), i, valid, moment)


@triton.jit
def _adamw_direction(
    entry: tl.tensor, i: tl.tensor, valid: tl.tensor, g: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    A: tl.constexpr = g.dtype
    beta1 = _live_setting(entry, BETA1, STORED_BETA1)
    beta2 = _live_setting(entry, BETA2, STORED_BETA2)
    mean = _load_moment(entry, FIRST_MOMENT, i, valid, T, A)
    square = _load_moment(entry, SECOND_MOMENT, i, valid, T, A)
    mean = mean * beta1.to(A) + g * (1 - beta1).to(A)
    square = square * beta2.to(A) + g * (1 - beta2).to(A) * g
    _store_moment(entry, FIRST_MOMENT, i, valid, mean, T)
    _store_moment(entry, SECOND_MOMENT, i, valid, square, T)
    if has(entry, LARGEST_MOMENT):
        largest = _load_moment(entry, LARGEST_MOMENT, i, valid, T, A)
        square = tl.where(largest > square, largest, square)
        _store_moment(entry, LARGEST_MOMENT, i, valid, square, T)
    deviation = tl.sqrt(square) * setting(entry, DEVIATION_FACTOR).to(A)
    return mean * setting(entry, MEAN_FACTOR).to(A) / (deviation + setting(entry, EPS).to(A))


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """By squaring, since Triton has no power that serves every GPU."""
    result = tl.full((), 1, tl.float64)
    while exponent > 0:
        result = tl.where(exponent % 2 == 1, result * base, result)
        base *= base
        exponent //= 2
    return result


@kernel
def _count_kernel(table: Array, scaling: Scaling) -> None:
    """A program for each tensor. It counts the step, and notes AdamW's bias corrections."""
    if _skips(scaling):
        return
    entry = table + tl.program_id(0) * WIDTH
    counter = tl.load(entry + STEP_COUNT).to(tl.pointer_type(tl.float32))
    count = tl.load(counter) + 1
    tl.debug_barrier()  # each thread has read the old count
    tl.store(counter, count)
    mean_bias = 1 - _power(_live_setting(entry, BETA1, STORED_BETA1), count.to(tl.int64))
    square_bias = 1 - _power(_live_setting(entry, BETA2, STORED_BETA2), count.to(tl.int64))
    tl.store(entry + MEAN_FACTOR, (1 / mean_bias).to(tl.int64, bitcast=True))
    tl.store(entry + DEVIATION_FACTOR, (1 / tl.sqrt(square_bias)).to(tl.int64, bitcast=True))


@triton.jit
def _update(
    entry: tl.tensor,
    scaling: Scaling,
    i: tl.tensor,
    valid: tl.tensor,
    RULE: tl.constexpr,
    T: tl.constexpr,
    A: tl.constexpr,
) -> None:
    """Terms that are off are skipped and not multiplied by zero, which would turn Inf into NaN."""
    lr = _live_setting(entry, LR, STORED_LR).to(A)
    decay = setting(entry, DECAY).to(A)
    l1 = setting(entry, L1).to(A)
    decoupled, proximal = has(entry, DECOUPLED), has(entry, PROXIMAL)

    value, rest = _load_weight(entry, i, valid, T, A)
    weight = value + rest
    g = load(array_at(entry, GRAD, T, valid), i, valid, A)
    if scaling.grad_scale is not None:
        g *= (1 / tl.load(scaling.grad_scale).to(tl.float64)).to(A)
        store(array_at(entry, GRAD, T, valid), i, valid, g)
    if scaling.grad_norm is not None:
        divisor = tl.load(scaling.grad_norm) + tl.full((), 1e-6, tl.float64)
        g *= tl.minimum(scaling.max_grad_norm / divisor, 1).to(A)
    g = tl.where(has(entry, MAXIMIZE), -g, g)
    if (decay != 0) & (decoupled == 0):
        g += decay * weight
    if (l1 != 0) & (proximal == 0):
        g += tl.where(weight > 0, l1, tl.where(weight < 0, -l1, 0))
    g = RULE(entry, i, valid, g, T)
    if (decay != 0) & decoupled:
        g += decay * weight
    rest -= lr * g
    if (l1 != 0) & proximal:
        weight, shrink = value + rest, lr * l1
        pull = tl.where(weight > 0, shrink, -shrink)
        rest = tl.where(tl.abs(weight) <= shrink, -value, rest - pull)
    _store_weight(entry, i, valid, value, rest, T)


@kernel
def _update_kernel(
    table: Array,
    count: int,
    scaling: Scaling,
    RULE: tl.constexpr,
    T: tl.constexpr,
    A: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if _skips(scaling):
        return
    entry, number = find_entry(table, count)
    i, numel = number * BLOCK + tl.arange(0, BLOCK), tl.load(entry + NUMEL)
    addresses = tl.load(entry + PARAM) | tl.load(entry + GRAD)
    addresses |= tl.load(entry + FIRST_MOMENT) | tl.load(entry + COMPENSATION)
    addresses |= tl.load(entry + SECOND_MOMENT) | tl.load(entry + LARGEST_MOMENT)
    if ((number + 1) * BLOCK <= numel) & (addresses % 16 == 0):
        _update(entry, scaling, i, None, RULE, T, A)
    else:
        _update(entry, scaling, i, i < numel, RULE, T, A)


@kernel
def _max_norm_kernel(
    table: Array,
    count: int,
    scaling: Scaling,
    T: tl.constexpr,
    A: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if _skips(scaling):
        return
    entry, number = find_entry(table, count)
    if _live_setting(entry, LR, STORED_LR) == 0:
        return
    row, limit = tl.load(entry + ROW), setting(entry, MAX_NORM)
    start = (number * ROWS + tl.arange(0, ROWS)[:, None]) * row
    exists = start < tl.load(entry + NUMEL)
    lane = tl.arange(0, COLUMNS)[None, :]

    squares, done = tl.zeros((ROWS, COLUMNS), tl.float64), tl.zeros((), tl.int64)
    while done < row:
        valid = exists & (done + lane < row)
        value, rest = _load_weight(entry, start + done + lane, valid, T, A)
        squares += tl.where(valid, (value + rest) * (value + rest), 0)
        done += COLUMNS
    norm = tl.sqrt(tl.sum(squares, 1, keep_dims=True))
    factor, too_long = (limit / (norm + 1e-7)).to(A), exists & (norm > limit)

    done = tl.where(tl.max(too_long.to(tl.int32)) > 0, 0, row)
    while done < row:
        valid = too_long & (done + lane < row)
        value, rest = _load_weight(entry, start + done + lane, valid, T, A)
        scaled = (value + rest) * factor
        _store_weight(entry, start + done + lane, valid, scaled, tl.zeros_like(scaled), T)
        done += COLUMNS


def sgd_step(words: Words, scaling: Scaling) -> None:
    _step(words, scaling, rule=_sgd_direction, counts_steps=False)


def adamw_step(words: Words, scaling: Scaling) -> None:
    _step(words, scaling, rule=_adamw_direction, counts_steps=True)


def _step(words: Words, scaling: Scaling, rule: Any, counts_steps: bool) -> None:
    for entries, types in by_dtype(words):
        numel = entries[:, NUMEL.value]
        size = block(1024, max(int(numel.max()), 1))
        grid, table = upload(entries, -(-numel // size))
        if counts_steps:
            _count_kernel[(len(entries),)](table, scaling)
        if numel.any():
            _update_kernel[grid](table, len(entries), scaling, RULE=rule, **types, BLOCK=size)
        _limit_rows(entries[entries[:, ROW.value] > 0], scaling, types)


def _limit_rows(entries: np.ndarray, scaling: Scaling, types: dict[str, tl.dtype]) -> None:
    if not len(entries):
        return
    row = entries[:, ROW.value]
    rows = entries[:, NUMEL.value] // row
    height = block(4, int(rows.max()))
    width = block(256, int(row.max()))
    grid, table = upload(entries, -(-rows // height))
    _max_norm_kernel[grid](table, len(entries), scaling, **types, ROWS=height, COLUMNS=width)
