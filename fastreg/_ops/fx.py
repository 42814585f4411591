"""Under torch.fx, fastreg's functions and modules are leaves, as torch's own are.

The traced model then runs the kernels, and follows `train()` and `eval()`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy


def is_traced(x: object) -> bool:
    return isinstance(x, Proxy)


def record(function: Callable[..., Any], x: Any, *arguments: Any, **keywords: Any) -> Any:
    return x.tracer.create_proxy("call_function", function, (x, *arguments), keywords)


def is_leaf(module: torch.nn.Module, x: object) -> bool:
    """Whether a call of `module` is to be recorded. The model being traced cannot call itself."""
    return isinstance(x, Proxy) and x.tracer.root is not module  # type: ignore[attr-defined]


def record_module(module: torch.nn.Module, x: Any, *others: Any) -> Tensor:
    y: Tensor = x.tracer.create_proxy(
        "call_module", x.tracer.path_of_module(module), (x, *others), {}
    )
    return y
