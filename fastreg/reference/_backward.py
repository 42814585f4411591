"""The backward kernel ops again, from the reference, so that their results are differentiable.

The C++ backward nodes call these for a double backward, or a batched or dual gradient. Their
arguments are the kernel ops' own: see csrc/ops.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastreg.reference._attention import attention_weights, repeat_heads
from fastreg.reference._batch_norm import affine
from fastreg.reference._epilogue import Epilogue, activate, along, scale_kept, widen
from fastreg.reference._mask import Mask
from fastreg.reference._moments import batch_moments


def _holds_gate(bits: Tensor | None, e: Epilogue) -> bool:
    return bits is not None and e.activation in ("relu", "relu6")


def _through_mask(grad: Tensor, bits: Tensor | None, e: Epilogue) -> Tensor:
    if bits is None:
        return grad
    kept = Mask(bits, grad.shape, e.dim_order or (), e.p).to_bool()
    scaled = scale_kept(grad, kept, e.p)
    return scaled.where(kept, 0) if _holds_gate(bits, e) else scaled


def _through_path(x: Tensor, uniform: Tensor | None, e: Epilogue) -> Tensor:
    if uniform is None:
        return x
    return scale_kept(x, along(uniform.double() >= e.path_p, 0, x), e.path_p, e.scale_by_keep)


def _through_activation(grad: Tensor, z: Tensor, e: Epilogue, graph: bool) -> Tensor:
    return torch.autograd.grad(activate(z, e), z, grad, create_graph=graph)[0]


def dropout(
    grad: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    path: Tensor | None,
    x_type: torch.dtype,
    bias_type: torch.dtype | None,
    *epilogue: Any,
) -> tuple[Tensor, Tensor]:
    e = Epilogue(*epilogue)
    graph = torch.is_grad_enabled()
    g = _through_path(widen(grad), path, e)
    g = _through_mask(g, mask, e)
    if x is not None:
        with torch.enable_grad():
            z = x.to(g.dtype) + (0 if bias is None else bias)
            g = _through_activation(g, z, e, graph)
    grad_bias = g.new_empty(0) if bias_type is None else g.sum_to_size(g.size(-1)).to(bias_type)
    return g.to(x_type), grad_bias


def batch_norm(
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
    _bias_type: torch.dtype | None,
    *epilogue: Any,
) -> tuple[Tensor, ...]:
    e = Epilogue(*epilogue)
    graph = torch.is_grad_enabled()
    g = _through_mask(widen(grad), mask, e)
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
        branch = _through_path(branch, path, e)
        if e.activation != "none" and not _holds_gate(mask, e):
            z = branch if residual is None else branch + residual
            g = _through_activation(g, z, e, graph)
        inputs = [
            t for t, want in zip((x, weight, bias), wanted, strict=False) if t is not None and want
        ]
        found = iter(torch.autograd.grad(branch, inputs, g, create_graph=graph) if inputs else ())
    grads = [next(found) if want else g.new_empty(0) for want in wanted[:3]]
    return (*grads, g.to(grad.dtype) if wanted[3] else g.new_empty(0))


def attention(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bits: Tensor | None,
    p: float,
    causal: bool,
    scale: float | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    graph = torch.is_grad_enabled()
    shape = [*query.shape[:-1], key.size(-2)]
    heads = query.size(-3) if query.dim() > 2 else 1
    with torch.enable_grad(), torch.autocast(query.device.type, enabled=False):
        # Aliases, so that one tensor in two roles has a gradient for each.
        query, key, value = (t.view_as(t) for t in (query, key, value))
        mask = mask if mask is None else mask.view_as(mask)
        weights = attention_weights(query, repeat_heads(key, heads), mask, causal, scale, shape)
        if bits is not None:  # each row has whole bytes
            padded = Mask(bits.flatten(), [*shape[:-1], 8 * bits.size(-1)], range(len(shape)), p)
            weights = scale_kept(weights, padded.to_bool()[..., : shape[-1]], p)
        out = weights @ widen(repeat_heads(value, heads))
        pairs = zip((query, key, value, mask), wanted, strict=True)
        inputs = [t for t, want in pairs if t is not None and want]
        found = iter(torch.autograd.grad(out, inputs, widen(grad), create_graph=graph))
    return tuple(next(found) if want else grad.new_empty(0) for want in wanted)
