"""Many tensors in one launch: each is a row of a table of 64-bit words in device memory."""

from collections.abc import Iterator

import numpy as np
import torch
import triton
import triton.language as tl

from fastreg._kernels.triton.launch import DEVICE

# What csrc/ops/optimizer_table.h sends: the names of some columns, and their words, row by row.
Words = tuple[list[str], bytes]

WIDTH = tl.constexpr(32)
_DTYPES = (tl.float32, tl.float64, tl.bfloat16, tl.float16)
_columns: dict[str, int] = {}
# A CUDA graph copies its tables from the host again at each replay.
_recorded_tables: list[torch.Tensor] = []


def column(name: str) -> tl.constexpr:
    """Gives a column its place. One that a call does not send holds zeros."""
    index = _columns.setdefault(name, len(_columns))
    assert index < WIDTH.value
    return tl.constexpr(index)


FIRST_PROGRAM = column("first_program")
NUMEL = column("numel")
DTYPE = column("dtype")
GRAD = column("grad")


@triton.jit
def find_entry(table: tl.tensor, count: tl.int64) -> tl.tuple:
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
def setting(entry: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(entry + COLUMN).to(tl.float64, bitcast=True)


@triton.jit
def has(entry: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(entry + COLUMN) != 0


@triton.jit
def array_at(
    entry: tl.tensor, COLUMN: tl.constexpr, T: tl.constexpr, valid: tl.tensor
) -> tl.tensor:
    """Whole blocks, which have no mask, are taken from aligned arrays only."""
    array = tl.load(entry + COLUMN).to(tl.pointer_type(T))
    if valid is None:
        array = tl.multiple_of(array, 16)
    return array


def by_dtype(words: Words) -> Iterator[tuple[np.ndarray, dict[str, tl.dtype]]]:
    """The rows of each dtype, with that type as T and the type of its arithmetic as A."""
    names, data = words
    sent = np.frombuffer(data, np.int64).reshape(-1, len(names))
    rows = np.zeros((len(sent), WIDTH.value), np.int64)
    rows[:, [_columns[name] for name in names]] = sent
    codes = rows[:, DTYPE.value]
    for code in np.unique(codes):
        dtype = _DTYPES[code]
        yield rows[codes == code], {"T": dtype, "A": dtype if dtype == tl.float64 else tl.float32}


def upload(entries: np.ndarray, programs: np.ndarray) -> tuple[tuple[int], torch.Tensor]:
    """The grid, and the table on the device. The copy does not wait for the GPU."""
    table = torch.empty(entries.shape, dtype=torch.int64, device="cpu", pin_memory=DEVICE != "cpu")
    table.numpy()[:] = entries
    table.numpy()[:, FIRST_PROGRAM.value] = programs.cumsum() - programs
    if DEVICE != "cpu" and torch.cuda.is_current_stream_capturing():
        _recorded_tables.append(table)
    return (int(programs.sum()),), table.to(DEVICE, non_blocking=True)
