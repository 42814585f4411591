"""The same work in fastreg and in stock PyTorch, for `python -m fastreg` and the benchmarks."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fastreg

Call = Callable[[], object]

_USUAL: dict[str, dict[str, Any]] = {
    "SGD": {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4},
    "AdamW": {"lr": 1e-3, "weight_decay": 1e-2},
}


@dataclass
class Op:
    """A differentiable op, spelled both ways."""

    ours: Callable[..., Tensor]
    stock: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    passes: int  # the fewest reads and writes of the input's size, forward plus backward

    def with_backward(self, op: Callable[..., Tensor]) -> Call:
        """A call that runs `op` forward and backward, and returns the output and the gradients."""
        inputs = self.inputs
        grad = _like(inputs[0], seed=9)

        def run() -> tuple[Tensor, ...]:
            y = op(*inputs)
            return y, *torch.autograd.grad(y, inputs, grad)

        return run


def _like(x: Tensor, seed: int) -> Tensor:
    generator = torch.Generator(x.device).manual_seed(seed)
    return torch.empty_like(x).normal_(generator=generator)


def dropout(x: Tensor, p: float = 0.1, activation: str | None = None) -> Op:
    def stock(x: Tensor) -> Tensor:
        return functional.dropout(getattr(functional, activation)(x) if activation else x, p)

    passes = 4 if activation in (None, "relu", "relu6") else 5
    return Op(lambda x: fastreg.dropout(x, p, activation=activation), stock, [_leaf(x, 1)], passes)


def batch_norm(x: Tensor, activation: str | None = None, residual: bool = False) -> Op:
    """Parameters and statistics are float32 beside a 16-bit x, as under autocast."""
    channels = x.new_empty(x.size(1), dtype=torch.promote_types(x.dtype, torch.float32))
    mean, var = torch.zeros_like(channels), torch.ones_like(channels)

    def ours(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
        return fastreg.batch_norm(
            x, mean, var, weight, bias, True, residual=residual, activation=activation
        )

    def stock(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
        y = functional.batch_norm(x, mean, var, weight, bias, True)
        if residual is not None:
            y += residual
        if activation is None:
            return y
        inplace = {} if activation == "gelu" else {"inplace": True}
        return getattr(functional, activation)(y, **inplace)  # type: ignore[no-any-return]

    inputs = [_leaf(x, 1), _leaf(channels, 2), _leaf(channels, 3), *([_leaf(x, 4)] * residual)]
    return Op(ours, stock, inputs, 7 if residual else 5)


def attention(x: Tensor, p: float = 0.1, mask: Tensor | None = None, causal: bool = False) -> Op:
    """The query, the key and the value are each like x."""
    options: dict[str, Any] = {"attn_mask": mask, "dropout_p": p, "is_causal": causal}
    ours = partial(fastreg.scaled_dot_product_attention, **options)

    def stock(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(query, key, value, **options)

    return Op(ours, stock, [_leaf(x, seed) for seed in (1, 2, 3)], passes=11)


def _leaf(x: Tensor, seed: int) -> Tensor:
    return _like(x, seed).requires_grad_()


def _parameters(weights: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """A copy of `weights`, and the gradients that it has been given."""
    params: list[Tensor] = [torch.nn.Parameter(w.detach().clone()) for w in weights]
    grads = [_like(w, seed) * 0.01 for seed, w in enumerate(weights)]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params, grads


def optimizer_step(
    kind: str,
    weights: Sequence[Tensor],
    ours: bool,
    l1: float = 0,
    max_norm: float | None = None,
    max_grad_norm: float | None = None,
    **how: Any,
) -> Callable[[], Sequence[Tensor]]:
    """A step on a copy of `weights`. Stock clips, and adds L1 and max-norm, by hand."""
    params, grads = _parameters(weights)
    if ours:
        how.update(l1=l1, max_norm=max_norm, max_grad_norm=max_grad_norm)
    optimizer = getattr(fastreg.optim if ours else torch.optim, kind)(params, **_USUAL[kind] | how)

    def step() -> Sequence[Tensor]:
        optimizer.step()
        return params

    @torch.no_grad()
    def by_hand() -> Sequence[Tensor]:
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(params, max_grad_norm)
        if l1:
            torch._foreach_add_(grads, torch._foreach_sign(params), alpha=l1)
        optimizer.step()
        if max_norm is not None:
            for param in params:
                if param.dim() > 1:
                    param.renorm_(2, 0, max_norm)
        return params

    return step if ours or not (l1 or max_norm or max_grad_norm) else by_hand


def master_weights_step(weights: Sequence[Tensor], **how: Any) -> Call:
    """Stock's accurate AdamW for 16-bit weights: a fused step on float32 copies, and the casts."""
    params, grads = _parameters(weights)
    masters, wide_grads = _parameters([w.float() for w in weights])
    optimizer = torch.optim.AdamW(masters, **_USUAL["AdamW"] | how, fused=True)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_(wide_grads, grads)
        optimizer.step()
        torch._foreach_copy_(params, masters)

    return step


def seconds(call: Call, repeats: int, device: str = "cpu") -> float:
    """The mean time of a call: by the host's clock, or on a GPU by its events."""
    if device == "cpu":
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before.record()
    seconds(call, repeats)
    after.record()
    after.synchronize()
    return float(before.elapsed_time(after)) / 1000 / repeats


def repeats_for(call: Call, duration: float, device: str = "cpu") -> int:
    """Warm `call` up, and say how many calls take `duration` seconds."""
    seconds(call, 2, device)
    return max(1, round(duration / seconds(call, 1, device)))
