"""Scaled dot-product attention in plain PyTorch."""

import contextlib
import math

import torch
from torch import Generator, Tensor

from fastreg._arguments import probability
from fastreg.reference._checks import check_broadcasts, check_placed, check_tensor
from fastreg.reference._epilogue import drop_elements, widen

_OP = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """See `fastreg.scaled_dot_product_attention`."""
    given = {"query": query, "key": key, "value": value}
    for name, tensor in given.items():
        check_tensor(_OP, name, tensor)
    device = query.device.type
    casts = not query.is_meta and torch.is_autocast_enabled(device)
    if casts:
        query, key, value = (_autocast(tensor) for tensor in given.values())
        if isinstance(attn_mask, Tensor) and attn_mask.dtype != torch.float32:
            attn_mask = _autocast(attn_mask)
    _check_matrices(query, key, value)
    shape = _scores_shape(query, key, value, enable_gqa)
    p = probability(_OP, "dropout_p", dropout_p)
    if attn_mask is not None:
        _check_mask(attn_mask, query, shape, is_causal)
    if enable_gqa:
        key = repeat_heads(key, _heads(query))
        value = repeat_heads(value, _heads(query))

    with torch.autocast(device, enabled=False) if casts else contextlib.nullcontext():
        weights = attention_weights(query, key, attn_mask, is_causal, scale, shape)
        weights = drop_elements(weights, weights, p, generator)
        return (weights @ widen(value)).to(query.dtype)


def attention_weights(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    shape: list[int],
) -> Tensor:
    """The softmax of the scores, which have `shape`. A row that sees no key is zero."""
    size = query.size(-1)
    if scale is None or size == 0:
        scale = 1 / math.sqrt(size) if size else 1.0
    scores = (widen(query) @ widen(key).mT).expand(shape) * scale
    if causal:
        future = torch.ones(shape[-2:], dtype=torch.bool, device=query.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    elif mask is not None:
        bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        scores = scores + bias.to(scores.dtype)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


def _heads(x: Tensor) -> int:
    return x.size(-3) if x.dim() > 2 else 1


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x if _heads(x) in (1, heads) else x.repeat_interleave(heads // _heads(x), -3)


def _autocast(x: Tensor) -> Tensor:
    eligible = x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if eligible else x


def _check_matrices(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not query.is_floating_point():
        raise TypeError(f"fastreg.{_OP}: query must have a floating-point dtype, got {query.dtype}")
    for name, tensor in ("query", query), ("key", key), ("value", value):
        if tensor.dtype != query.dtype:
            raise TypeError(
                f"fastreg.{_OP}: {name} must have dtype {query.dtype}, got {tensor.dtype}"
            )
        check_placed(_OP, name, tensor, query)
        if tensor.dim() < 2:
            raise RuntimeError(
                f"fastreg.{_OP}: {name} must have shape (..., length, size), "
                f"got {list(tensor.shape)}"
            )
    if key.size(-1) != query.size(-1):
        raise RuntimeError(
            f"fastreg.{_OP}: key must have the query's last size {query.size(-1)}, "
            f"got shape {list(key.shape)}"
        )
    if value.size(-2) != key.size(-2):
        raise RuntimeError(
            f"fastreg.{_OP}: value must have one row for each of {key.size(-2)} keys, "
            f"got shape {list(value.shape)}"
        )


def _scores_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> list[int]:
    batch = list(query.shape[:-2])
    for name, tensor in ("key", key), ("value", value):
        own = list(tensor.shape[:-2])
        if enable_gqa and own and own[-1] != _heads(query):
            if own[-1] == 0 or _heads(query) % own[-1]:
                raise RuntimeError(
                    f"fastreg.{_OP}: the {own[-1]} heads of {name} must divide the query's "
                    f"{_heads(query)}"
                )
            own[-1] = 1
        if any(1 not in (a, b) and a != b for a, b in zip(own[::-1], batch[::-1], strict=False)):
            raise RuntimeError(
                f"fastreg.{_OP}: the batch dimensions of {name} must broadcast with {batch}, "
                f"got shape {list(tensor.shape)}"
            )
        batch = list(torch.broadcast_shapes(batch, own))
    return [*batch, query.size(-2), key.size(-2)]


def _check_mask(mask: Tensor, query: Tensor, shape: list[int], causal: bool) -> None:
    check_tensor(_OP, "attn_mask", mask)
    if causal:
        raise RuntimeError(f"fastreg.{_OP}: attn_mask cannot be combined with is_causal=True")
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(
            f"fastreg.{_OP}: attn_mask must be bool, float32 or of the query's dtype, "
            f"got {mask.dtype}"
        )
    check_placed(_OP, "attn_mask", mask, query)
    check_broadcasts(_OP, "attn_mask", mask, "the scores'", shape)
