"""What each node of a graph reads and writes. Whatever is not known to be harmless is not."""

import inspect
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from fastreg._compile.calls import by_name, example, full_name, is_in_place, name_of, schemas_of

Memory = set[int]  # storages

# These write only to running statistics, which are taken to overlap no other input.
_BATCH_NORMS = ("batch_norm", "fastreg.batch_norm")
# Calls with one of these in their names may write to an argument, though no schema says so.
_SECRET_WRITERS = ("batch_norm", "instance_norm", "embedding", "fake_quant", "rrelu")
# Calls that have no schema, and write to nothing unless they are asked to work in place: Python's
# operators, tensor methods, and the functions that torch writes in Python.
_PURE = """
    abs add and eq floordiv ge getitem gt invert le lshift lt matmul mod mul ne neg not or pos pow
    rshift setitem sub truediv xor sym_float sym_int sym_max sym_min sym_not
    bfloat16 bool byte char double float half int long ndimension nelement short type
    broadcast_tensors cdist einsum meshgrid norm split tensordot
    celu elu glu hardsigmoid hardswish hardtanh leaky_relu log_softmax mish relu relu6 selu sigmoid
    silu softmax softmin softsign tanh tanhshrink threshold
    alpha_dropout dropout dropout1d dropout2d dropout3d feature_alpha_dropout
    group_norm layer_norm local_response_norm normalize rms_norm
    adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d lp_pool1d lp_pool2d max_pool1d max_pool2d max_pool3d
    affine_grid fold grid_sample interpolate multi_head_attention_forward pad unfold
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy huber_loss kl_div l1_loss
    mse_loss nll_loss smooth_l1_loss
"""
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


def untrusted_call(graph: Graph) -> Node | None:
    """A call after which fake values mislead: it swaps a tensor's memory, or brings tangents."""
    calls = (node for node in graph.nodes if full_name(node) in ("set_", "_enter_dual_level"))
    return next(calls, None)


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
        arguments = _written_arguments(node, name)
        return None if arguments is None else self.memory(*tree_leaves(arguments))

    def obstacle(self, nodes: Iterable[Node], reads: Memory, writes: Memory) -> Node | None:
        """The first of `nodes` that an op with these reads and writes cannot move past."""
        for node in nodes:
            written = self.written(node)
            if written is None or written & reads or self.memory(*node.all_input_nodes) & writes:
                return node
            # No guard keeps a graph's inputs from overlapping in a later call.
            if written & self._inputs and not (is_counter(node) or name_of(node) in _BATCH_NORMS):
                return node
        return None

    def is_private(self, target: Node, writer: Node) -> bool:
        """Whether only `writer`'s result shows that it wrote to `target`."""
        storage, *_ = self.memory(target)
        earlier = [node for node in self._holders[storage] if node < writer]
        for node, follower in zip(earlier, [*earlier[1:], writer], strict=True):
            if storage in self._inputs or self.written(node) is None or users(node) != [follower]:
                return False
        # With grad mode off, the target would keep its old history.
        return all(self.written(node) is not None for node in between(earlier[0], writer))

    def is_written_after(self, value: Node | None, after: Node) -> bool:
        """Whether a later call in the graph is known to write to `value`."""
        memory = self.memory(value)
        later = (
            user for storage in memory for node in self._holders[storage] for user in node.users
        )
        return any(user > after and (self.written(user) or set()) & memory for user in later)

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


def _written_arguments(node: Node, name: str) -> list[Any] | None:
    """The arguments that a call may write to. None unless a schema or a list vouches for it."""
    if node.target is torch.nn.functional.batch_norm:
        given = by_name(node, inspect.signature(node.target).parameters)
        return [given["running_mean"], given["running_var"]]
    is_secret = not name.startswith("fastreg.") and any(part in name for part in _SECRET_WRITERS)
    if is_secret or "out" in node.kwargs:
        return list(node.all_input_nodes)
    schemas = schemas_of(node)
    if not schemas and name not in _PURE.split():
        return None
    written = list(node.args[:1] or node.all_input_nodes) if is_in_place(node) else []
    for schema in schemas:
        given = by_name(node, (argument.name for argument in schema.arguments))
        # An overload's outputs come only through `out`, and torch's `input` is a schema's `self`.
        given.setdefault("self", given.get("input"))
        written += [given.get(a.name) for a in schema.arguments if a.is_write and not a.is_out]
    return written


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
