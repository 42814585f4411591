"""`max_grad_norm`: the limit, and the norm of all gradients, wherever their parts lie."""

import inspect
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from fastreg._kernels import load
from fastreg.optim._options import Group, checked_limit
from fastreg.optim._shards import from_all_ranks, split_shards
from fastreg.reference._step import euclidean_norm

# A group has this key only if it is set. torch.distributed.checkpoint refuses a checkpoint that
# lacks any key of the live groups, and those of release 0.2.2 lack this one.
LIMIT = "max_grad_norm"


def read_limit(op: str, groups: Sequence[Group]) -> float | None:
    limit = groups[0].get(LIMIT) if groups else None
    if limit is not None:
        checked_limit(op, LIMIT, limit)
    for group in groups:
        if group.get(LIMIT) != limit:
            raise ValueError(
                f"{op}: {LIMIT} limits the norm over all groups, so it must be the same in each, "
                f"got {limit} and {group.get(LIMIT)}"
            )
    return None if limit is None else float(limit)


def find_zero_optimizer() -> torch.optim.Optimizer | None:
    """The ZeroRedundancyOptimizer that is calling, if any.

    It makes an optimizer for one rank's share of the parameters, and tells it nothing of the rest.
    """
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = inspect.currentframe()
    while module and frame:
        if frame.f_code is module.ZeroRedundancyOptimizer._init_local_optimizer.__code__:
            owner: torch.optim.Optimizer = frame.f_locals["self"]
            return owner
        frame = frame.f_back
    return None


def gradients(op: str, groups: Sequence[Group]) -> list[Tensor]:
    params = [param for group in groups for param in group["params"]]
    has_fsdp = "torch.distributed.fsdp" in sys.modules
    if has_fsdp and any("_fsdp_flattened" in vars(param) for param in params):
        raise RuntimeError(
            f"{op}: under FullyShardedDataParallel a rank has only a share of each gradient, so "
            f"{LIMIT} cannot find the norm. Call the model's clip_grad_norm_, or use fully_shard"
        )
    return [grad for param in params if (grad := param.grad) is not None]


def total_norm(grads: list[Tensor]) -> Tensor:
    """As a 0-d float64 tensor. It is differentiable if grad mode is on."""
    norms: list[Tensor] = []
    if load.extension is not None and not torch.is_grad_enabled():
        norms, grads = load.extension.grad_norms(grads)
    if grads:
        grads, shards = split_shards(grads)
        norms += [euclidean_norm(grad) for grad in grads]
        for layout, local in shards.items():
            norms.append(euclidean_norm(from_all_ranks(total_norm(local), layout)))
    if not norms:
        return torch.zeros((), dtype=torch.float64)
    if len(norms) == 1:
        return norms[0]
    return euclidean_norm(torch.stack([norm.to(norms[0].device) for norm in norms]))
