"""y = residual + path * mask * activation(x + bias)"""

import triton
import triton.language as tl

from fastreg._kernels.triton import channels
from fastreg._kernels.triton.channels import (
    along,
    own_channels,
    own_packs,
    own_tile,
    put_sum,
    total,
)
from fastreg._kernels.triton.epilogue import (
    NONE,
    Epilogue,
    activate_and_drop,
    path_factor,
    through_activation,
    through_mask,
)
from fastreg._kernels.triton.launch import Array, arithmetic, kernel, load, store


@kernel
def _forward_kernel(
    x: tl.tensor, bias: tl.tensor, residual: tl.tensor, y: tl.tensor,
    numel: tl.int64, bias_size: tl.int64, inner: tl.int64,
    mask: tl.tensor, key: tl.tensor,
    high: tl.int64, low: tl.int64,
    scale: tl.float64, slope: tl.float64,
    path: tl.tensor, samples: tl.int64, sample_stride: tl.int64, path_p: tl.float64,
    path_scale: tl.float64,
    ACTIVATION: tl.constexpr, DROPS: tl.constexpr, PATH_LIE: tl.constexpr, LIE: tl.constexpr,
    A: tl.constexpr, PACKS: tl.constexpr,
) -> None:  # fmt: skip
    pack, i, whole = own_packs(numel, PACKS)
    # Unrolled into the two cases: with no mask if the block is whole, else with one.
    for WHOLE in tl.static_range(2):
        if whole == WHOLE:
            _forward(
                x, bias, residual, y, (bias_size, inner), pack, i, None if WHOLE else i < numel,
                mask, key, (high, low), scale, slope,
                path_factor(path, pack, (samples, sample_stride, path_p, path_scale), PATH_LIE, A),
                ACTIVATION, DROPS, LIE, A,
            )  # fmt: skip


@triton.jit
def _forward(
    x: tl.tensor, bias: tl.tensor, residual: tl.tensor, y: tl.tensor, axis: tl.tuple,
    pack: tl.tensor, i: tl.tensor, valid: tl.tensor,
    mask: tl.tensor, key: tl.tensor, digits: tl.tuple, scale: tl.float64, slope: tl.float64,
    factor: tl.tensor,
    ACTIVATION: tl.constexpr, DROPS: tl.constexpr, LIE: tl.constexpr, A: tl.constexpr,
) -> None:  # fmt: skip
    z = load(x, i, valid, A)
    if bias is not None:
        z += along(bias, pack, axis[0], axis[1], LIE, A)
    z = factor * activate_and_drop(
        z, pack, valid, mask, key, digits, scale, slope, ACTIVATION, DROPS
    )
    if residual is not None:
        z += load(residual, i, valid, A)
    store(y, i, valid, z)


def forward(
    numel: int, bias_size: int, inner: int, epilogue: Epilogue,
    x: Array, bias: Array, residual: Array, y: Array,
) -> None:  # fmt: skip
    grid, packs = channels.flat_launch(numel)
    _forward_kernel[grid](
        x, bias, residual, y, numel, bias_size, inner, **epilogue.forward_arguments(),
        LIE=channels.lie(bias_size, inner), A=arithmetic(x), PACKS=packs,
    )  # fmt: skip


