"""y = mask * activation(path * batch_norm(x) + residual)

Each direction is three launches: sum by tiles, turn the sums into a table of coefficients, and
apply it. With d = x - mean, as in csrc/common/batch_norm.h:

    z  = d * gain + shift
    dx = g * gain + d * tilt + offset

The table's rows are the mean, gain and shift, and in a backward pass the tilt and offset too.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastreg._kernels.triton import channels
from fastreg._kernels.triton.channels import Axis, Channels, Elements, Matrix, Tiling, Totals
from fastreg._kernels.triton.epilogue import (
    Epilogue,
    activate_and_drop,
    path_of_elements,
    path_of_packs,
    through_activation,
    through_mask,
)
from fastreg._kernels.triton.launch import DEVICE, Array, arithmetic, kernel, load, store


class Batch(NamedTuple):
    numel: int
    channels: Axis
    x: Array
    residual: Array
    epilogue: Epilogue


class Norm(NamedTuple):
    weight: Array
    bias: Array
    saved: Array  # rows of the mean, what rounding took from it, and 1 / std


class Ranks(NamedTuple):
    """For a batch that is spread over ranks: see csrc/common/backend.h."""

    own: Array
    all: Array
    size: int


class Statistics(NamedTuple):
    """What only the kernel that finds the statistics needs."""

    running_mean: Array
    running_var: Array
    momentum: float
    averaged_batches: Array  # for a cumulative average, whose momentum is 1 over this count
    eps: float
    affine: Array  # gets the weight and the bias


class BatchNormForward(NamedTuple):
    batch: Batch
    norm: Norm
    ranks: Ranks
    training: bool
    statistics: Statistics
    batches: Array
    y: Array


class Gradients(NamedTuple):
    y: Array
    x: Array
    residual: Array


class BatchNormBackward(NamedTuple):
    batch: Batch
    norm: Norm
    ranks: Ranks
    training: bool
    grad: Gradients
    grad_weight: Array
    grad_bias: Array


class Summed(NamedTuple):
    """The sums over the batch: this rank's partial ones, or what the ranks have exchanged."""

    matrix: Matrix
    totals: Totals
    ranks: Ranks


class Coefficients(NamedTuple):
    """path * ((x - mean) * gain + shift), for the elements that a kernel has in hand."""

    mean: tl.tensor
    gain: tl.tensor
    shift: tl.tensor
    path: tl.tensor


@triton.jit
def _get(rows: Array, at: Channels) -> tl.tuple:
    """These channels' values in three rows."""
    first = tl.load(rows + at.c, at.valid)
    second = tl.load(rows + at.c + at.size, at.valid)
    third = tl.load(rows + at.c + 2 * at.size, at.valid)
    return first, second, third


@triton.jit
def _put(rows: Array, at: Channels, values: tl.tuple) -> None:
    for k in tl.static_range(len(values)):
        store(rows + k * at.size, at.c, at.valid, values[k])


