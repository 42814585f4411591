"""y = mask * activation(path * batch_norm(x) + residual)

Each direction is three launches: sum by tiles, turn the sums into a table of coefficients, and
apply it. With d = x - mean, as in csrc/common/batch_norm.h:

    z  = d * gain + shift
    dx = g * gain + d * tilt + offset
"""

import torch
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
from fastreg._kernels.triton.launch import DEVICE, Array, arithmetic, kernel, load, store

Pool = tuple[Array, Array, int]  # the fields of its namesake in csrc/common/backend.h


@triton.jit
def _pivot(
    x: tl.tensor, c: tl.tensor, valid: tl.tensor, rows: tl.int64, row: tl.int64, inner: tl.int64,
    A: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The median of three samples of each channel. Sums around it lose nothing to a large mean."""
    rows, start = rows.to(tl.int64), c * inner
    a = load(x, start + rows // 6 * row + inner * 3 // 11, valid, A)
    b = load(x, start + rows // 2 * row + inner * 5 // 11, valid, A)
    last = load(x, start + rows * 5 // 6 * row + inner * 7 // 11, valid, A)
    return tl.minimum(tl.maximum(last, tl.minimum(a, b)), tl.maximum(a, b))


@kernel
def _moments_kernel(
    x: tl.tensor, batches: tl.tensor, sums: tl.tensor, inner: tl.int64,
    rows: tl.int64, row: tl.int64, segment: tl.int64, steps: tl.int64, parts: tl.int64,
    A: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PLANAR: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """Sums of x - pivot and of its square. Welford's update allows for a poor pivot."""
    if batches is not None:
        tl.store(batches, tl.load(batches) + 1, tl.program_id(0) == 0)
    top, end, column, exists, pitch, slot = own_tile(
        rows, row, segment, steps, parts, ROWS, COLUMNS, PLANAR, ALIGNED
    )
    pivot = _pivot(x, column // inner, exists, rows, row, inner, A)
    count = tl.zeros((ROWS, 1), A)
    mean, spread = tl.zeros((ROWS, COLUMNS), A), tl.zeros((ROWS, COLUMNS), A)
    while top < end:
        r = top + tl.arange(0, ROWS)[:, None]
        valid = (r < end) & exists
        d = tl.where(valid, load(x, r * pitch + column, valid, A) - pivot, mean)
        count += (r < end).to(A)
        change = d - mean
        mean += change * (1 / tl.maximum(count, 1))
        spread += change * (d - mean)
        top += ROWS
    first = count.to(tl.float64) * mean.to(tl.float64)
    put_sum(sums, 2 * slot, exists, first, PLANAR)
    put_sum(sums, 2 * slot + 1, exists, spread + first * mean, PLANAR)


@triton.jit
def _coefficients(
    statistics: tl.tuple, weight: tl.tensor, bias: tl.tensor, c: tl.tensor, valid: tl.tensor
) -> tl.tuple:
    """The gain and the shift."""
    _, mean_low, gain = statistics
    if weight is not None:
        gain *= load(weight, c, valid, gain.dtype)
    shift = tl.zeros_like(gain) if bias is None else load(bias, c, valid, gain.dtype)
    return gain, tl.fma(-mean_low, gain, shift)


@triton.jit
def _saved(statistics: tl.tensor, c: tl.tensor, valid: tl.tensor, size: tl.int64) -> tl.tuple:
    first = statistics + c
    return tl.load(first, valid), tl.load(first + size, valid), tl.load(first + 2 * size, valid)


@triton.jit
def _moving_average(
    running: tl.tensor, c: tl.tensor, valid: tl.tensor, batch: tl.tensor, share: tl.tensor
) -> tl.tuple:
    """A running statistic's new value, and whether that is finite in its dtype."""
    moved = (1 - share) * load(running, c, valid, tl.float64) + share * batch
    if running.dtype.element_ty == tl.float16:
        largest = tl.full((), 65504, tl.float64)
    elif running.dtype.element_ty == tl.bfloat16:
        largest = tl.full((), 3.3895313892515355e38, tl.float64)
    elif running.dtype.element_ty == tl.float32:
        largest = tl.full((), 3.4028234663852886e38, tl.float64)
    else:
        largest = tl.full((), 1.7976931348623157e308, tl.float64)
    return moved, tl.abs(moved) <= largest


@triton.jit
def _merge_ranks(
    pooled: tl.tensor, c: tl.tensor, valid: tl.tensor, size: tl.int64, ranks: tl.int64
) -> tl.tuple:
    """The count, mean and variance of all ranks' batches together."""
    count, mean = tl.zeros(c.shape, tl.float64), tl.zeros(c.shape, tl.float64)
    spread, rank = tl.zeros(c.shape, tl.float64), tl.zeros((), tl.int64)
    while rank < ranks:
        more, other, variance = _saved(pooled + 3 * rank * size, c, valid, size)
        change = other - mean
        count += more
        mean += change * (more / tl.maximum(count, 1))
        spread += more * (variance + change * (other - mean))
        rank += 1
    return count, mean, spread / tl.maximum(count, 1)


@triton.jit
def _put(
    table: tl.tensor, c: tl.tensor, valid: tl.tensor, size: tl.int64, values: tl.tuple
) -> None:
    for k in tl.static_range(len(values)):
        store(table + k * size, c, valid, values[k])


@kernel
def _statistics_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, running_mean: tl.tensor,
    running_var: tl.tensor, batches: tl.tensor,
    sums: tl.tensor, statistics: tl.tensor, affine: tl.tensor, table: tl.tensor,
    own: tl.tensor, pooled: tl.tensor, ranks: tl.int64,
    rows: tl.int64, size: tl.int64, inner: tl.int64, terms: tl.int64,
    momentum: tl.float64, eps: tl.float64, A: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """In eval mode nothing is summed or pooled. `batches` is given for a cumulative average."""
    c, valid = own_channels(size, CHANNELS)
    excess = tl.zeros((CHANNELS,), tl.float64)
    if pooled is not None:
        count, pivot, variance = _merge_ranks(pooled, c, valid, size, ranks)
    elif sums is not None:
        count = excess + rows.to(tl.float64) * inner.to(tl.float64)
        pivot = _pivot(x, c, valid, rows, size.to(tl.int64) * inner, inner, tl.float64)
        excess = total(sums, c, valid, terms, 2) / count
        variance = total(sums + 1, c, valid, terms, 2) / count - excess * excess
        variance = tl.where(variance < 0, 0, variance)
    else:
        pivot = load(running_mean, c, valid, tl.float64)
        variance = load(running_var, c, valid, tl.float64)
    if own is not None:
        _put(own, c, valid, size, (count, pivot + excess, variance))
    if running_mean is not None and (pooled is not None or sums is not None):
        share = tl.full((), momentum, tl.float64)
        if batches is not None:
            share = 1 / tl.load(batches).to(tl.float64)
        unbiased = variance * (count / tl.maximum(count - 1, 1))
        new_mean, mean_fits = _moving_average(running_mean, c, valid, pivot + excess, share)
        new_variance, variance_fits = _moving_average(running_var, c, valid, unbiased, share)
        updated = valid & (count > 1) & mean_fits & variance_fits
        store(running_mean, c, updated, new_mean)
        store(running_var, c, updated, new_variance)
    mean = (pivot + excess).to(A)
    invstd = 1 / tl.sqrt(variance + tl.full((), eps, tl.float64))
    saved = mean, (pivot - mean + excess).to(A), invstd.to(A)
    gain, shift = _coefficients(saved, weight, bias, c, valid)
    if statistics is not None:
        _put(statistics, c, valid, size, saved)
    if affine is not None:
        used_weight = tl.full(c.shape, 1, A) if weight is None else load(weight, c, valid, A)
        used_bias = tl.zeros(c.shape, A) if bias is None else load(bias, c, valid, A)
        _put(affine, c, valid, size, (used_weight, used_bias))
    _put(table, c, valid, size, (mean, gain, shift))


@triton.jit
def _row(table: tl.tensor, K: tl.constexpr, place: tl.tuple, LIE: tl.constexpr) -> tl.tensor:
    pack, size, inner = place
    pitch = size // 8 * 8 if LIE == channels.LANES else size  # the same, but known to be aligned
    return along(table + K * pitch, pack, size, inner, LIE, table.dtype.element_ty)


@kernel
def _apply_kernel(
    x: tl.tensor, residual: tl.tensor, y: tl.tensor, table: tl.tensor,
    numel: tl.int64, size: tl.int64, inner: tl.int64,
    mask: tl.tensor, key: tl.tensor,
    high: tl.int64, low: tl.int64,
    scale: tl.float64, slope: tl.float64,
    path: tl.tensor, samples: tl.int64, sample_stride: tl.int64, path_p: tl.float64,
    path_scale: tl.float64,
    ACTIVATION: tl.constexpr, DROPS: tl.constexpr, PATH_LIE: tl.constexpr, LIE: tl.constexpr,
    A: tl.constexpr, PACKS: tl.constexpr,
) -> None:  # fmt: skip
    pack, i, whole = own_packs(numel, PACKS)
    place = pack, size, inner
    normal = _row(table, 0, place, LIE), _row(table, 1, place, LIE), _row(table, 2, place, LIE)
    factor = path_factor(path, pack, (samples, sample_stride, path_p, path_scale), PATH_LIE, A)
    for WHOLE in tl.static_range(2):
        if whole == WHOLE:
            _apply(
                x, residual, y, normal, factor, pack, i, None if WHOLE else i < numel,
                mask, key, (high, low), scale, slope, ACTIVATION, DROPS, A,
            )  # fmt: skip


@triton.jit
def _activation_input(
    d: tl.tensor, normal: tl.tuple, factor: tl.tensor, residual: tl.tensor,
    i: tl.tensor, valid: tl.tensor,
) -> tl.tensor:  # fmt: skip
    z = factor * tl.fma(d, normal[1], normal[2])
    if residual is not None:
        z += load(residual, i, valid, d.dtype)
    return z


@triton.jit
def _apply(
    x: tl.tensor, residual: tl.tensor, y: tl.tensor, normal: tl.tuple, factor: tl.tensor,
    pack: tl.tensor, i: tl.tensor, valid: tl.tensor,
    mask: tl.tensor, key: tl.tensor, digits: tl.tuple, scale: tl.float64, slope: tl.float64,
    ACTIVATION: tl.constexpr, DROPS: tl.constexpr, A: tl.constexpr,
) -> None:  # fmt: skip
    z = _activation_input(load(x, i, valid, A) - normal[0], normal, factor, residual, i, valid)
    z = activate_and_drop(z, pack, valid, mask, key, digits, scale, slope, ACTIVATION, DROPS)
    store(y, i, valid, z)


def forward(
    numel: int, size: int, inner: int, training: bool, epilogue: Epilogue,
    x: Array, weight: Array, bias: Array, residual: Array, statistics: Array, pool: Pool,
    running_mean: Array, running_var: Array, batches: Array, cumulative: bool,
    momentum: float, eps: float, y: Array, affine: Array,
) -> None:  # fmt: skip
    wide, tiles, sums = arithmetic(x), channels.tiling(numel, size, inner), None
    if training and pool[1] is None:
        sums = channels.partial_sums(2, size, tiles)
        _moments_kernel[tiles.grid](x, batches, sums, inner, **tiles.arguments, A=wide)
    table = torch.empty(3, size, dtype=torch.promote_types(x.dtype, torch.float32), device=DEVICE)
    grid, count = channels.channel_launch(size)
    _statistics_kernel[grid](
        x, weight, bias, running_mean, running_var, batches if cumulative else None,
        sums, statistics, affine, table, *pool, numel // (size * inner), size, inner,
        tiles.terms, momentum, eps, wide, count,
    )  # fmt: skip
    if y is None:
        return
    grid, packs = channels.flat_launch(numel)
    _apply_kernel[grid](
        x, residual, y, table, numel, size, inner, **epilogue.forward_arguments(),
        LIE=channels.lie(size, inner), A=wide, PACKS=packs,
    )  # fmt: skip


@triton.jit
def _gradient(
    x: tl.tensor, residual: tl.tensor, grad_y: tl.tensor, normal: tl.tuple, factor: tl.tensor,
    pack: tl.tensor, i: tl.tensor, valid: tl.tensor, mask: tl.tensor, scale: tl.float64,
    slope: tl.float64, ACTIVATION: tl.constexpr, DROPS: tl.constexpr, A: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """d, and the gradient of the activation's input."""
    d = load(x, i, valid, A) - normal[0]
    g = through_mask(load(grad_y, i, valid, A), pack, i, valid, mask, scale, DROPS)
    if ACTIVATION != NONE:
        z = _activation_input(d, normal, factor, residual, i, valid)
        g = through_activation(g, z, slope, ACTIVATION)
    return d, g


@kernel
def _gradient_sums_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor,
    statistics: tl.tensor, grad_y: tl.tensor,
    sums: tl.tensor, size: tl.int64, inner: tl.int64,
    rows: tl.int64, row: tl.int64, segment: tl.int64, steps: tl.int64, parts: tl.int64,
    mask: tl.tensor, scale: tl.float64, slope: tl.float64,
    path: tl.tensor, samples: tl.int64, sample_stride: tl.int64, path_p: tl.float64,
    path_scale: tl.float64,
    ACTIVATION: tl.constexpr, DROPS: tl.constexpr, A: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PLANAR: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    top, end, column, exists, pitch, slot = own_tile(
        rows, row, segment, steps, parts, ROWS, COLUMNS, PLANAR, ALIGNED
    )
    saved = _saved(statistics, column // inner, exists, size)
    gain, shift = _coefficients(saved, weight, bias, column // inner, exists)
    sum_g, sum_gd = tl.zeros((ROWS, COLUMNS), A), tl.zeros((ROWS, COLUMNS), A)
    while top < end:
        r = top + tl.arange(0, ROWS)[:, None]
        i, valid = r * pitch + column, (r < end) & exists
        factor = path_factor(path, i, (samples, sample_stride, path_p, path_scale), None, A)
        d, g = _gradient(
            x, residual, grad_y, (saved[0], gain, shift), factor, i >> 3, i, valid,
            mask, scale, slope, ACTIVATION, DROPS, A,
        )  # fmt: skip
        sum_g += tl.where(valid, g * factor, 0)
        sum_gd += tl.where(valid, g * factor * d, 0)
        top += ROWS
    put_sum(sums, 2 * slot, exists, sum_g, PLANAR)
    put_sum(sums, 2 * slot + 1, exists, sum_gd, PLANAR)


@kernel
def _channel_gradient_kernel(
    weight: tl.tensor, bias: tl.tensor, statistics: tl.tensor,
    grad_weight: tl.tensor, grad_bias: tl.tensor,
    sums: tl.tensor, table: tl.tensor, own: tl.tensor, pooled: tl.tensor,
    size: tl.int64, terms: tl.int64, own_count: tl.int64, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    c, valid = own_channels(size, CHANNELS)
    saved = _saved(statistics, c, valid, size)
    mean, mean_low, invstd = saved
    gain, shift = _coefficients(saved, weight, bias, c, valid)
    tilt, offset = tl.zeros((CHANNELS,), tl.float64), tl.zeros((CHANNELS,), tl.float64)
    if sums is not None or pooled is not None:
        if pooled is not None:
            count, sum_g, sum_gd = _saved(pooled, c, valid, size)
        else:
            count = tilt + own_count.to(tl.float64)
            sum_g, sum_gd = total(sums, c, valid, terms, 2), total(sums + 1, c, valid, terms, 2)
        if own is not None:
            _put(own, c, valid, size, (count, sum_g, sum_gd))
        weight_gradient = (sum_gd - mean_low * sum_g) * invstd
        tilt = -weight_gradient / count * invstd * gain
        offset = -sum_g / count * gain - tilt * mean_low
        if grad_weight is not None:
            store(grad_weight, c, valid, weight_gradient)
        if grad_bias is not None:
            store(grad_bias, c, valid, sum_g)
    _put(table, c, valid, size, (mean, gain, shift, tilt, offset))


@kernel
def _input_gradient_kernel(
    x: tl.tensor, residual: tl.tensor, grad_y: tl.tensor, grad_x: tl.tensor,
    grad_residual: tl.tensor, table: tl.tensor,
    numel: tl.int64, size: tl.int64, inner: tl.int64,
    mask: tl.tensor, scale: tl.float64, slope: tl.float64,
    path: tl.tensor, samples: tl.int64, sample_stride: tl.int64, path_p: tl.float64,
    path_scale: tl.float64,
    ACTIVATION: tl.constexpr, DROPS: tl.constexpr, PATH_LIE: tl.constexpr, LIE: tl.constexpr,
    TRAINING: tl.constexpr, A: tl.constexpr, PACKS: tl.constexpr,
) -> None:  # fmt: skip
    pack, i, whole = own_packs(numel, PACKS)
    place = pack, size, inner
    normal = _row(table, 0, place, LIE), _row(table, 1, place, LIE), _row(table, 2, place, LIE)
    factor = path_factor(path, pack, (samples, sample_stride, path_p, path_scale), PATH_LIE, A)
    for WHOLE in tl.static_range(2):
        if whole == WHOLE:
            d, g = _gradient(
                x, residual, grad_y, normal, factor, pack, i, None if WHOLE else i < numel,
                mask, scale, slope, ACTIVATION, DROPS, A,
            )  # fmt: skip
            if grad_residual is not None:
                store(grad_residual, i, None if WHOLE else i < numel, g)
            g *= factor * normal[1]
            if TRAINING:  # in eval mode a gradient depends on no other, not even on a NaN
                g += d * _row(table, 3, place, LIE) + _row(table, 4, place, LIE)
            store(grad_x, i, None if WHOLE else i < numel, g)


def backward(
    numel: int, size: int, inner: int, training: bool, epilogue: Epilogue,
    x: Array, weight: Array, bias: Array, residual: Array, statistics: Array, pool: Pool,
    grad_y: Array, grad_x: Array, grad_residual: Array, grad_weight: Array, grad_bias: Array,
) -> None:  # fmt: skip
    wide, tiles, sums = arithmetic(x), channels.tiling(numel, size, inner), None
    if (training or grad_weight is not None or grad_bias is not None) and pool[1] is None:
        sums = channels.partial_sums(2, size, tiles)
        _gradient_sums_kernel[tiles.grid](
            x, weight, bias, residual, statistics, grad_y, sums, size, inner,
            **tiles.arguments, **epilogue.arguments(), A=wide,
        )  # fmt: skip
    table = torch.empty(5, size, dtype=statistics.dtype, device=DEVICE)
    grid, count = channels.channel_launch(size)
    _channel_gradient_kernel[grid](
        weight, bias, statistics, grad_weight, grad_bias, sums, table, *pool[:2], size,
        tiles.terms, numel // size, count,
    )  # fmt: skip
    if grad_x is not None:
        grid, packs = channels.flat_launch(numel)
        _input_gradient_kernel[grid](
            x, residual, grad_y, grad_x, grad_residual, table, numel, size, inner,
            **epilogue.flat_arguments(),
            LIE=channels.lie(size, inner), TRAINING=training, A=wide, PACKS=packs,
        )  # fmt: skip
