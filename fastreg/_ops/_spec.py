"""The description of an op, from which each call chooses between its kernels and its reference.

An op's arguments have their names and defaults from its schema in csrc/ops, and callers pass
them by name. A record of them would take longer to build than a small kernel takes to run.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fastreg import reference
from fastreg._arguments import FLOATS, is_exporting
from fastreg._kernels import cache_key, load
from fastreg._ops import fx

Function = Callable[..., Any]
_Result = TypeVar("_Result")

_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass(frozen=True, eq=False)
class Op:
    """One op of `torch.ops.fastreg`.

    Attributes:
        name: Its name there, and in the extension module.
        reference: The same in plain PyTorch, with the same arguments. Only `run` needs it.
        backward: Its backward kernel op in plain PyTorch, for a gradient that is differentiated.
        stages: For the compile back end, the steps that it can fuse, in order. Each has the names
            of its arguments.
    """

    name: str
    reference: Function | None = None
    backward: Function | None = None
    stages: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.backward and load.extension:
            name = f"fastreg::_{self.name}_backward_reference"
            torch.library.impl(name, "CompositeImplicitAutograd", self.backward)

    @property
    def registered(self) -> Any:
        return getattr(torch.ops.fastreg, self.name)

    def defaults(self) -> dict[str, Any]:
        """Each argument, with its default. That is None for one that has to be given."""
        arguments = self.registered.default._schema.arguments
        return {argument.name: argument.default_value for argument in arguments}

    def serves(self, x: Tensor) -> bool:
        """Whether there is a kernel for x's dtype, layout and device."""
        if x.dtype not in FLOATS or x.layout is not torch.strided or x.is_nested:
            return False
        return load.has_kernel(self.name, x.device)

    def kernel_for(self, x: Tensor, *others: object) -> Function | None:
        """The native op for these arguments, or None if the reference must run.

        The reference takes what no kernel covers (other devices, sparse, nested, complex,
        subclasses) and what a C++ backward node cannot serve (torch.func, forward-mode AD, export,
        tracing).
        """
        extension = load.extension
        if extension is None or forward_ad._current_level >= 0:
            return None
        if not is_dynamo_compiling():
            # One test in C++ passes most calls. Those below take longer than a small kernel.
            kernel: Function | None = extension.routine_kernel(self.name, x, others)
            if kernel is not None:
                return kernel
        if type(x) not in _PLAIN or torch._C._are_functorch_transforms_active():
            return None
        for other in others:
            if isinstance(other, Tensor) and type(other) not in _PLAIN:
                return None
        compiling = torch.compiler.is_compiling()
        if (is_exporting() if compiling else torch._C._is_tracing()) or not self.serves(x):
            return None
        if compiling:
            cache_key.include_release()
        function: Function = self.registered if compiling else getattr(extension, self.name)
        return function

    def run(self, *arguments: Any) -> Any:
        """The op, on its kernels or else its reference. Generated code calls this, by position."""
        function = self.kernel_for(*arguments) or self.reference
        assert function
        return function(*arguments)

    def in_order(self, **arguments: Any) -> tuple[Any, ...]:
        """All arguments for `run`."""
        return tuple((self.defaults() | arguments).values())


def stand_in(function: Callable[..., _Result], x: object) -> Callable[..., _Result]:
    """What takes a public function's call when no kernel does."""
    if fx.is_traced(x):
        return partial(fx.record, function)
    found: Callable[..., _Result] = getattr(reference, function.__name__)
    return found
