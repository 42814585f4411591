"""Reading the arguments that the native ops and the reference share."""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)  # what kernels take

ActivationLike = str | nn.Module | None
# A name that the kernels know, and the slope of leaky_relu.
Activation = tuple[str, float]

NO_ACTIVATION: Activation = ("none", 0.0)
_BY_MODULE: dict[type, Activation] = {
    nn.Identity: NO_ACTIVATION,
    nn.ReLU: ("relu", 0.0),
    nn.ReLU6: ("relu6", 0.0),
    nn.SiLU: ("silu", 0.0),
    nn.Hardswish: ("hardswish", 0.0),
}
MODULE_BY_NAME: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": nn.LeakyReLU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "hardswish": nn.Hardswish,
}


def known_activation(activation: ActivationLike) -> Activation | None:
    """What the kernels call `activation`, or None. A subclass may compute anything: it is None."""
    if activation is None:
        return NO_ACTIVATION
    if isinstance(activation, str):
        return (activation, 0.01) if activation in MODULE_BY_NAME else None
    if type(activation) is nn.LeakyReLU:
        return ("leaky_relu", activation.negative_slope)
    if type(activation) is nn.GELU:
        return {"none": ("gelu", 0.0), "tanh": ("gelu_tanh", 0.0)}.get(activation.approximate)
    return _BY_MODULE.get(type(activation))


def parse_activation(op: str, activation: ActivationLike) -> Activation:
    known = known_activation(activation)
    if known is None:
        raise ValueError(
            f"fastreg.{op}: activation must be None, one of {', '.join(MODULE_BY_NAME)}, or the "
            f"matching torch.nn module, got {activation!r}"
        )
    return known


def probability(op: str, name: str, p: float, training: bool = True) -> float:
    """`p` in training and 0 otherwise. It is checked either way."""
    if not 0.0 <= p <= 1.0:
        raise ValueError(f"fastreg.{op}: {name} must be in [0, 1], got {p}")
    return float(p) if training else 0.0


def dropout_options(
    x: Tensor, p: float, training: bool, inplace: bool, activation: ActivationLike
) -> tuple[float, Activation]:
    p = probability("dropout", "p", p, training)
    parsed = NO_ACTIVATION if activation is None else parse_activation("dropout", activation)
    if inplace and parsed[0] != "none":
        raise ValueError("fastreg.dropout: inplace=True cannot be combined with an activation")
    if inplace and p > 0 and x.layout is torch.strided and not x.is_nested and is_expanded(x):
        raise RuntimeError("fastreg.dropout: inplace=True cannot write to an expanded tensor")
    return p, parsed


def batch_norm_options(
    activation: ActivationLike, dropout: float, drop_path: float, training: bool
) -> tuple[str, float, float, float]:
    if activation is None and dropout == 0 and drop_path == 0:
        return ("none", 0.0, 0.0, 0.0)
    return (
        *parse_activation("batch_norm", activation),
        probability("batch_norm", "dropout", dropout, training),
        probability("batch_norm", "drop_path", drop_path, training),
    )


def is_expanded(x: Tensor) -> bool:
    if x.is_contiguous():
        return False
    return any(x.stride(dim) == 0 and x.size(dim) > 1 for dim in range(x.dim()))


_IN_ORDER = tuple(tuple(range(rank)) for rank in range(9))


def dense_order(x: Tensor) -> tuple[int, ...]:
    """x's dimensions from outermost in memory to innermost. Expanded ones keep their places."""
    rank = x.dim()
    if x.is_contiguous():
        return _IN_ORDER[rank] if rank < len(_IN_ORDER) else tuple(range(rank))
    if rank == 4 and x.is_contiguous(memory_format=torch.channels_last):
        return (0, 2, 3, 1)
    symbolic = torch.compiler.is_dynamo_compiling() or x._has_symbolic_sizes_strides
    return (_by_strides if symbolic else _by_known_strides)(x.stride())


def _by_strides(strides: tuple[int, ...]) -> tuple[int, ...]:
    order = list(range(len(strides)))
    places = [dim for dim in order if strides[dim] != 0]
    # An insertion sort, since torch.compile cannot trace sorted() over symbolic strides.
    for done in range(1, len(places)):
        for k in range(done, 0, -1):
            outer, inner = places[k - 1], places[k]
            if strides[order[outer]] < strides[order[inner]]:
                order[outer], order[inner] = order[inner], order[outer]
    return tuple(order)


_by_known_strides = lru_cache(maxsize=256)(_by_strides)


def has_values(x: Tensor) -> bool:
    """Whether Python can read x's values. It cannot under export, on fake tensors or in vmap."""
    if torch.compiler.is_dynamo_compiling() or x.is_meta:
        return False
    if not torch._C._dispatch_isTensorSubclassLike(x):  # which is also true under any mode
        return True
    modes = torch._C._TorchDispatchModeKey
    if any(torch._C._get_dispatch_mode(key) is not None for key in (modes.FAKE, modes.PROXY)):
        return False
    return not (is_fake(x) or torch._C._functorch.is_batchedtensor(x))


def is_exporting() -> bool:
    # Dynamo in torch 2.11 takes is_exporting() to be always true. Newer releases have no flag.
    return getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()