@triton.jit
def _backward(
    x: tl.tensor, grad_y: tl.tensor, grad_x: tl.tensor, bias: tl.tensor,
    pack: tl.tensor, i: tl.tensor, valid: tl.tensor,
    mask: tl.tensor, scale: tl.float64, slope: tl.float64, factor: tl.tensor,
    ACTIVATION: tl.constexpr, DROPS: tl.constexpr, A: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores the gradient of x, and returns it unrounded."""
    g = through_mask(factor * load(grad_y, i, valid, A), pack, i, valid, mask, scale, DROPS)
    if ACTIVATION != NONE:
        g = through_activation(g, load(x, i, valid, A) + bias, slope, ACTIVATION)
    store(grad_x, i, valid, g)
    return g


@kernel
def _backward_kernel(
    x: tl.tensor, bias: tl.tensor, grad_y: tl.tensor, grad_x: tl.tensor,
    numel: tl.int64, bias_size: tl.int64, inner: tl.int64,
    mask: tl.tensor, scale: tl.float64, slope: tl.float64,
    path: tl.tensor, samples: tl.int64, sample_stride: tl.int64, path_p: tl.float64,
    path_scale: tl.float64,
    ACTIVATION: tl.constexpr, DROPS: tl.constexpr, PATH_LIE: tl.constexpr, LIE: tl.constexpr,
    A: tl.constexpr, PACKS: tl.constexpr,
) -> None:  # fmt: skip
    pack, i, whole = own_packs(numel, PACKS)
    shift = 0 if bias is None else along(bias, pack, bias_size, inner, LIE, A)
    factor = path_factor(path, pack, (samples, sample_stride, path_p, path_scale), PATH_LIE, A)
    for WHOLE in tl.static_range(2):
        if whole == WHOLE:
            _backward(
                x, grad_y, grad_x, shift, pack, i, None if WHOLE else i < numel,
                mask, scale, slope, factor, ACTIVATION, DROPS, A,
            )  # fmt: skip


@kernel
def _bias_backward_kernel(
    x: tl.tensor, bias: tl.tensor, grad_y: tl.tensor, grad_x: tl.tensor, sums: tl.tensor,
    inner: tl.int64,
    rows: tl.int64, row: tl.int64, segment: tl.int64, steps: tl.int64, parts: tl.int64,
    mask: tl.tensor, scale: tl.float64, slope: tl.float64,
    path: tl.tensor, samples: tl.int64, sample_stride: tl.int64, path_p: tl.float64,
    path_scale: tl.float64,
    ACTIVATION: tl.constexpr, DROPS: tl.constexpr, A: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PLANAR: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """The same, walking by columns to add the bias's gradient up on the way."""
    top, end, column, exists, pitch, slot = own_tile(
        rows, row, segment, steps, parts, ROWS, COLUMNS, PLANAR, ALIGNED
    )
    shift = 0 if bias is None else load(bias, column // inner, exists, A)
    lanes = tl.zeros((ROWS, COLUMNS), A)
    while top < end:
        r = top + tl.arange(0, ROWS)[:, None]
        i, valid = r * pitch + column, (r < end) & exists
        factor = path_factor(path, i, (samples, sample_stride, path_p, path_scale), None, A)
        g = _backward(
            x, grad_y, grad_x, shift, i >> 3, i, valid, mask, scale, slope, factor,
            ACTIVATION, DROPS, A,
        )  # fmt: skip
        lanes += tl.where(valid, g, 0)
        top += ROWS
    put_sum(sums, slot, exists, lanes, PLANAR)


@kernel
def _bias_total_kernel(
    sums: tl.tensor, grad_bias: tl.tensor, size: tl.int64, terms: tl.int64, CHANNELS: tl.constexpr
) -> None:
    c, valid = own_channels(size, CHANNELS)
    store(grad_bias, c, valid, total(sums, c, valid, terms, 1))


def backward(
    numel: int, bias_size: int, inner: int, epilogue: Epilogue,
    x: Array, bias: Array, grad_y: Array, grad_x: Array, grad_bias: Array,
) -> None:  # fmt: skip
    arrays, wide = (x, bias, grad_y, grad_x), arithmetic(grad_x)
    if grad_bias is None:
        grid, packs = channels.flat_launch(numel)
        _backward_kernel[grid](
            *arrays, numel, bias_size, inner, **epilogue.flat_arguments(),
            LIE=channels.lie(bias_size, inner), A=wide, PACKS=packs,
        )  # fmt: skip
        return
    tiles = channels.tiling(numel, bias_size, inner)
    sums = channels.partial_sums(1, bias_size, tiles)
    _bias_backward_kernel[tiles.grid](
        *arrays, sums, inner, **tiles.arguments, **epilogue.arguments(), A=wide
    )
    grid, size = channels.channel_launch(bias_size)
    _bias_total_kernel[grid](sums, grad_bias, bias_size, tiles.terms, size)
