"""Activations and both kinds of dropping. The formulas are those of csrc/common."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastreg._kernels.triton.channels import along, lie
from fastreg._kernels.triton.launch import Array

NONE, RELU, RELU6, LEAKY_RELU, SILU, GELU, GELU_TANH, HARDSWISH = map(tl.constexpr, range(8))
# (1 + tanh(u)) / 2 = sigmoid(2u), and for GELU 2u = z * (LINEAR + CUBIC * z^2).
LINEAR = tl.constexpr(1.5957691216057308)
CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


class Epilogue(NamedTuple):
    activation: int
    slope: float
    mask: Array
    drops: bool
    multiplies: bool  # see Mask in csrc/common/backend.h
    threshold: tuple[int, int]
    scale: float
    key: Array
    path: Array
    samples: tuple[int, int]
    path_p: float
    path_scale: float

    def arguments(self) -> dict[str, Any]:
        """What every kernel with an epilogue takes, with DROPS as in a backward pass."""
        return {
            "mask": self.mask,
            "path": self.path,
            "samples": self.samples[0],
            "sample_stride": self.samples[1],
            "path_p": self.path_p,
            "path_scale": self.path_scale,
            "scale": self.scale,
            "slope": self.slope,
            "ACTIVATION": self.activation,
            "DROPS": self.multiplies,
        }

    def flat_arguments(self) -> dict[str, Any]:
        return self.arguments() | {"PATH_LIE": lie(*self.samples)}

    def forward_arguments(self) -> dict[str, Any]:
        high, low = self.threshold
        draws = {"key": self.key, "high": high, "low": low, "DROPS": self.drops}
        return self.flat_arguments() | draws


@triton.jit
def _sigmoid_of(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    logit = z if ACTIVATION == SILU else z * (z * z * CUBIC + LINEAR)
    return 1 / (1 + tl.exp(-logit))


@triton.jit
def _normal_cdf(z: tl.tensor) -> tl.tensor:
    return tl.erf(z * 0.7071067811865476) * 0.5 + 0.5


@triton.jit
def _closed(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return (z <= 0) | (z >= 6) if ACTIVATION == RELU6 else z <= 0


@triton.jit
def _activate(z: tl.tensor, slope: tl.float64, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == RELU:
        z = tl.where(z < 0, 0, z)
    elif ACTIVATION == RELU6:
        z = tl.where(z < 0, 0, tl.where(z > 6, 6, z))
    elif ACTIVATION == LEAKY_RELU:
        z = tl.where(z > 0, z, z * tl.full((), slope, z.dtype))
    elif ACTIVATION == HARDSWISH:
        z *= tl.where(z < -3, 0, tl.where(z > 3, 6, z + 3)) * (1 / 6)
    elif ACTIVATION == GELU:
        z *= _normal_cdf(z)
    elif ACTIVATION != NONE:
        z *= _sigmoid_of(z, ACTIVATION)
    return z


@triton.jit
def through_activation(
    g: tl.tensor, z: tl.tensor, slope: tl.float64, ACTIVATION: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == RELU or ACTIVATION == RELU6:
        g = tl.where(_closed(z, ACTIVATION), 0, g)
    elif ACTIVATION == LEAKY_RELU:
        g = tl.where(z > 0, g, g * tl.full((), slope, z.dtype))
    elif ACTIVATION == HARDSWISH:
        g = tl.where(z <= -3, 0, tl.where(z >= 3, g, g * (z * (1 / 3) + 0.5)))
    elif ACTIVATION == GELU:
        g *= _normal_cdf(z) + z * 0.3989422804014327 * tl.exp(z * z * -0.5)
    else:
        s = _sigmoid_of(z, ACTIVATION)
        rate = z if ACTIVATION == SILU else z * (z * z * (3 * CUBIC) + LINEAR)
        g *= s * (1 + rate * (1 - s))
    return g


@triton.jit
def _draw(pack: tl.tensor, digits: tl.tuple, key: tl.tensor) -> tl.tensor:
    """The rule of csrc/common/philox.h. `digits` are those of its threshold."""
    high, low = digits
    counter = tl.load(key + 1) + tl.zeros_like(pack)
    w0, w1, w2, w3 = tl.philox(
        tl.load(key),
        counter.to(tl.uint32), (counter >> 32).to(tl.uint32),
        pack.to(tl.uint32), (pack >> 32).to(tl.uint32),
    )  # fmt: skip
    dither = ((w0 ^ w1 ^ w2 ^ w3) & 0xFFFF).to(tl.int32)
    threshold = high.to(tl.int32) + (dither < low.to(tl.int32)).to(tl.int32)
    lane = tl.arange(0, 8)[None, :]
    word = tl.where(lane < 4, tl.where(lane < 2, w0, w1), tl.where(lane < 6, w2, w3))
    return tl.where(lane % 2 == 0, word & 0xFFFF, word >> 16).to(tl.int32) >= threshold


@triton.jit
def _drop(x: tl.tensor, kept: tl.tensor, scale: tl.float64) -> tl.tensor:
    """A multiplication and not a selection, so that a dropped NaN or Inf shows."""
    return x * tl.where(kept, tl.full((), scale, x.dtype), 0)


@triton.jit
def activate_and_drop(
    z: tl.tensor, pack: tl.tensor, valid: tl.tensor, mask: tl.tensor, key: tl.tensor,
    digits: tl.tuple, scale: tl.float64, slope: tl.float64,
    ACTIVATION: tl.constexpr, DROPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """mask * activation(z) on packs, writing the mask."""
    y = _activate(z, slope, ACTIVATION)
    if mask is not None:
        kept = tl.full(z.shape, 1, tl.int1)
        if DROPS:
            kept = _draw(pack, digits, key)
            y = _drop(y, kept, scale)
        if ACTIVATION == RELU or ACTIVATION == RELU6:
            kept = tl.where(_closed(z, ACTIVATION), False, kept)
        if valid is not None:
            kept &= valid
        bits = tl.sum(kept.to(tl.int32) << tl.arange(0, 8)[None, :], 1, keep_dims=True)
        if valid is None:
            tl.store(mask + pack, bits.to(tl.uint8))
        else:
            tl.store(
                mask + pack, bits.to(tl.uint8), tl.max(valid.to(tl.int32), 1, keep_dims=True) > 0
            )
    return y


@triton.jit
def through_mask(
    g: tl.tensor, pack: tl.tensor, i: tl.tensor, valid: tl.tensor, mask: tl.tensor,
    scale: tl.float64, DROPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`pack` is i // 8, in any shape that broadcasts to i's."""
    if mask is not None:
        if valid is not None:
            pack = tl.broadcast_to(pack, i.shape)
        kept = (tl.load(mask + pack, valid).to(tl.int32) >> (i & 7).to(tl.int32)) & 1 != 0
        g = _drop(g, kept, scale) if DROPS else tl.where(kept, g * tl.full((), scale, g.dtype), 0)
    return g


@triton.jit
def path_factor(
    path: tl.tensor, where: tl.tensor, options: tl.tuple, LIE: tl.constexpr, A: tl.constexpr
) -> tl.tensor:
    """What drop path multiplies by. `where` holds packs, or offsets if LIE is None."""
    factor = tl.full((), 1, A)
    if path is not None:
        samples, stride, p, scale = options
        if LIE is None:
            uniform = tl.load(path + where // stride % samples).to(tl.float64)
        else:
            uniform = along(path, where, samples, stride, LIE, tl.float64)
        factor = tl.where(uniform >= tl.full((), p, tl.float64), tl.full((), scale, A), 0)
    return factor
