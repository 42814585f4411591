"""The ways in which models spell each step that a fused op can take."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fastreg._arguments import dense_order
from fastreg._compile.calls import bind, example, full_name, is_in_place, name_of
from fastreg._compile.effects import is_counter, is_plain
from fastreg._ops.batch_norm import BATCH_NORM, torch_order
from fastreg._ops.dropout import DROPOUT

# The ops that steps are fused into.
OPS = {op.name: op for op in (BATCH_NORM, DROPOUT)}
# A function that gives a result's dimension order, and the node to call it on.
Layout = tuple[Callable[[Tensor], Sequence[int]], Node]


class Step(NamedTuple):
    stages: tuple[str, ...]
    input: Node
    node: Node  # its result
    arguments: dict[str, Any]  # of the fused op
    helpers: tuple[Node, ...] = ()  # other nodes that only it needs
    target: Node | None = None  # what it writes to, if it is in place
    layout: Layout | None = None  # if not its input's


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def steps_ending_at(node: Node) -> Iterator[Step]:
    """Each way to read `node` as the end of a step."""
    reader = _READERS.get(name_of(node) or "")
    if reader is None or not isinstance(example(node), Tensor):
        return
    target = node.args[0] if is_in_place(node) and node.args else None
    if target is None and is_in_place(node):
        target = node.kwargs.get("input")
    for step in reader(node):
        if isinstance(example(step.input), Tensor):
            yield step._replace(target=None if target in step.helpers else target)  # type: ignore[arg-type]


def _counter_before(node: Node) -> Node | None:
    """The node with which a BatchNorm module counted the batch just before this call."""
    node = node.prev
    while isinstance(example(node), torch.SymFloat):  # a dynamic graph reads `eps` in between
        node = node.prev
    return node if is_counter(node) and not node.users else None


def _batch_norm(node: Node) -> Iterator[Step]:
    names = "running_mean running_var weight bias training momentum eps"
    if node.target is torch.batch_norm:
        names = "weight bias running_mean running_var training momentum eps cudnn_enabled"
    defaults = {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5}
    if (arguments := bind(node, f"input {names}", **defaults)) is None:
        return
    x = arguments.pop("input")
    helpers: tuple[Node, ...] = ()
    arguments.pop("cudnn_enabled", None)
    if arguments["training"] and (counter := _counter_before(node)):
        arguments["batches"], helpers = counter.args[0], (counter,)
    yield Step(("batch_norm",), x, node, arguments, helpers, layout=(torch_order, x))


def _activation(node: Node) -> Iterator[Step]:
    name = name_of(node)
    options = {"hardtanh": "min_val max_val", "leaky_relu": "negative_slope", "gelu": "approximate"}
    found = bind(node, f"input {options.get(name or '', '')} inplace")
    if found is None:
        return
    if name == "hardtanh":
        name = "relu6" if (found.get("min_val"), found.get("max_val")) == (0, 6) else None
    if found.get("approximate") == "tanh":
        name = "gelu_tanh"
    slope = found.get("negative_slope", 0.01)
    if name and isinstance(slope, int | float):
        yield Step(("activation",), found["input"], node, {"activation": name, "slope": slope})


def _dropout_call(node: Node) -> tuple[Any, float] | None:
    """A dropout's input, and the probability that is in force."""
    flag = "training" if node.target is torch.nn.functional.dropout else "train"
    found = bind(node, f"input p {flag} inplace", p=0.5, training=True)
    if not found or not isinstance(found["p"], int | float) or isinstance(found[flag], Node):
        return None
    return found["input"], found["p"] if found[flag] else 0


def _dropout(node: Node) -> Iterator[Step]:
    call = _dropout_call(node)
    if call and call[1] > 0:
        yield Step(("dropout",), call[0], node, {"p": call[1]})


def passed_on(node: Node) -> Node | None:
    """The input of a dropout that is off, which returns that very tensor."""
    call = _dropout_call(node) if name_of(node) == "dropout" else None
    return call[0] if call and call[1] == 0 and is_plain(example(call[0])) else None