@triton.jit
def _pivot(x: Array, matrix: Matrix, c: tl.tensor, valid: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """The median of three samples of each channel. Sums around it lose nothing to a large mean."""
    rows = tl.cast(matrix.rows, tl.int64)
    start = c * matrix.inner
    a = load(x, start + rows // 6 * matrix.row + matrix.inner * 3 // 11, valid, A)
    b = load(x, start + rows // 2 * matrix.row + matrix.inner * 5 // 11, valid, A)
    last = load(x, start + rows * 5 // 6 * matrix.row + matrix.inner * 7 // 11, valid, A)
    return tl.minimum(tl.maximum(last, tl.minimum(a, b)), tl.maximum(a, b))


@kernel
def _moments_kernel(x: Array, batches: Array, tiling: Tiling, sums: Array, A: tl.constexpr) -> None:
    """Sums of x - pivot and of its square. Welford's update allows for a poor pivot."""
    if batches is not None:
        tl.store(batches, tl.load(batches) + 1, tl.program_id(0) == 0)
    strip = channels.own_strip(tiling)
    pivot = _pivot(x, tiling.matrix, strip.column // tiling.matrix.inner, strip.exists, A)
    count = tl.zeros((tiling.ROWS, 1), A)
    mean = tl.zeros((tiling.ROWS, tiling.COLUMNS), A)
    spread = tl.zeros_like(mean)
    top = strip.top
    while top < strip.end:
        at = channels.tile_at(top, strip, tiling.ROWS)
        d = tl.where(at.valid, load(x, at.i, at.valid, A) - pivot, mean)
        count += (top + tl.arange(0, tiling.ROWS)[:, None] < strip.end).to(A)
        change = d - mean
        mean += change * (1 / tl.maximum(count, 1))
        spread += change * (d - mean)
        top += tiling.ROWS
    first = count.to(tl.float64) * mean.to(tl.float64)
    channels.put_sum(sums, 2 * strip.slot, strip.exists, first, tiling.PLANAR)
    channels.put_sum(sums, 2 * strip.slot + 1, strip.exists, spread + first * mean, tiling.PLANAR)


@triton.jit
def _gain_and_shift(norm: Norm, at: Channels, mean_low: tl.tensor, invstd: tl.tensor) -> tl.tuple:
    gain = invstd
    if norm.weight is not None:
        gain *= load(norm.weight, at.c, at.valid, gain.dtype)
    bias = tl.zeros_like(gain) if norm.bias is None else load(norm.bias, at.c, at.valid, gain.dtype)
    return gain, tl.fma(-mean_low, gain, bias)


@triton.jit
def _own_count(matrix: Matrix, at: Channels) -> tl.tensor:
    count = tl.cast(matrix.rows, tl.float64) * tl.cast(matrix.inner, tl.float64)
    return tl.zeros(at.c.shape, tl.float64) + count


@triton.jit
def _merge_ranks(ranks: Ranks, at: Channels) -> tl.tuple:
    """The count, mean and variance of all ranks' batches together."""
    count = tl.zeros(at.c.shape, tl.float64)
    mean = tl.zeros_like(count)
    spread = tl.zeros_like(count)
    rank = tl.zeros((), tl.int64)
    while rank < ranks.size:
        more, other, variance = _get(ranks.all + 3 * rank * at.size, at)
        change = other - mean
        count += more
        mean += change * (more / tl.maximum(count, 1))
        spread += more * (variance + change * (other - mean))
        rank += 1
    return count, mean, spread / tl.maximum(count, 1)


@triton.jit
def _moving_average(running: Array, at: Channels, batch: tl.tensor, share: tl.tensor) -> tl.tuple:
    """A running statistic's new value, and whether that is finite in its dtype."""
    moved = (1 - share) * load(running, at.c, at.valid, tl.float64) + share * batch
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
def _update_running(
    statistics: Statistics, at: Channels, count: tl.tensor, mean: tl.tensor, variance: tl.tensor
) -> None:
    if statistics.running_mean is not None:
        share = tl.full((), statistics.momentum, tl.float64)
        if statistics.averaged_batches is not None:
            share = 1 / tl.load(statistics.averaged_batches).to(tl.float64)
        unbiased = variance * (count / tl.maximum(count - 1, 1))
        new_mean, mean_fits = _moving_average(statistics.running_mean, at, mean, share)
        new_variance, variance_fits = _moving_average(statistics.running_var, at, unbiased, share)
        updated = at.valid & (count > 1) & mean_fits & variance_fits
        store(statistics.running_mean, at.c, updated, new_mean)
        store(statistics.running_var, at.c, updated, new_variance)


@kernel
def _statistics_kernel(
    x: Array, norm: Norm, summed: Summed, statistics: Statistics, table: Array, A: tl.constexpr
) -> None:
    """The mean is pivot + excess. In eval mode nothing has been summed."""
    at = channels.own_channels(summed.totals)
    excess = tl.zeros(at.c.shape, tl.float64)
    if summed.ranks.all is not None:
        count, pivot, variance = _merge_ranks(summed.ranks, at)
        _update_running(statistics, at, count, pivot + excess, variance)
    elif summed.totals.sums is not None:
        count = _own_count(summed.matrix, at)
        pivot = _pivot(x, summed.matrix, at.c, at.valid, tl.float64)
        excess = channels.total(summed.totals, at, WHICH=0, COUNT=2) / count
        variance = channels.total(summed.totals, at, WHICH=1, COUNT=2) / count - excess * excess
        variance = tl.where(variance < 0, 0, variance)
        if summed.ranks.own is not None:
            _put(summed.ranks.own, at, (count, pivot + excess, variance))
        _update_running(statistics, at, count, pivot + excess, variance)
    else:
        pivot = load(statistics.running_mean, at.c, at.valid, tl.float64)
        variance = load(statistics.running_var, at.c, at.valid, tl.float64)
    mean = (pivot + excess).to(A)
    mean_low = (pivot - mean + excess).to(A)
    invstd = (1 / tl.sqrt(variance + tl.full((), statistics.eps, tl.float64))).to(A)
    gain, shift = _gain_and_shift(norm, at, mean_low, invstd)
    if norm.saved is not None:
        _put(norm.saved, at, (mean, mean_low, invstd))
    if statistics.affine is not None:
        ones = tl.full(at.c.shape, 1, A)
        weight = ones if norm.weight is None else load(norm.weight, at.c, at.valid, A)
        bias = tl.zeros_like(ones) if norm.bias is None else load(norm.bias, at.c, at.valid, A)
        _put(statistics.affine, at, (weight, bias))
    _put(table, at, (mean, gain, shift))


@triton.jit
def _row(table: Array, ROW: tl.constexpr, pack: tl.tensor, axis: Axis) -> tl.tensor:
    pitch = axis.size
    if axis.LIE == channels.LANES:  # no change, but it is now known to be aligned
        pitch = pitch // 8 * 8
    return channels.along(table + ROW * pitch, pack, axis, table.dtype.element_ty)


@triton.jit
def _look_up(table: Array, batch: Batch, pack: tl.tensor) -> Coefficients:
    return Coefficients(
        mean=_row(table, 0, pack, batch.channels),
        gain=_row(table, 1, pack, batch.channels),
        shift=_row(table, 2, pack, batch.channels),
        path=path_of_packs(pack, batch.epilogue, table.dtype.element_ty),
    )


@triton.jit
def _centred(batch: Batch, at: Elements, k: Coefficients) -> tl.tensor:
    return load(batch.x, at.i, at.valid, k.mean.dtype) - k.mean


@triton.jit
def _activation_input(d: tl.tensor, batch: Batch, at: Elements, k: Coefficients) -> tl.tensor:
    z = k.path * tl.fma(d, k.gain, k.shift)
    if batch.residual is not None:
        z += load(batch.residual, at.i, at.valid, d.dtype)
    return z


@kernel
def _apply_kernel(batch: Batch, table: Array, y: Array, PACKS: tl.constexpr) -> None:
    pack, i, whole = channels.own_packs(batch.numel, PACKS)
    k = _look_up(table, batch, pack)
    for WHOLE in tl.static_range(2):
        if whole == WHOLE:
            at = Elements(i, pack, None if WHOLE else i < batch.numel)
            z = _activation_input(_centred(batch, at, k), batch, at, k)
            store(y, i, at.valid, activate_and_drop(z, at, batch.epilogue))


def forward(call: BatchNormForward) -> None:
    batch = call.batch
    wide = arithmetic(batch.x)
    matrix = channels.matrix_of(batch.numel, batch.channels)
    sums = None
    if call.training and call.ranks.all is None:
        grid, tiling, sums = channels.tile(matrix, count=2)
        _moments_kernel[grid](batch.x, call.batches, tiling, sums, A=wide)
    dtype = torch.promote_types(batch.x.dtype, torch.float32)
    table = torch.empty(3, batch.channels.size, dtype=dtype, device=DEVICE)
    grid, totals = channels.totalling(sums, batch.channels.size)
    summed = Summed(matrix, totals, call.ranks)
    _statistics_kernel[grid](batch.x, call.norm, summed, call.statistics, table, A=wide)
    if call.y is not None:
        grid, packs = channels.packing(batch.numel)
        _apply_kernel[grid](batch, table, call.y, PACKS=packs)


@triton.jit
def _gradient(batch: Batch, grad_y: Array, at: Elements, k: Coefficients) -> tl.tuple:
    """d, and the gradient of the activation's input."""
    d = _centred(batch, at, k)
    g = through_mask(load(grad_y, at.i, at.valid, d.dtype), at, batch.epilogue)
    if batch.epilogue.ACTIVATION != "none":
        z = _activation_input(d, batch, at, k)
        g = through_activation(g, z, batch.epilogue.slope, batch.epilogue.ACTIVATION)
    return d, g


@kernel
def _gradient_sums_kernel(
    batch: Batch, norm: Norm, grad_y: Array, tiling: Tiling, sums: Array
) -> None:
    strip = channels.own_strip(tiling)
    columns = Channels(strip.column // tiling.matrix.inner, strip.exists, batch.channels.size)
    mean, mean_low, invstd = _get(norm.saved, columns)
    gain, shift = _gain_and_shift(norm, columns, mean_low, invstd)
    sum_g = tl.zeros((tiling.ROWS, tiling.COLUMNS), mean.dtype)
    sum_gd = tl.zeros_like(sum_g)
    top = strip.top
    while top < strip.end:
        at = channels.tile_at(top, strip, tiling.ROWS)
        path = path_of_elements(at.i, batch.epilogue, mean.dtype)
        d, g = _gradient(batch, grad_y, at, Coefficients(mean, gain, shift, path))
        sum_g += tl.where(at.valid, g * path, 0)
        sum_gd += tl.where(at.valid, g * path * d, 0)
        top += tiling.ROWS
    channels.put_sum(sums, 2 * strip.slot, strip.exists, sum_g, tiling.PLANAR)
    channels.put_sum(sums, 2 * strip.slot + 1, strip.exists, sum_gd, tiling.PLANAR)


@kernel
def _channel_gradient_kernel(
    norm: Norm, summed: Summed, grad_weight: Array, grad_bias: Array, table: Array
) -> None:
    at = channels.own_channels(summed.totals)
    mean, mean_low, invstd = _get(norm.saved, at)
    gain, shift = _gain_and_shift(norm, at, mean_low, invstd)
    tilt = tl.zeros(at.c.shape, tl.float64)
    offset = tl.zeros_like(tilt)
    if summed.totals.sums is not None or summed.ranks.all is not None:
        if summed.ranks.all is not None:
            count, sum_g, sum_gd = _get(summed.ranks.all, at)
        else:
            count = _own_count(summed.matrix, at)
            sum_g = channels.total(summed.totals, at, WHICH=0, COUNT=2)
            sum_gd = channels.total(summed.totals, at, WHICH=1, COUNT=2)
        if summed.ranks.own is not None:
            _put(summed.ranks.own, at, (count, sum_g, sum_gd))
        weight_gradient = (sum_gd - mean_low * sum_g) * invstd
        tilt = -weight_gradient / count * invstd * gain
        offset = -sum_g / count * gain - tilt * mean_low
        if grad_weight is not None:
            store(grad_weight, at.c, at.valid, weight_gradient)
        if grad_bias is not None:
            store(grad_bias, at.c, at.valid, sum_g)
    _put(table, at, (mean, gain, shift, tilt, offset))


@kernel
def _input_gradient_kernel(
    batch: Batch, table: Array, grad: Gradients, TRAINING: tl.constexpr, PACKS: tl.constexpr
) -> None:
    pack, i, whole = channels.own_packs(batch.numel, PACKS)
    k = _look_up(table, batch, pack)
    for WHOLE in tl.static_range(2):
        if whole == WHOLE:
            at = Elements(i, pack, None if WHOLE else i < batch.numel)
            d, g = _gradient(batch, grad.y, at, k)
            if grad.residual is not None:
                store(grad.residual, i, at.valid, g)
            g *= k.path * k.gain
            if TRAINING:  # in eval mode a gradient depends on no other, not even on a NaN
                tilt = _row(table, 3, pack, batch.channels)
                offset = _row(table, 4, pack, batch.channels)
                g += d * tilt + offset
            store(grad.x, i, at.valid, g)


def backward(call: BatchNormBackward) -> None:
    batch = call.batch
    matrix = channels.matrix_of(batch.numel, batch.channels)
    needs_sums = call.training or call.grad_weight is not None or call.grad_bias is not None
    sums = None
    if needs_sums and call.ranks.all is None:
        grid, tiling, sums = channels.tile(matrix, count=2)
        _gradient_sums_kernel[grid](batch, call.norm, call.grad.y, tiling, sums)
    table = torch.empty(5, batch.channels.size, dtype=call.norm.saved.dtype, device=DEVICE)
    grid, totals = channels.totalling(sums, batch.channels.size)
    summed = Summed(matrix, totals, call.ranks)
    _channel_gradient_kernel[grid](call.norm, summed, call.grad_weight, call.grad_bias, table)
    if call.grad.x is not None:
        grid, packs = channels.packing(batch.numel)
        _input_gradient_kernel[grid](batch, table, call.grad, TRAINING=call.training, PACKS=packs)
