"""The torch.compile back end: it rewrites Dynamo's graph to call the fused ops."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fastreg._kernels import cache_key
from fastreg._recompute import may_have_uncompiled_twin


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
    # Imported here, since `import fastreg` would otherwise spend a second on sympy.
    from torch.fx._lazy_graph_module import _LazyGraphModule

    from fastreg._compile.rewrite import duplicate, rewrite

    options = dict(options or {})
    inductor = options.pop("inductor", mode is not None)
    if options and not inductor:
        raise ValueError(
            f"fastreg's back end has no option {next(iter(options))!r}. "
            "Inductor's options need 'inductor': True beside them"
        )
    repeatable = duplicate(graph)
    draws = rewrite(graph, traceable=inductor)
    _LazyGraphModule.force_recompile(graph)  # until then its `forward` is a slow stand-in
    fused = _compile(graph, example_inputs, mode, options) if inductor else graph.forward
    if not draws:
        return fused
    # A fused op draws another mask than torch's does. Dynamo has no guard for who calls a graph,
    # so each call chooses.
    rewrite(repeatable, traceable=False, keeps_draws=True)

    def run(*inputs: Any) -> Any:
        return repeatable.forward(*inputs) if may_have_uncompiled_twin() else fused(*inputs)

    return run


def _compile(
    graph: GraphModule, example_inputs: Sequence[Any], mode: str | None, options: dict[str, Any]
) -> Callable[..., Any]:
    from torch import _inductor

    cache_key.include_release()
    if mode is not None:
        options |= _inductor.list_mode_options(mode)
    return _inductor.compile(graph, list(example_inputs), options)  # type: ignore[no-any-return]
