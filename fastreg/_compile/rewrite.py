"""Replacing each chain of a graph by one call."""

import copy
from collections.abc import Iterator
from typing import Any

from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from fastreg._compile.attention import attention_calls
from fastreg._compile.chains import Chain, Planner
from fastreg._compile.effects import is_counter
from fastreg._compile.steps import passed_on


def rewrite(module: GraphModule, traceable: bool, keeps_draws: bool = False) -> bool:
    """Returns whether a fused op draws. For `keeps_draws`, see `Planner`.

    If `traceable`, the graph calls registered ops only, for a compiler that traces it again.
    """
    draws = False
    for node, body in checkpoints(module):
        draws |= rewrite(body, traceable, keeps_draws)
        if not traceable:
            _really_checkpoint(node, body)
    for chain in Planner(module.graph, keeps_draws).chains:
        draws |= chain.draws
        _replace(chain, traceable)
    for call in list(attention_calls(module.graph)):
        if call.reason is None and not (keeps_draws and call.draws):
            draws |= call.draws
            call.replace(traceable)
    # Only now: the fake values after such a call do not show that they share its input's memory.
    for node in module.graph.nodes:
        if not traceable and (x := passed_on(node)):
            node.replace_all_uses_with(x)
            module.graph.erase_node(node)
    module.graph.lint()
    module.recompile()
    return draws


def duplicate(module: GraphModule) -> GraphModule:
    """A module that can be rewritten by itself. It shares the tensors and the fake values."""
    twin = GraphModule(module, copy.deepcopy(module.graph))
    twin.meta.update(module.meta)
    for node, body in checkpoints(module):
        setattr(twin, node.args[0].target, duplicate(body))  # type: ignore[union-attr, arg-type]
    return twin


def checkpoints(module: GraphModule) -> Iterator[tuple[Node, GraphModule]]:
    for node in module.graph.nodes:
        if node.target is tag_activation_checkpoint:
            yield node, getattr(module, node.args[0].target)


def _really_checkpoint(node: Node, body: GraphModule) -> None:
    """Dynamo's op is a note to a compiler. Run as it is, it recomputes with other random draws."""
    options: dict[str, Any] = {"use_reentrant": False, **node.kwargs}
    if "_checkpoint_context_fn" in body.meta:
        options["context_fn"] = body.meta["_checkpoint_context_fn"]
    # Dynamo makes buffers into arguments, and a checkpoint refuses an argument that has changed.
    inputs = body.graph.find_nodes(op="placeholder")
    counters = [index for index, one in enumerate(inputs) if any(map(is_counter, one.users))]

    def checkpointed(function: GraphModule, *arguments: Any) -> Any:
        hidden = {index: arguments[index] for index in counters}

        def run(*given: Any) -> Any:
            return function.forward(*(hidden.get(index, one) for index, one in enumerate(given)))

        shown = (None if index in hidden else one for index, one in enumerate(arguments))
        return checkpoint(run, *shown, **options)

    node.target = checkpointed
    node.kwargs = {}


def _replace(chain: Chain, traceable: bool) -> None:
    """The last node becomes the call, so other chains' references to it stay good."""
    *earlier, last = chain.nodes
    graph = last.graph
    x = chain.steps[0].input
    dim_order: Any
    if traceable:
        dim_order = chain.example_order()
    else:  # from the real tensor: a fake one can have other strides
        function, like = chain.layout
        with graph.inserting_before(last):
            dim_order = graph.call_function(function, (like,))
    last.op = "call_function"
    last.target = chain.op.registered if traceable else chain.op.run
    last.args = chain.op.in_order(x=x, dim_order=dim_order, **chain.arguments())
    last.kwargs = {}
    for node in reversed(earlier):
        node.replace_all_uses_with(x)  # what is left reads only the shape
        graph.erase_node(node)
