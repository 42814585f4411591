"""Activations and both kinds of dropping. The formulas are those of csrc/common."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastreg._kernels.triton.channels import Axis, Elements, along
from fastreg._kernels.triton.launch import Array

# (1 + tanh(u)) / 2 = sigmoid(2u), and for GELU 2u = z * (LINEAR + CUBIC * z^2).
LINEAR = tl.constexpr(1.5957691216057308)
CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


class Epilogue(NamedTuple):
    """The Activation, Mask and DropPath of csrc/common/backend.h."""

    ACTIVATION: tl.constexpr  # its name
    slope: float
    mask: Array
    DROPS: tl.constexpr  # elements are multiplied by their bits, which a forward pass draws
    key: Array
    high: int  # the two digits of the threshold in csrc/common/philox.h
    low: int
    scale: float
    path: Array  # a uniform number for each sample
    samples: Axis
    path_p: float
    path_scale: float


@triton.jit
def _sigmoid_of(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    logit = z if ACTIVATION == "silu" else z * (z * z * CUBIC + LINEAR)
    return 1 / (1 + tl.exp(-logit))


@triton.jit
def _normal_cdf(z: tl.tensor) -> tl.tensor:
    return tl.erf(z * 0.7071067811865476) * 0.5 + 0.5


@triton.jit
def _closed(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return (z <= 0) | (z >= 6) if ACTIVATION == "relu6" else z <= 0


@triton.jit
def _activate(z: tl.tensor, slope: tl.float64, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        z = tl.where(z < 0, 0, z)
    elif ACTIVATION == "relu6":
        z = tl.where(z < 0, 0, tl.where(z > 6, 6, z))
    elif ACTIVATION == "leaky_relu":
        z = tl.where(z > 0, z, z * tl.full((), slope, z.dtype))
    elif ACTIVATION == "hardswish":
        z *= tl.where(z < -3, 0, tl.where(z > 3, 6, z + 3)) * (1 / 6)
    elif ACTIVATION == "gelu":
        z *= _normal_cdf(z)
    elif ACTIVATION != "none":
        z *= _sigmoid_of(z, ACTIVATION)
    return z


@triton.jit
def through_activation(
    g: tl.tensor, z: tl.tensor, slope: tl.float64, ACTIVATION: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == "relu" or ACTIVATION == "relu6":
        g = tl.where(_closed(z, ACTIVATION), 0, g)
    elif ACTIVATION == "leaky_relu":
        g = tl.where(z > 0, g, g * tl.full((), slope, z.dtype))
    elif ACTIVATION == "hardswish":
        g = tl.where(z <= -3, 0, tl.where(z >= 3, g, g * (z * (1 / 3) + 0.5)))
    elif ACTIVATION == "gelu":
        g *= _normal_cdf(z) + z * 0.3989422804014327 * tl.exp(z * z * -0.5)
    else:
        s = _sigmoid_of(z, ACTIVATION)
        rate = z if ACTIVATION == "silu" else z * (z * z * (3 * CUBIC) + LINEAR)
        g *= s * (1 + rate * (1 - s))
    return g


@triton.jit
def philox(key: Array, stream: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Four random words for each index, from the key's seed and its stream plus `stream`."""
    stream = tl.load(key + 1) + stream + tl.zeros_like(index)
    return tl.philox(
        tl.load(key),
        stream.to(tl.uint32),
        (stream >> 32).to(tl.uint32),
        index.to(tl.uint32),
        (index >> 32).to(tl.uint32),
    )


@triton.jit
def _draw(pack: tl.tensor, epilogue: Epilogue) -> tl.tensor:
    """The rule of csrc/common/philox.h."""
    w0, w1, w2, w3 = philox(epilogue.key, 0, pack)
    dither = ((w0 ^ w1 ^ w2 ^ w3) & 0xFFFF).to(tl.int32)
    carry = dither < tl.cast(epilogue.low, tl.int32)
    threshold = tl.cast(epilogue.high, tl.int32) + carry.to(tl.int32)
    lane = tl.arange(0, 8)[None, :]
    word = tl.where(lane < 4, tl.where(lane < 2, w0, w1), tl.where(lane < 6, w2, w3))
    return tl.where(lane % 2 == 0, word & 0xFFFF, word >> 16).to(tl.int32) >= threshold


@triton.jit
def _drop(x: tl.tensor, kept: tl.tensor, scale: tl.float64) -> tl.tensor:
    """A multiplication and not a selection, so that a dropped NaN or Inf shows."""
    return x * tl.where(kept, tl.full((), scale, x.dtype), 0)


@triton.jit
def _store_bits(mask: Array, at: Elements, kept: tl.tensor) -> None:
    if at.valid is not None:
        kept &= at.valid
    bits = tl.sum(kept.to(tl.int32) << tl.arange(0, 8)[None, :], 1, keep_dims=True)
    if at.valid is None:
        tl.store(mask + at.pack, bits.to(tl.uint8))
    else:
        exists = tl.max(at.valid.to(tl.int32), 1, keep_dims=True) > 0
        tl.store(mask + at.pack, bits.to(tl.uint8), exists)


@triton.jit
def activate_and_drop(z: tl.tensor, at: Elements, epilogue: Epilogue) -> tl.tensor:
    """mask * activation(z) on packs, writing the mask."""
    y = _activate(z, epilogue.slope, epilogue.ACTIVATION)
    if epilogue.mask is not None:
        kept = tl.full(z.shape, 1, tl.int1)
        if epilogue.DROPS:
            kept = _draw(at.pack, epilogue)
            y = _drop(y, kept, epilogue.scale)
        if epilogue.ACTIVATION == "relu" or epilogue.ACTIVATION == "relu6":
            kept = tl.where(_closed(z, epilogue.ACTIVATION), False, kept)
        _store_bits(epilogue.mask, at, kept)
    return y


@triton.jit
def through_mask(g: tl.tensor, at: Elements, epilogue: Epilogue) -> tl.tensor:
    if epilogue.mask is not None:
        pack = at.pack if at.valid is None else tl.broadcast_to(at.pack, at.i.shape)
        byte = tl.load(epilogue.mask + pack, at.valid).to(tl.int32)
        kept = (byte >> (at.i & 7).to(tl.int32)) & 1 != 0
        if epilogue.DROPS:
            g = _drop(g, kept, epilogue.scale)
        else:
            g = tl.where(kept, g * tl.full((), epilogue.scale, g.dtype), 0)
    return g


@triton.jit
def _path_factor(uniform: tl.tensor, epilogue: Epilogue, A: tl.constexpr) -> tl.tensor:
    kept = uniform >= tl.full((), epilogue.path_p, tl.float64)
    return tl.where(kept, tl.full((), epilogue.path_scale, A), 0)


@triton.jit
def path_of_packs(pack: tl.tensor, epilogue: Epilogue, A: tl.constexpr) -> tl.tensor:
    """What drop path multiplies the elements of these packs by."""
    factor = tl.full((), 1, A)
    if epilogue.path is not None:
        factor = _path_factor(along(epilogue.path, pack, epilogue.samples, tl.float64), epilogue, A)
    return factor


@triton.jit
def path_of_elements(i: tl.tensor, epilogue: Epilogue, A: tl.constexpr) -> tl.tensor:
    """What drop path multiplies the elements at these offsets by."""
    factor = tl.full((), 1, A)
    if epilogue.path is not None:
        sample = i // epilogue.samples.stride % epilogue.samples.size
        factor = _path_factor(tl.load(epilogue.path + sample).to(tl.float64), epilogue, A)
    return factor
