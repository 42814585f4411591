"""Which steps of a graph become one op. Where there is a doubt, a chain ends, and says why."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fastreg._arguments import dense_order, is_expanded
from fastreg._compile.calls import example, follows_graph_break, full_name, name_of
from fastreg._compile.effects import Effects, between, thread_in_place_calls, untrusted_call, users
from fastreg._compile.steps import Layout, Step, same_shape, steps_ending_at
from fastreg._ops._spec import Op
from fastreg._ops.batch_norm import BATCH_NORM
from fastreg._ops.dropout import DROPOUT

# A chain is worth an op only with one of these in it.
ANCHORS = ("batch_norm", "dropout", "drop_path")


@dataclass(frozen=True)
class Chain:
    op: Op
    steps: tuple[Step, ...]

    @property
    def stages(self) -> tuple[str, ...]:
        return tuple(stage for step in self.steps for stage in step.stages)

    @property
    def nodes(self) -> list[Node]:
        return sorted(node for step in self.steps for node in (*step.helpers, step.node))

    @property
    def layout(self) -> Layout:
        """A step whose result is laid out like its input leaves the choice to the steps before."""
        layout: Layout = (dense_order, self.steps[0].input)
        for step in self.steps:
            if step.layout and (step is self.steps[0] or step.layout[1] is not step.input):
                layout = step.layout
        return layout

    @property
    def draws(self) -> bool:
        return "dropout" in self.stages or "drop_path" in self.stages

    def is_in_order(self) -> bool:
        return self.stages == tuple(stage for stage in self.op.stages if stage in self.stages)

    def arguments(self) -> dict[str, Any]:
        """Those of the op's that the steps set."""
        return {name: value for step in self.steps for name, value in step.arguments.items()}

    def example_order(self) -> tuple[int, ...]:
        function, node = self.layout
        return tuple(function(example(node)))


