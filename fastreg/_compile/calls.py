"""Reading a node: what it calls, with which arguments, and what Dynamo knows of its value."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_scalar

# Functions from elsewhere can do anything, whatever their names.
_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator")
_AUGMENTED = "iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift"
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example(argument: Any) -> Any:
    """The fake value of a node, as it is at the end of the graph."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else None


def full_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def name_of(node: Node) -> str | None:
    """The name of the torch function, tensor method or operator called, with no in-place mark.

    fastreg's own ops have their prefix. Anything else has no name.
    """
    name = full_name(node)
    if node.op == "call_function":
        module = getattr(node.target, "__module__", None)
        if module == "torch._ops.fastreg":
            return f"fastreg.{name}"
        if module not in _MODULES:
            return None
    elif node.op != "call_method":
        return None
    if name.startswith("_"):
        return None
    return name[1:] if name in _AUGMENTED.split() else name.removesuffix("_")


def is_in_place(node: Node) -> bool:
    """Whether a node with a name writes to its first argument."""
    name = full_name(node)
    if name in (*_AUGMENTED.split(), "setitem"):
        return True
    if inspect.isfunction(node.target):
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        return name.endswith("_") or bool(bound.arguments.get("inplace"))
    return name.endswith("_") and name not in ("and_", "or_", "not_", "is_")


def schemas_of(node: Node) -> list[torch.FunctionSchema]:
    """The schemas of all overloads of the op that a node with a name calls.

    An operator has none. Nor has a function that is written in Python: it may do more than the op
    of the same name, as `embedding` does.
    """
    module = getattr(node.target, "__module__", None)
    if module == "torch._ops.fastreg":
        return torch._C._jit_get_schemas_for_operator(f"fastreg::{full_name(node).split('.')[0]}")
    is_native = inspect.isbuiltin(node.target) and module != "_operator"
    if node.op == "call_method" or is_native:
        return torch._C._jit_get_schemas_for_operator(f"aten::{full_name(node)}")
    return []


def by_name(node: Node, parameters: Iterable[str]) -> dict[str, Any]:
    """The arguments that a node passes, whether by position or by keyword."""
    return dict(zip(parameters, node.args, strict=False)) | dict(node.kwargs)


def bind(node: Node, names: str, **defaults: Any) -> dict[str, Any] | None:
    """A node's arguments by name, or None if it has any others. Symbolic numbers become plain."""
    parameters = names.split()
    if len(node.args) > len(parameters) or not node.kwargs.keys() <= set(parameters):
        return None
    arguments = defaults | by_name(node, parameters)
    for name, argument in arguments.items():
        if isinstance(value := example(argument), _SYMBOLIC):
            if free_unbacked_symbols(value):
                return None
            arguments[name] = guard_scalar(value)
    return arguments


def follows_graph_break(node: Node) -> bool:
    """Whether the function that made the call began in another graph."""
    functions = re.findall(r", line \d+, in (\w+)", node.meta.get("stack_trace") or "")
    return bool(functions) and functions[-1].startswith("torch_dynamo_resume_in")


def place_of(node: Node) -> str:
    """The module that made the call, or else the line."""
    for path, _ in reversed(node.meta.get("nn_module_stack", {}).values()):
        words = re.findall(r"\w+", path.partition("]")[2])
        if parts := [word for word in words if word not in ("_modules", "__dict__")]:
            return ".".join(parts)
    frames = re.findall(
        r'File "(?:[^"]*/)?([^"]*)", line (\d+)', node.meta.get("stack_trace") or ""
    )
    return ":".join(frames[-1]) if frames else node.name
