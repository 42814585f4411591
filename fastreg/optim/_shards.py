"""DTensor parameters, as FSDP2 has them: the kernels step each rank's own shards."""

import math
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from fastreg.optim._scaling import Scaling

# Parameters that are yet to be stepped, each with its group's options.
Pending = list[tuple[Any, Any]]
# A device mesh, and for each of its dimensions whether ranks hold different parts along it.
Layout = tuple[Any, tuple[bool, ...]]

_MODULE = "torch.distributed.tensor"  # slow to import, and no DTensor exists before it is


def step_shards(
    kernel: Callable[..., Pending],
    pending: Pending,
    state: dict[Tensor, Any],
    scaling: Scaling | None,
) -> Pending:
    """Step the DTensors that need no communication, and return the other parameters."""
    module = sys.modules.get(_MODULE)
    if module is None:
        return pending
    rest, owners, local_state = [], {}, {}
    shards: dict[int, tuple[list[Tensor], Any]] = {}  # by group
    for param, options in pending:
        tensors: dict[str, Any] = {
            k: t for k, t in state.get(param, {}).items() if isinstance(t, Tensor)
        }
        arrays = [tensor for name, tensor in tensors.items() if name != "step"]
        if not _is_local(module.DTensor, param, options, [param.grad, *arrays]):
            rest.append((param, options))
            continue
        shard = param._local_tensor.detach()
        shard.grad = param.grad._local_tensor.detach()
        local_state[shard] = {k: t if k == "step" else t._local_tensor for k, t in tensors.items()}
        owners[shard] = param
        shards.setdefault(id(options), ([], options))[0].append(shard)

    groups = list(shards.values())
    try:
        uncovered = kernel(groups, local_state, scaling, lambda _: None)  # all are checked
        rest += [(owners.pop(shard), options) for shard, options in uncovered]
    finally:  # a Ctrl-C during the kernels is raised as they return, when the weights have moved
        for shard, param in owners.items():
            _record(module.DTensor, param, local_state[shard], state)
        increment_version(owners.values())
    return rest


def _record(kind: Any, param: Any, shards: dict[str, Tensor], state: dict[Tensor, Any]) -> None:
    """Store the state that a step has created or replaced, cut as the parameter is."""
    for name, local in shards.items():
        if name == "step":  # each rank counts for itself
            state[param][name] = local
        elif name not in state[param] or state[param][name]._local_tensor is not local:
            state[param][name] = kind.from_local(
                local, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
            )


def _is_local(kind: type, param: Any, options: Any, others: list[Any]) -> bool:
    """Whether the gradient and state are cut as the parameter is, and no max-norm row is cut."""
    if not all(isinstance(t, kind) for t in (param, *others)):
        return False
    if any(t.placements != param.placements for t in others):
        return False
    whole_rows = math.isfinite(options.max_norm)
    return not any(
        cut.is_partial() or (whole_rows and getattr(cut, "dim", 0) != 0) for cut in param.placements
    )


def split_shards(grads: list[Any]) -> tuple[list[Tensor], dict[Layout, list[Tensor]]]:
    """The gradients that are not DTensors, and this rank's shards of the others."""
    module = sys.modules.get(_MODULE)
    plain = []
    shards: dict[Layout, list[Tensor]] = {}
    for grad in grads:
        if module is None or not isinstance(grad, module.DTensor):
            plain.append(grad)
            continue
        cuts = [module.Replicate() if cut.is_partial() else cut for cut in grad.placements]
        summed = grad if tuple(cuts) == grad.placements else grad.redistribute(placements=cuts)
        layout = grad.device_mesh, tuple(not cut.is_replicate() for cut in cuts)
        shards.setdefault(layout, []).append(summed.to_local())
    return plain, shards


def from_all_ranks(scalar: Tensor, layout: Layout) -> Tensor:
    """A vector of each distinct shard's `scalar`, in the same order on all ranks."""
    module = sys.modules[_MODULE]
    mesh, is_cut = layout
    cuts = [module.Shard(0) if cut else module.Replicate() for cut in is_cut]
    gathered: Tensor = module.DTensor.from_local(scalar[None], mesh, cuts).full_tensor()
    return gathered
