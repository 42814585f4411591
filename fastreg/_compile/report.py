"""A graph's chains and doubts, in the user's terms."""

from collections.abc import Iterator

from torch.fx import GraphModule, Node

from fastreg._compile.attention import attention_calls
from fastreg._compile.calls import full_name, name_of, place_of
from fastreg._compile.chains import ANCHORS, Planner
from fastreg._compile.explanation import Site
from fastreg._compile.rewrite import checkpoints
from fastreg._compile.steps import Step
from fastreg._ops.attention import ATTENTION


def survey(module: GraphModule) -> Iterator[Site]:
    planner = Planner(module.graph)
    sites, seen = {}, set()
    for chain in planner.chains:
        anchor = next(step.node for step in chain.steps if {*step.stages} & {*ANCHORS})
        words = tuple(word for step in chain.steps for word in _words(step))
        sites[anchor] = Site(place_of(anchor), words)
        seen.update(chain.nodes)
    for step in planner.steps:
        if step.node in planner.reasons:
            sites.setdefault(step.node, _left(step.node, _words(step), planner.reasons[step.node]))
        seen.update((step.node, *step.helpers))
    for call in attention_calls(module.graph):
        sites[call.node] = Site(place_of(call.node), ("attention",), call.reason)
    for node in module.graph.nodes:
        if name_of(node) == f"fastreg.{ATTENTION.name}":
            sites[node] = Site(place_of(node), ("attention",))
    bodies = dict(checkpoints(module))
    for node in module.graph.nodes:
        if node in sites:
            yield sites[node]
        elif node in bodies:
            yield from survey(bodies[node])
        elif node not in seen and (reason := _unknown(node)):
            yield _left(node, (full_name(node),), reason)
    for body in module.children():
        if isinstance(body, GraphModule) and body not in bodies.values():
            reason = "it is inside a branch, a loop or an autograd function"
            yield from (site._replace(reason=reason) for site in survey(body))


def _left(node: Node, words: tuple[str, ...], reason: str) -> Site:
    return Site(place_of(node), words, reason)


def _words(step: Step) -> tuple[str, ...]:
    return tuple(step.arguments[s] if s == "activation" else s for s in step.stages)


def _unknown(node: Node) -> str | None:
    """For a call that is no step, but that a user may expect to be."""
    name = name_of(node) or ""
    if name == "bernoulli":
        return "it is not drop path's one draw for each sample"
    if name != "dropout" and ("dropout" in name or "batch_norm" in name):
        return "no fused op takes this form"
    return None
