"""What each node of a graph reads and writes. Whatever is not known to be harmless is not."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from fastreg._compile.calls import example, full_name, is_in_place, name_of

Memory = set[int]  # storages

# Where the running statistics and the counter are among the arguments.
_STATISTICS = {"batch_norm": slice(1, 3), "fastreg.batch_norm": slice(1, 4)}
# These write to an argument, though neither their names nor their options say so.
_SECRET_WRITERS = ("batch_norm", "instance_norm", "embedding", "fake_quant", "rrelu")
# After these, a fake value's shape is no longer the one that earlier nodes saw.
_RESHAPERS = "as_strided resize resize_as squeeze swapaxes swapdims t transpose unsqueeze"
# These may return their input's memory though their fake results do not: some go by strides, which
# fake tensors can have wrong, and any dropout does so when it is off.
_MAY_ALIAS = ("contiguous", "flatten", "ravel", "reshape", "reshape_as")


def thread_in_place_calls(graph: Graph) -> None:
    """Make later uses of an in-place call's target use its result, which is the same tensor.

    `y.relu_(); f(y)` then reads as `f(y.relu_())`, and a second user is really a second one.
    """
    for node in graph.nodes:
        target = node.args[0] if node.args else None
        same = isinstance(example(node), Tensor) and example(node) is example(target)
        if same and name_of(node) and is_in_place(node):
            assert isinstance(target, Node)
            target.replace_all_uses_with(node, lambda user, node=node: user > node)  # type: ignore[misc]


def is_counter(node: Node) -> bool:
    """Whether this is a BatchNorm module's `num_batches_tracked.add_(1)`."""
    if (node.op, node.target, node.args[1:], node.kwargs) != ("call_method", "add_", (1,), {}):
        return False
    value = example(node)
    if not isinstance(value, Tensor) or value.dim() > 0 or value.requires_grad:
        return False
    return value.dtype == torch.int64 or value.is_floating_point()  # as Module.type() leaves it


class Effects:
    def __init__(self, graph: Graph) -> None:
        self._aliases: dict[int, int] = {}
        self._holders: dict[int, list[Node]] = defaultdict(list)
        self._inputs: Memory = set()
        self._reshaped: Memory = set()
        for node in graph.nodes:
            name = name_of(node)
            if name in _MAY_ALIAS or "dropout" in (name or ""):
                source = self.memory(*node.all_input_nodes[:1])
                self._aliases.update(zip(self.memory(node), source, strict=False))
            for storage in self.memory(node):
                self._holders[storage].append(node)
            if node.op in ("placeholder", "get_attr"):
                self._inputs |= self.memory(node)
            if name in _RESHAPERS.split() and is_in_place(node):
                self._reshaped |= self.memory(node)

    def memory(self, *arguments: Any) -> Memory:
        """The storages of the nodes among `arguments`."""
        values = tree_leaves([example(argument) for argument in arguments])
        storages = [t.untyped_storage()._cdata for t in values if is_plain(t)]
        return {self._aliases.get(storage, storage) for storage in storages}

    def tensor(self, argument: Any) -> Tensor | None:
        """A node's fake value, if that is a plain tensor whose shape can be trusted."""
        value = example(argument)
        return value if is_plain(value) and not self.memory(argument) & self._reshaped else None

    def written(self, node: Node) -> Memory | None:
        """What a node writes to. None if that is unknown, or if it may switch a mode."""
        name = name_of(node)
        if node.op in ("placeholder", "get_attr") or node.target is torch._C._log_api_usage_once:
            return set()
        if name is None or (example(node) is None and name != "setitem"):
            return None
        values = tree_leaves([example(argument) for argument in node.all_input_nodes])
        if any(isinstance(value, Tensor) and not is_plain(value) for value in values):
            return None
        if name in _STATISTICS and node.target is not torch.batch_norm and not node.kwargs:
            return self.memory(*node.args[_STATISTICS[name]])
        if "out" in node.kwargs or any(part in name for part in _SECRET_WRITERS):
            return self.memory(*node.all_input_nodes)
        if is_in_place(node):
            return self.memory(*(node.args[:1] or node.all_input_nodes))
        return set()

    def obstacle(self, nodes: Iterable[Node], reads: Memory, writes: Memory) -> Node | None:
        """The first of `nodes` that an op with these reads and writes cannot move past."""
        for node in nodes:
            written = self.written(node)
            if written is None or written & reads or self.memory(*node.all_input_nodes) & writes:
                return node
            # No guard keeps a graph's inputs from overlapping in a later call.
            if written & self._inputs and not (is_counter(node) or name_of(node) in _STATISTICS):
                return node
        return None

    def is_private(self, target: Node, writer: Node) -> bool:
        """Whether only `writer`'s result shows that it wrote to `target`."""
        storage, *_ = self.memory(target)
        earlier = [node for node in self._holders[storage] if node < writer]
        for node, follower in zip(earlier, [*earlier[1:], writer], strict=True):
            if storage in self._inputs or name_of(node) is None or users(node) != [follower]:
                return False
        # With grad mode off, the target would keep its old history.
        return all(self.written(node) is not None for node in between(earlier[0], writer))

    def stays(self, value: Node, after: Node) -> bool:
        """Whether `value` can be saved for the backward pass: nothing writes to it from here on."""
        memory = self.memory(value)
        if memory & self._inputs:
            return False
        for holder in (node for storage in memory for node in self._holders[storage]):
            for user in holder.users:
                written = self.written(user) if user > after else set()
                if written is None or written & memory:
                    return False
        return True


def users(node: Node, besides: Collection[Node] = ()) -> list[Node]:
    """Those that read a node's elements."""
    return [user for user in node.users if user not in besides and not reads_shape(user)]


def reads_shape(node: Node) -> bool:
    return node.op == "call_method" and full_name(node) in ("size", "numel", "dim")


def between(first: Node, last: Node) -> list[Node]:
    nodes = []
    while (first := first.next) < last:
        nodes.append(first)
    return nodes


def is_plain(value: Any) -> bool:
    return (
        type(value) is FakeTensor
        and value.layout is torch.strided
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )
