"""y = residual + path * mask * activation(x + bias)"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastreg._kernels.triton import channels
from fastreg._kernels.triton.channels import Axis, Elements, Tiling, Totals
from fastreg._kernels.triton.epilogue import (
    Epilogue,
    activate_and_drop,
    path_of_elements,
    path_of_packs,
    through_activation,
    through_mask,
)
from fastreg._kernels.triton.launch import Array, arithmetic, kernel, load, store


class DropoutForward(NamedTuple):
    numel: int
    x: Array
    bias: Array
    bias_axis: Axis
    epilogue: Epilogue
    residual: Array
    y: Array


@kernel
def _forward_kernel(call: DropoutForward, A: tl.constexpr, PACKS: tl.constexpr) -> None:
    pack, i, whole = channels.own_packs(call.numel, PACKS)
    # Unrolled into the two cases: with no mask if the block is whole, else with one.
    for WHOLE in tl.static_range(2):
        if whole == WHOLE:
            _forward(call, Elements(i, pack, None if WHOLE else i < call.numel), A)


@triton.jit
def _forward(call: DropoutForward, at: Elements, A: tl.constexpr) -> None:
    path = path_of_packs(at.pack, call.epilogue, A)
    z = load(call.x, at.i, at.valid, A)
    if call.bias is not None:
        z += channels.along(call.bias, at.pack, call.bias_axis, A)
    z = path * activate_and_drop(z, at, call.epilogue)
    if call.residual is not None:
        z += load(call.residual, at.i, at.valid, A)
    store(call.y, at.i, at.valid, z)


def forward(call: DropoutForward) -> None:
    grid, packs = channels.packing(call.numel)
    _forward_kernel[grid](call, A=arithmetic(call.x), PACKS=packs)


class DropoutBackward(NamedTuple):
    numel: int
    x: Array
    bias: Array
    bias_axis: Axis
    epilogue: Epilogue
    grad_y: Array
    grad_x: Array


@triton.jit
def _backward(call: DropoutBackward, at: Elements, bias: tl.tensor, path: tl.tensor) -> tl.tensor:
    """Stores the gradient of x, and returns it unrounded."""
    g = through_mask(path * load(call.grad_y, at.i, at.valid, path.dtype), at, call.epilogue)
    if call.epilogue.ACTIVATION != "none":
        z = load(call.x, at.i, at.valid, g.dtype) + bias
        g = through_activation(g, z, call.epilogue.slope, call.epilogue.ACTIVATION)
    store(call.grad_x, at.i, at.valid, g)
    return g


@kernel
def _backward_kernel(call: DropoutBackward, A: tl.constexpr, PACKS: tl.constexpr) -> None:
    pack, i, whole = channels.own_packs(call.numel, PACKS)
    bias = 0 if call.bias is None else channels.along(call.bias, pack, call.bias_axis, A)
    path = path_of_packs(pack, call.epilogue, A)
    for WHOLE in tl.static_range(2):
        if whole == WHOLE:
            _backward(call, Elements(i, pack, None if WHOLE else i < call.numel), bias, path)


@kernel
def _bias_backward_kernel(
    call: DropoutBackward, tiling: Tiling, sums: Array, A: tl.constexpr
) -> None:
    """The same, walking by columns to add the bias's gradient up on the way."""
    strip = channels.own_strip(tiling)
    c = strip.column // tiling.matrix.inner
    bias = 0 if call.bias is None else load(call.bias, c, strip.exists, A)
    lanes = tl.zeros((tiling.ROWS, tiling.COLUMNS), A)
    top = strip.top
    while top < strip.end:
        at = channels.tile_at(top, strip, tiling.ROWS)
        g = _backward(call, at, bias, path_of_elements(at.i, call.epilogue, A))
        lanes += tl.where(at.valid, g, 0)
        top += tiling.ROWS
    channels.put_sum(sums, strip.slot, strip.exists, lanes, tiling.PLANAR)


@kernel
def _bias_total_kernel(totals: Totals, grad_bias: Array) -> None:
    at = channels.own_channels(totals)
    store(grad_bias, at.c, at.valid, channels.total(totals, at, WHICH=0, COUNT=1))


def backward(call: DropoutBackward, grad_bias: Array) -> None:
    wide = arithmetic(call.grad_x)
    if grad_bias is None:
        grid, packs = channels.packing(call.numel)
        _backward_kernel[grid](call, A=wide, PACKS=packs)
        return
    grid, tiling, sums = channels.tile(channels.matrix_of(call.numel, call.bias_axis), count=1)
    _bias_backward_kernel[grid](call, tiling, sums, A=wide)
    grid, totals = channels.totalling(sums, call.bias_axis.size)
    _bias_total_kernel[grid](totals, grad_bias)
