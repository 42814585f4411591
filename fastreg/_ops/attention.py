"""Attention with its dropout."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor
from torch.nn import functional

from fastreg._arguments import is_exporting, probability
from fastreg._ops._spec import Op, stand_in
from fastreg.reference import _attention as reference
from fastreg.reference import _backward

ATTENTION = Op(
    name="scaled_dot_product_attention",
    reference=reference.scaled_dot_product_attention,
    backward=_backward.attention,
)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Compute `dropout(softmax(scale * query @ key.mT + attn_mask)) @ value`, tile by tile.

    The arguments and the result are those of `torch.nn.functional.scaled_dot_product_attention`.
    On a GPU this calls that function, whose kernel has its dropout inside already.

    Args:
        query: (..., heads, L, E). The leading dimensions broadcast with the key's and the value's.
        key: (..., heads, S, E).
        value: (..., heads, S, Ev).
        attn_mask: It broadcasts to (..., heads, L, S). A bool mask is True where a key is seen, and
            a floating-point one is added to the scores. A query that sees no key gives zeros.
        dropout_p: The probability of dropping a weight. Pass 0 in evaluation.
        is_causal: Query i sees only keys 0 to i. Not with `attn_mask`.
        scale: By default 1 / sqrt(E).
        enable_gqa: Consecutive heads of the query share one of the fewer heads of key and value.
        generator: The source of randomness; torch's default one if None.
    """
    kernel = ATTENTION.kernel_for(query, key, value, attn_mask)
    if kernel is None and generator is None and _is_for_torch(query, key, value, attn_mask):
        p = probability(ATTENTION.name, "dropout_p", dropout_p)
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    run: Callable[..., Tensor] = kernel or stand_in(scaled_dot_product_attention, query)
    return run(
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        generator=generator,
    )


def _is_for_torch(query: Tensor, *others: Tensor | None) -> bool:
    """Whether torch has a kernel for the device or a rule for the tensors, or exports the call."""
    if not isinstance(query, Tensor):
        return False
    if not query.is_cpu or is_exporting() or torch.jit.is_tracing():
        return True
    tensors = [tensor for tensor in (query, *others) if isinstance(tensor, Tensor)]
    return any(t.is_nested or type(t) not in (Tensor, torch.nn.Parameter) for t in tensors)
