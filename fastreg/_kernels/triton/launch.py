"""Handing arrays to Triton kernels, and loading and storing them there."""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

from fastreg._kernels.triton import records

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
DEVICE = "cpu" if INTERPRETED else "cuda"

# A pointer in a kernel. It is launched as anything with `data_ptr` and `dtype`, or None if absent.
Array: TypeAlias = tl.tensor


class _Pointer:
    __slots__ = ("address", "dtype")

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self.address = address
        self.dtype = dtype

    def data_ptr(self) -> int:
        return self.address


def pointer(address: int, dtype_name: str) -> Array:
    dtype = getattr(torch, dtype_name)
    if not INTERPRETED.value:
        return _Pointer(address, dtype)
    # The interpreter wants a tensor, but uses only its address.
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but never compiled anew for an integer's value. A parameter may be a record."""
    parameters = inspect.get_annotations(function)
    del parameters["return"]
    if any(map(records.is_record, parameters.values())):
        return records.Kernel(function, parameters, jit=kernel)
    integers = [name for name, annotation in parameters.items() if annotation is tl.int64]
    return triton.jit(function, do_not_specialize=integers)


def ceil_div(a: int, b: int) -> int:
    """`triton.cdiv` takes a microsecond on the host."""
    return -(-a // b)


def block(size: int, needed: int) -> int:
    """`size` on a GPU. The interpreter pays for each program, so it takes fewer and larger ones."""
    return int(min(triton.next_power_of_2(needed), 16 * size)) if INTERPRETED.value else size


def arithmetic(array: Array) -> tl.dtype:
    return tl.float64 if array.dtype == torch.float64 else tl.float32


@triton.jit
def widen(x: tl.tensor, A: tl.constexpr) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:  # it gets bfloat16's subnormals wrong
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(A)


@triton.jit
def narrow(x: tl.tensor, T: tl.constexpr) -> tl.tensor:
    if T.primitive_bitwidth == 16:
        x = x.to(tl.float32)
    if INTERPRETED and tl.bfloat16 == T:  # it truncates where hardware rounds
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(T)


@triton.jit
def load(array: tl.tensor, i: tl.tensor, valid: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """Elements that are not valid hold anything. If `valid` is None, all are."""
    return widen(tl.load(array + i, mask=valid), A)


@triton.jit
def store(array: tl.tensor, i: tl.tensor, valid: tl.tensor, x: tl.tensor) -> None:
    tl.store(array + i, narrow(x, array.dtype.element_ty), mask=valid)
