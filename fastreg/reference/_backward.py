"""The backward kernel ops again, from the reference, so that their results are differentiable.

The C++ autograd functions call these for a double backward, or a batched or dual gradient. Their
arguments are the kernel ops' own: see csrc/ops.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastreg._arguments import Activation
from fastreg.reference._batch_norm import affine
from fastreg.reference._epilogue import activate, along, scale_kept, widen
from fastreg.reference._mask import Mask
from fastreg.reference._moments import batch_moments


def register() -> None:
    """Implement the ops that the extension declares."""
    for name, function in ("dropout", _dropout), ("batch_norm", _batch_norm):
        torch.library.impl(
            f"fastreg::_{name}_backward_reference", "CompositeImplicitAutograd", function
        )


def _holds_gate(bits: Tensor | None, activation: str) -> bool:
    return bits is not None and activation in ("relu", "relu6")


def _through_mask(
    grad: Tensor, bits: Tensor | None, dim_order: Sequence[int], p: float, activation: str
) -> Tensor:
    if bits is None:
        return grad
    kept = Mask(bits, grad.shape, dim_order, p).to_bool()
    scaled = scale_kept(grad, kept, p)
    return scaled.where(kept, 0) if _holds_gate(bits, activation) else scaled


def _through_path(x: Tensor, uniform: Tensor | None, p: float, scale: bool) -> Tensor:
    return x if uniform is None else scale_kept(x, along(uniform.double() >= p, 0, x), p, scale)


def _through_activation(grad: Tensor, z: Tensor, activation: Activation, graph: bool) -> Tensor:
    return torch.autograd.grad(activate(z, activation), z, grad, create_graph=graph)[0]


def _dropout(
    grad: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    path: Tensor | None,
    x_type: torch.dtype,
    bias_type: torch.dtype | None,
    dim_order: Sequence[int],
    activation: str,
    slope: float,
    p: float,
    path_p: float,
    scale_by_keep: bool,
) -> tuple[Tensor, Tensor]:
    graph = torch.is_grad_enabled()
    g = _through_path(widen(grad), path, path_p, scale_by_keep)
    g = _through_mask(g, mask, dim_order, p, activation)
    if x is not None:
        with torch.enable_grad():
            z = x.to(g.dtype) + (0 if bias is None else bias)
            g = _through_activation(g, z, (activation, slope), graph)
    grad_bias = g.new_empty(0) if bias_type is None else g.sum_to_size(g.size(-1)).to(bias_type)
    return g.to(x_type), grad_bias


def _batch_norm(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    statistics: Tensor,
    mask: Tensor | None,
    path: Tensor | None,
    _pooled: None,
    training: bool,
    eps: float,
    group: str,
    wanted: Sequence[bool],
    dim_order: Sequence[int],
    activation: str,
    slope: float,
    p: float,
    path_p: float,
    scale_by_keep: bool,
    _bias_type: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    graph = torch.is_grad_enabled()
    g = _through_mask(widen(grad), mask, dim_order, p, activation)
    with torch.enable_grad():
        # Aliases, so that one input being computed from another does not count twice.
        x = x.view_as(x)
        weight, bias = (t if t is None else t.view_as(t) for t in (weight, bias))
        if training:
            centred, moments = batch_moments(x.to(g.dtype), group)
            invstd = torch.rsqrt(moments.variance + eps)
        else:
            mean_high, mean_low, invstd = statistics[:3]
            centred = x.to(g.dtype) - along(mean_high, 1, x) - along(mean_low, 1, x)
        branch = affine(centred, invstd, weight, bias).to(g.dtype)
        branch = _through_path(branch, path, path_p, scale_by_keep)
        if activation != "none" and not _holds_gate(mask, activation):
            z = branch if residual is None else branch + residual
            g = _through_activation(g, z, (activation, slope), graph)
        inputs = [
            t for t, want in zip((x, weight, bias), wanted, strict=False) if t is not None and want
        ]
        found = iter(torch.autograd.grad(branch, inputs, g, create_graph=graph) if inputs else ())
    grads = [next(found) if want else g.new_empty(0) for want in wanted[:3]]
    return (*grads, g.to(grad.dtype) if wanted[3] else g.new_empty(0))
