"""A batch's moments in plain PyTorch, on one rank or over several. They are differentiable."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from fastreg.reference._epilogue import along


class Moments(NamedTuple):
    size: int | Tensor  # values in a channel; a tensor if they are those of all ranks
    mean: Tensor
    variance: Tensor  # biased


def batch_moments(x: Tensor, group: str = "") -> tuple[Tensor, Moments]:
    """x minus its mean, and each channel's moments: over the named process group, if any."""
    dims = [0, *range(2, x.dim())]
    if x.numel() == 0:
        count, centred = 0, x
        coarse = fine = variance = x.sum(dims)
    else:  # a large mean does not fit one float, so it is taken out in two parts
        count, coarse = x.numel() // x.size(1), x.detach().mean(dims)
        centred = x - along(coarse, 1, x)
        fine = centred.mean(dims)
        centred = centred - along(fine, 1, x)
        variance = centred.square().mean(dims)
    if not group:
        return centred, Moments(count, coarse + fine, variance)

    own = torch.stack([torch.full_like(coarse, count), coarse, fine, variance])
    counts, coarse, fine, variance = _gather(own, group).unbind(1)
    counts = counts.detach()
    shares = counts / counts.sum(0).clamp(min=1)
    base = (shares * coarse.detach()).sum(0)
    offsets = coarse - base + fine
    excess = (shares * offsets).sum(0)
    variance = (shares * (variance + (offsets - excess).square())).sum(0)
    centred = x - along(base, 1, x) - along(excess, 1, x)
    return centred, Moments(counts.sum(0), base + excess, variance)


@torch._disable_dynamo
def _gather(own: Tensor, name: str) -> Tensor:
    """Every rank's tensor, stacked. It is a sum, so its gradient is one too."""
    group = distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    rows = [own if rank == group.rank() else torch.zeros_like(own) for rank in range(group.size())]
    total: Tensor = _SumOverRanks.apply(torch.stack(rows), group)
    return total


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, own.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None
