"""The SGD step of csrc/common/sgd.h: for each dtype one launch, and one more for max-norm.

Tensors and their settings are rows of a table in device memory, which each program searches.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from fastreg._kernels.triton.launch import DEVICE, Array, block, kernel, load, narrow, store, widen

# The table's columns, as csrc/ops/python_backend.cpp writes them. LR and on hold float64 bits.
(
    FIRST_PROGRAM, PARAM, GRAD, BUFFER, COMPENSATION, STORED_LR, NUMEL, ROW, DTYPE, FIRST_STEP,
    NESTEROV, MAXIMIZE, DECOUPLED, PROXIMAL, LR, MOMENTUM, DAMPENING, DECAY, L1, MAX_NORM, WIDTH,
) = map(tl.constexpr, range(21))  # fmt: skip
_DTYPES = (tl.float32, tl.float64, tl.bfloat16, tl.float16)

# A CUDA graph copies its tables from the host again at each replay.
_recorded_tables: list[torch.Tensor] = []


@triton.jit
def _find(table: tl.tensor, count: tl.int64) -> tl.tuple:
    """This program's row of the table, and its number among that tensor's programs."""
    program = tl.program_id(0).to(tl.int64)
    low, high = tl.zeros((), tl.int64), count.to(tl.int64)
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * WIDTH + FIRST_PROGRAM) <= program
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    entry = table + low * WIDTH
    return entry, program - tl.load(entry + FIRST_PROGRAM)


@triton.jit
def _setting(entry: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(entry + COLUMN).to(tl.float64, bitcast=True)


@triton.jit
def _array(entry: tl.tensor, COLUMN: tl.constexpr, T: tl.constexpr, valid: tl.tensor) -> tl.tensor:
    """Whole blocks, which have no mask, are taken from aligned arrays only."""
    array = tl.load(entry + COLUMN).to(tl.pointer_type(T))
    if valid is None:
        array = tl.multiple_of(array, 16)
    return array


@triton.jit
def _has(entry: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(entry + COLUMN) != 0


@triton.jit
def _learning_rate(entry: tl.tensor) -> tl.tensor:
    lr = _setting(entry, LR)
    if _has(entry, STORED_LR):
        lr = tl.load(tl.load(entry + STORED_LR).to(tl.pointer_type(tl.float32))).to(tl.float64)
    return lr


@triton.jit
def _skips(found_inf: tl.tensor) -> tl.tensor:
    return tl.full((), 0, tl.int1) if found_inf is None else tl.load(found_inf) != 0


@triton.jit
def _load_weight(
    entry: tl.tensor, i: tl.tensor, valid: tl.tensor, T: tl.constexpr, A: tl.constexpr
) -> tl.tuple:
    """A weight is value + rest, where rest is what 16-bit storage could not hold."""
    value = load(_array(entry, PARAM, T, valid), i, valid, A)
    rest = tl.zeros_like(value)
    if T.primitive_bitwidth == 16:  # noqa: SIM102 (decided at compile time, unlike the next)
        if _has(entry, COMPENSATION):
            # It is stale if the sum rounds to another weight: something else wrote this one since.
            rest = tl.load(_array(entry, COMPENSATION, A, valid) + i, valid)
            rest = tl.where(widen(narrow(value + rest, T), A) == value, rest, 0)
    return value, rest


@triton.jit
def _store_weight(
    entry: tl.tensor, i: tl.tensor, valid: tl.tensor, value: tl.tensor, rest: tl.tensor,
    T: tl.constexpr,
) -> None:  # fmt: skip
    stored = narrow(value + rest, T)
    tl.store(_array(entry, PARAM, T, valid) + i, stored, valid)
    if T.primitive_bitwidth == 16:  # noqa: SIM102
        if _has(entry, COMPENSATION):
            left = rest - (widen(stored, tl.float32) - value)
            tl.store(_array(entry, COMPENSATION, tl.float32, valid) + i, left, valid)


@triton.jit
def _update(
    entry: tl.tensor, grad_scale: tl.tensor, i: tl.tensor, valid: tl.tensor,
    T: tl.constexpr, A: tl.constexpr,
) -> None:  # fmt: skip
    """Terms that are off are skipped and not multiplied by zero, which would turn Inf into NaN."""
    lr = _learning_rate(entry).to(A)
    decay = _setting(entry, DECAY).to(A)
    l1 = _setting(entry, L1).to(A)
    decoupled, proximal = _has(entry, DECOUPLED), _has(entry, PROXIMAL)

    value, rest = _load_weight(entry, i, valid, T, A)
    weight = value + rest
    g = load(_array(entry, GRAD, T, valid), i, valid, A)
    if grad_scale is not None:
        g *= (1 / tl.load(grad_scale).to(tl.float64)).to(A)
        store(_array(entry, GRAD, T, valid), i, valid, g)
    g = tl.where(_has(entry, MAXIMIZE), -g, g)
    if (decay != 0) & (decoupled == 0):
        g += decay * weight
    if (l1 != 0) & (proximal == 0):
        g += tl.where(weight > 0, l1, tl.where(weight < 0, -l1, 0))
    if _has(entry, BUFFER):
        momentum, velocity = _setting(entry, MOMENTUM).to(A), g
        if tl.load(entry + FIRST_STEP) == 0:
            velocity = load(_array(entry, BUFFER, T, valid), i, valid, A) * momentum
            velocity += g * (1 - _setting(entry, DAMPENING)).to(A)
        store(_array(entry, BUFFER, T, valid), i, valid, velocity)
        g = tl.where(_has(entry, NESTEROV), g + momentum * velocity, velocity)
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
    table: tl.tensor, count: tl.int64, grad_scale: tl.tensor, found_inf: tl.tensor,
    T: tl.constexpr, A: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if _skips(found_inf):
        return
    entry, number = _find(table, count)
    i, numel = number * BLOCK + tl.arange(0, BLOCK), tl.load(entry + NUMEL)
    addresses = tl.load(entry + PARAM) | tl.load(entry + GRAD)
    addresses |= tl.load(entry + BUFFER) | tl.load(entry + COMPENSATION)
    if ((number + 1) * BLOCK <= numel) & (addresses % 16 == 0):
        _update(entry, grad_scale, i, None, T, A)
    else:
        _update(entry, grad_scale, i, i < numel, T, A)


@kernel
def _max_norm_kernel(
    table: tl.tensor, count: tl.int64, found_inf: tl.tensor,
    T: tl.constexpr, A: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    if _skips(found_inf):
        return
    entry, number = _find(table, count)
    if _learning_rate(entry) == 0:
        return
    row, limit = tl.load(entry + ROW), _setting(entry, MAX_NORM)
    start = (number * ROWS + tl.arange(0, ROWS)[:, None]) * row
    exists, column = start < tl.load(entry + NUMEL), tl.arange(0, COLUMNS)[None, :]

    squares, done = tl.zeros((ROWS, COLUMNS), tl.float64), tl.zeros((), tl.int64)
    while done < row:
        valid = exists & (done + column < row)
        value, rest = _load_weight(entry, start + done + column, valid, T, A)
        squares += tl.where(valid, (value + rest) * (value + rest), 0)
        done += COLUMNS
    norm = tl.sqrt(tl.sum(squares, 1, keep_dims=True))
    factor, too_long = (limit / (norm + 1e-7)).to(A), exists & (norm > limit)

    done = tl.where(tl.max(too_long.to(tl.int32)) > 0, 0, row)
    while done < row:
        valid = too_long & (done + column < row)
        value, rest = _load_weight(entry, start + done + column, valid, T, A)
        scaled = (value + rest) * factor
        _store_weight(entry, start + done + column, valid, scaled, tl.zeros_like(scaled), T)
        done += COLUMNS


def _upload(entries: np.ndarray, programs: np.ndarray) -> tuple[tuple[int], torch.Tensor]:
    """The grid, and the table on the device. The copy does not wait for the GPU."""
    table = torch.empty(entries.shape, dtype=torch.int64, device="cpu", pin_memory=DEVICE != "cpu")
    table.numpy()[:] = entries
    table.numpy()[:, FIRST_PROGRAM.value] = programs.cumsum() - programs
    if DEVICE != "cpu" and torch.cuda.is_current_stream_capturing():
        _recorded_tables.append(table)
    return (int(programs.sum()),), table.to(DEVICE, non_blocking=True)


def step(words: bytes, grad_scale: Array, found_inf: Array) -> None:
    everything = np.frombuffer(words, np.int64).reshape(-1, WIDTH.value)
    for code in np.unique(everything[:, DTYPE.value]):
        entries, dtype = everything[everything[:, DTYPE.value] == code], _DTYPES[code]
        types = {"T": dtype, "A": tl.float64 if dtype == tl.float64 else tl.float32}
        numel = entries[:, NUMEL.value]
        size = block(1024, int(numel.max()))
        grid, table = _upload(entries, -(-numel // size))
        _update_kernel[grid](table, len(entries), grad_scale, found_inf, **types, BLOCK=size)

        entries = entries[entries[:, ROW.value] > 0]
        if len(entries):
            row = entries[:, ROW.value]
            rows = entries[:, NUMEL.value] // row
            height, width = block(4, int(rows.max())), block(256, int(row.max()))
            grid, table = _upload(entries, -(-rows // height))
            _max_norm_kernel[grid](
                table, len(entries), found_inf, **types, ROWS=height, COLUMNS=width
            )
