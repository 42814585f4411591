"""What the torch.compile back end would make of a model."""

import contextlib
import copy
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fastreg._arguments import is_expanded
from fastreg._compile.explanation import Explanation


def explain(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Explanation:
    """List what `torch.compile(model, backend="fastreg")` fuses, what it does not, and why.

    It calls `model(*inputs, **keywords)` once, in its current mode, and leaves the model, the
    inputs and torch's generators as they were. Like `torch._dynamo.explain`, it clears
    `torch.compile`'s caches.
    """
    from torch._dynamo.utils import counters

    from fastreg._compile.report import survey

    model = getattr(model, "_orig_mod", model)
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, nn.Module):
        raise TypeError(
            f"fastreg.explain: model must be a module or one of its methods, got {model!r}"
        )
    found = Explanation()

    def record(graph: torch.fx.GraphModule, _: Any) -> Callable[..., Any]:
        for site in survey(graph):
            (found.left if site.reason else found.fused).append(site)
        return graph.forward

    inputs, keywords = tree_map_only(Tensor, Tensor.clone, (inputs, keywords))
    before = counters["graph_break"].copy()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with _restoring(owner), torch.random.fork_rng(gpus):
        torch.compiler.reset()  # else Dynamo may have compiled this code too often to do it again
        try:
            torch.compile(model, backend=record)(*inputs, **keywords)
        finally:
            torch.compiler.reset()
    found.graph_breaks = [text.splitlines()[0] for text in counters["graph_break"] - before]
    return found


@contextlib.contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Not a deep copy, which fails for FSDP, process groups and weight_norm."""
    _reshard(model)
    attributes = [value for module in model.modules() for value in vars(module).values()]
    tensors = [*model.parameters(), *model.buffers()]
    tensors += [t for t in attributes if isinstance(t, Tensor) and not t.requires_grad]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("fastreg.explain: the model has lazy modules; run it once first")
    # An alias keeps the shape and the memory, whatever resize_ or `.data =` does to the tensor.
    aliases = [tensor.data for tensor in tensors]
    values = [alias.clone() for alias in aliases]
    holders: list[Any] = [vars(module) for module in model.modules()]
    holders += [value for value in attributes if isinstance(value, dict | set | list | deque)]
    contents = [copy.copy(holder) for holder in holders]
    try:
        yield
    finally:
        _reshard(model)
        for holder, content in zip(holders, contents, strict=True):
            holder.clear()
            (holder.update if isinstance(holder, dict | set) else holder.extend)(content)
        for tensor, alias, value in zip(tensors, aliases, values, strict=True):
            with torch.inference_mode(alias.is_inference()):
                if alias.layout is not torch.strided or not is_expanded(alias):  # else read-only
                    alias.copy_(value)
                tensor.data = alias


def _reshard(model: nn.Module) -> None:
    """FSDP2 keeps parameters gathered after a call, and would not know that they were put back."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):  # slow to import
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
