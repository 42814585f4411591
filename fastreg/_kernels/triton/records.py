"""Kernels whose parameters are records: named tuples, which may be nested.

Triton can launch a named tuple, but it then rounds the floats inside to float32, and compiles anew
for an integer that is 1 or a multiple of 16. So each field is launched as a parameter of its own,
by an entry point that is written here. For `kernel(x: Array, axis: Axis)` that is:

    def kernel(x: Array, axis_size: tl.int64, axis_stride: tl.int64, axis_LIE: tl.constexpr):
        body(x, Axis(axis_size, axis_stride, axis_LIE, END=None))

    def launch(grid, x, axis):
        entry.run(x, axis.size, axis.stride, axis.LIE, grid=grid, warmup=False)

A field of type `int` is an int64, and a `float` is a float64. Inside a kernel, pass a record on as
it is: Triton turns its `tl.constexpr` fields into tensors when it is assigned to a variable. A
record that a kernel makes for itself must not be nested: see `_ended`.
"""

import inspect
import linecache
from collections import namedtuple
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import triton
import triton.language as tl

_ANNOTATIONS = {int: "tl.int64", float: "tl.float64", tl.constexpr: "tl.constexpr"}

_SOURCE = """\
def {name}({leaves}) -> None:
    body({records})

def launch(grid, {parameters}):
    entry.run({paths}, grid=grid, warmup=False)
"""


def is_record(annotation: Any) -> bool:
    return hasattr(annotation, "_fields")


class Kernel:
    """Launched like any other: `kernel[grid](arguments)`. `jit` compiles the entry point."""

    def __init__(
        self, function: Callable[..., None], parameters: dict[str, Any], jit: Callable[..., Any]
    ) -> None:
        parts = dict(_walk(parameters))
        leaves = {path: kind for path, kind in parts.items() if not is_record(kind)}
        source = _SOURCE.format(
            name=function.__name__,
            leaves=", ".join(_declaration(path, kind) for path, kind in leaves.items()),
            records=_rebuilt(parameters),
            parameters=", ".join(parameters),
            paths=", ".join(leaves),
        )
        scope: dict[str, Any] = {t.__name__: _ended(t) for t in parts.values() if is_record(t)}
        scope |= {"__name__": function.__module__, "tl": tl, "body": triton.jit(function)}
        # Triton reads a function's source, which `inspect` looks for in this cache.
        file = f"<{function.__module__}.{function.__name__}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        exec(compile(source, file, "exec"), scope)
        self.entry = scope["entry"] = jit(scope[function.__name__])
        self._launch = scope["launch"]

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, grid)


def _walk(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted path and the type of each field, at any depth."""
    for name, kind in fields.items():
        yield prefix + name, kind
        if is_record(kind):
            yield from _walk(inspect.get_annotations(kind), f"{prefix}{name}.")


def _ended(record: Any) -> type:
    """The record with a constant as its last field, for Triton 3.6.

    That release fills in a function's arguments leaf by leaf, constants last, and works out a
    tuple's type only when one of its own leaves is set. Without this field, the constants of a
    nested record would read as None after a branch or a loop.
    """
    return namedtuple(record.__name__, [*record._fields, "END"])


def _declaration(path: str, kind: Any) -> str:
    return f"{path.replace('.', '_')}: {_ANNOTATIONS.get(kind, 'tl.tensor')}"


def _rebuilt(fields: dict[str, Any], prefix: str = "") -> str:
    """The expressions that make these fields from the entry point's parameters."""
    return ", ".join(
        f"{kind.__name__}({_rebuilt(inspect.get_annotations(kind), f'{prefix}{name}_')}, END=None)"
        if is_record(kind)
        else prefix + name
        for name, kind in fields.items()
    )
