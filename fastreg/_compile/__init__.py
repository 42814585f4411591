"""The torch.compile back end: it rewrites Dynamo's graph to call the fused ops."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fastreg._compile.rewrite import rewrite


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="fastreg")` calls.

    `options={"inductor": True}` hands the new graph on to Inductor, with any other options. So
    does a `mode`, since modes are Inductor's.
    """
    options = dict(options or {})
    inductor = options.pop("inductor", mode is not None)
    if options and not inductor:
        raise ValueError(
            f"fastreg's back end has no option {next(iter(options))!r}. "
            "Inductor's options need 'inductor': True beside them"
        )
    rewrite(graph, traceable=inductor)
    if not inductor:
        return graph.forward
    from torch import _inductor

    if mode is not None:
        options |= _inductor.list_mode_options(mode)
    return _inductor.compile(graph, list(example_inputs), options)  # type: ignore[no-any-return]