class Planner:
    """Finds a graph's `chains`, and `reasons`: why each of some nodes was not fused.

    With `keeps_draws`, the graph with its chains draws what the uncompiled code draws.
    """

    def __init__(self, graph: Graph, keeps_draws: bool = False) -> None:
        thread_in_place_calls(graph)
        self._keeps_draws = keeps_draws
        self.chains: list[Chain] = []
        self.reasons: dict[Node, str] = {}
        self.steps = [step for node in graph.nodes for step in steps_ending_at(node)]
        self._effects = Effects(graph)
        self._taken: set[Node] = set()
        self._followers: dict[Node, list[Step]] = defaultdict(list)
        self._untrusted = untrusted_call(graph)
        for step in self.steps:
            self._followers[step.input].append(step)
        for step in self.steps:
            if step.node not in self._taken and step.stages != ("add",):
                self._grow(step)

    def _grow(self, first: Step) -> None:
        chain = Chain(BATCH_NORM if "batch_norm" in first.stages else DROPOUT, ())
        candidates, refused = [first], {}
        while candidates:
            step = candidates.pop(0)
            longer = Chain(chain.op, (*chain.steps, step))
            if step.node in self._taken or not longer.is_in_order():
                continue
            if doubt := self._doubt(longer):
                refused[step.node] = step, doubt
            else:
                chain, candidates, refused = longer, list(self._followers[step.node]), {}
        anchored = any(stage in ANCHORS for stage in chain.stages)
        for step, doubt in refused.values():
            if anchored or (step is first and step.stages[0] in ANCHORS):
                self.reasons.setdefault(step.node, doubt)
            elif step.stages[0] in ANCHORS:  # it may yet start a chain of its own
                self.reasons.setdefault(chain.steps[-1].node, doubt)
        if anchored:
            self.chains.append(chain)
            self._taken.update(chain.nodes)
            for node in chain.nodes:
                self.reasons.pop(node, None)

    def _doubt(self, chain: Chain) -> str | None:
        """Why the last step cannot join the others."""
        if self._untrusted:
            return f"the graph calls {full_name(self._untrusted)}"
        is_own_call = [name_of(step.node) for step in chain.steps] == [f"fastreg.{chain.op.name}"]
        if self._keeps_draws and chain.draws and not is_own_call:
            return "another pass may have to draw the same without being compiled"
        if _may_be_counted_elsewhere(chain.steps[-1]):
            return "the batch may have been counted before a graph break"
        return self._tensors(chain) or self._sharing(chain) or self._moving(chain) or _trial(chain)

    def _tensors(self, chain: Chain) -> str | None:
        step = chain.steps[-1]
        for argument in (step.input, step.node, *step.arguments.values()):
            if isinstance(argument, Node) and self._effects.tensor(argument) is None:
                return "a tensor is not a plain dense one, or is reshaped in place"
        x = example(step.input)
        if not chain.op.serves(x):
            return f"there are no kernels for {x.dtype} on {x.device.type}"
        if step.stages == ("add",):
            residual = example(step.arguments["residual"])
            if not same_shape(residual.shape, x.shape) or is_expanded(residual):
                return "the add broadcasts"
        if name_of(step.node) == "batch_norm" and not x.is_cpu and _is_permuted(chain, x):
            return "the result's layout depends on which kernel torch picks"
        return None

    def _sharing(self, chain: Chain) -> str | None:
        effects, step = self._effects, chain.steps[-1]
        inner = len(chain.steps) > 1
        if inner and (
            users(step.input, (step.node, *step.helpers)) or step.input in step.arguments.values()
        ):
            return "the value between the two steps has a second user"
        if step.target and not (inner and step.target is step.input):
            if not effects.is_private(step.target, step.node):
                return "it writes in place to a tensor that is visible elsewhere"
            if not _is_dense(example(step.target)):
                return "it writes in place to a view with gaps"
        # The backward pass recomputes a smooth activation's input from more than torch keeps.
        arguments = chain.op.defaults() | chain.arguments()
        # A chain that draws must be the same without grad mode: a program may run it both ways
        # from one generator state, as gradient caching does.
        keeps = chain.draws or torch.is_grad_enabled() or example(step.node).requires_grad
        if keeps and arguments["activation"] not in ("none", "relu", "relu6"):
            kept = [arguments["residual"]] if chain.op is BATCH_NORM else []
            kept += [chain.steps[0].input] if "bias" in chain.stages else []
            if not all(node is None or effects.stays(node, step.node) for node in kept):
                return "an input that the backward pass would need may be overwritten"
        return None

    def _moving(self, chain: Chain) -> str | None:
        """The op runs where its last step stood, so the earlier ones move past what is between."""
        effects, own = self._effects, chain.nodes
        for index, step in enumerate(chain.steps):
            start = min((step.node, *(h for h in step.helpers if step.input in h.args)))
            nodes = [node for node in between(start, own[-1]) if node not in own]
            arguments = step.arguments
            reads = effects.memory(*arguments.values(), *([step.input] if index == 0 else []))
            state = [arguments.get(name) for name in ("running_mean", "running_var", "batches")]
            writes = effects.memory(*state) if arguments.get("training") else set()
            obstacle = effects.obstacle(nodes, reads, writes)
            if arguments.get("group"):  # ranks with other graphs must keep the same order
                obstacle = obstacle or next(filter(_is_collective, nodes), None)
            if obstacle:
                return f"a call of {full_name(obstacle)} comes between"
        return None


def _may_be_counted_elsewhere(step: Step) -> bool:
    """As with `momentum=None`. A recomputation that counts a batch again must average it too."""
    arguments = step.arguments
    updates = arguments.get("training") and arguments["running_mean"] is not None
    return bool(updates) and "batches" not in arguments and follows_graph_break(step.node)


def _trial(chain: Chain) -> str | None:
    """Runs the op on the fake values, so that its own checks decide what it takes."""
    expected = example(chain.steps[-1].node)
    try:
        x = example(chain.steps[0].input)
        arguments = map_arg(chain.arguments(), example)
        with expected.fake_mode, torch.no_grad():
            result = chain.op.registered(x, **arguments, dim_order=chain.example_order())
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error).splitlines()[0]
    if result.dtype != expected.dtype:
        return f"its result is {expected.dtype}, and the fused op's would be {result.dtype}"
    return None


def _is_permuted(chain: Chain, x: Tensor) -> bool:
    return not x.permute(Chain(chain.op, chain.steps[:1]).example_order()).is_contiguous()


def _is_dense(x: Tensor) -> bool:
    return x.permute(dense_order(x)).is_contiguous()


def _is_collective(node: Node) -> bool:
    return any(step.arguments.get("group") for step in steps_ending_at(node))