def _operands(node: Any, *names: str) -> list[tuple[Any, Any]]:
    """The two operands of a call of one of `names`, both ways round."""
    found = isinstance(node, Node) and name_of(node) in names and bind(node, "input other")
    if not found or len(found) != 2:
        return []
    return [(found["input"], found["other"]), (found["other"], found["input"])]


def _add(node: Node) -> Iterator[Step]:
    pairs = _operands(node, "add")
    for x, other in pairs:
        value, added = example(x), example(other)
        if not (isinstance(value, Tensor) and isinstance(added, Tensor)):
            return
        if value.dim() > 1 and same_shape(added.shape, value.shape[-1:]):
            yield Step(("bias",), x, node, {"bias": other})
        # A sum has its first operand's layout.
        yield Step(("add",), x, node, {"residual": other}, layout=(dense_order, pairs[0][0]))


def _divisor(node: Any) -> tuple[Any, float | None, tuple[Node, ...]]:
    """`node` as a quotient by a number: what is divided, the number, and the division."""
    for x, divisor in _operands(node, "div", "truediv")[:1]:
        if isinstance(divisor, int | float) and len(node.users) == 1:
            return x, divisor, (node,)
    return node, None, ()


def _coin(node: Any) -> tuple[Any, tuple[Node, ...]]:
    """The chance that each of `node`'s elements is 1 and not 0, and the nodes that draw them."""
    name = name_of(node) if isinstance(node, Node) else None
    found = name == "bernoulli" and is_in_place(node) and bind(node, "input p", p=0.5)
    if found and name_of(found["input"]) in ("empty", "new_empty"):
        return found["p"], (found["input"], node)
    if name == "floor" and len(node.args) == 1:  # floor(keep + rand(...))
        for keep, uniform in _operands(node.args[0], "add"):
            drawn = isinstance(uniform, Node) and name_of(uniform) == "rand"
            if drawn and "generator" not in uniform.kwargs:
                return keep, (uniform, node.args[0], node)
    return None, ()


def _drop_path(node: Node) -> Iterator[Step]:
    """x * (coin / keep) as in torchvision and timm, or (x / keep) * coin as in transformers."""
    for branch, factor in _operands(node, "mul"):
        coin, divisor, division = _divisor(factor)
        keep, draws = _coin(coin)
        if not isinstance(keep, int | float) or any(len(draw.users) > 1 for draw in draws):
            continue
        x = branch
        if divisor is None and _divisor(branch)[1] == keep and not is_in_place(branch):
            x, divisor, division = _divisor(branch)
        value = example(x)
        if not isinstance(value, Tensor) or value.dim() == 0 or divisor not in (None, keep):
            continue
        one_each = same_shape(example(coin).shape, [value.size(0)] + [1] * (value.dim() - 1))
        if one_each and divisor != 0 and keep < 1:
            arguments = {"path_p": 1 - keep, "scale_by_keep": divisor is not None}
            yield Step(("drop_path",), x, node, arguments, (*draws, *division))


def _own_op(node: Node) -> Iterator[Step]:
    """A call from one of fastreg's modules or functions, which may have room for more."""
    op = OPS[full_name(node)]
    defaults = op.defaults()
    found = bind(node, " ".join(defaults), **defaults)
    if found is None or found["generator"] is not None:
        return
    # Beside the op's own BatchNorm, a stage is there if its first argument is.
    stages = tuple(
        stage
        for stage, (first, *_) in op.stages.items()
        if stage == "batch_norm" or found[first] != defaults[first]
    )
    arguments = {name: found[name] for stage in stages for name in op.stages[stage]}
    x = found["x"]
    # A BatchNorm module asks for torch's layout, and everything else for its input's.
    from_module = op is BATCH_NORM and tuple(found["dim_order"]) != dense_order(example(x))
    if stages:
        yield Step(stages, x, node, arguments, layout=(torch_order, x) if from_module else None)


_READERS: dict[str, Callable[[Node], Iterator[Step]]] = {
    "batch_norm": _batch_norm,
    "dropout": _dropout,
    "add": _add,
    "mul": _drop_path,
    **{f"fastreg.{name}": _own_op for name in OPS},
    **dict.fromkeys(
        ["relu", "relu6", "hardtanh", "leaky_relu", "silu", "gelu", "hardswish"], _activation
    ),
}
