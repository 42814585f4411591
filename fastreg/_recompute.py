"""Calls that run twice: once for the result, and again in the backward pass, as under a checkpoint.

The second pass must draw what the first drew, and must not count a batch again.
"""

import ctypes
import inspect
from collections import OrderedDict
from collections.abc import Iterator
from itertools import dropwhile
from types import CodeType
from typing import TypeVar

import torch
from torch import Generator
from torch._C import _current_graph_task_id, _is_fwd_grad_enabled
from torch.utils import checkpoint

_Value = TypeVar("_Value")

# By address, the explicit generators that the latest first passes drew from, each with hashes of
# those states. Holding a generator keeps its address from passing to another.
_first_passes: OrderedDict[int, tuple[Generator, OrderedDict[int, None]]] = OrderedDict()
_MOST_GENERATORS = 1024
_MOST_STATES = 65536


def in_backward() -> bool:
    return _current_graph_task_id() != -1


def _in_function_forward() -> bool:
    """An autograd.Function switches forward-mode AD off too, which `no_grad` does not."""
    return not _is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _callers() -> Iterator[CodeType]:
    """From the innermost outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_code
        frame = frame.f_back


def may_have_uncompiled_twin() -> bool:
    """Whether this may be one of two passes of which only one is compiled.

    An autograd.Function runs its first pass without grad mode and its second with it, so Dynamo
    compiles each by itself, or not at all. A checkpoint that is not reentrant recomputes from its
    unpack hook with the code that its first pass ran, so the answer is the one that pass got.
    """
    if _in_function_forward():
        return True
    if not in_backward():
        return False
    if not any(code.co_name == "unpack_hook" for code in _callers()):
        return True
    # The first pass ran in a Function's backward if that is what started this backward pass.
    engine = torch.autograd.graph._engine_run_backward.__code__
    starters = dropwhile(lambda code: code is not engine, _callers())
    return any(code.co_filename == torch.autograd.function.__file__ for code in starters)


def check_repeatable(generator: Generator) -> None:
    """Refuse to recompute with other draws: a checkpoint restores only the default generators."""
    if generator.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return  # its state cannot be read
    address = generator._cdata  # type: ignore[attr-defined]
    _, states = _first_passes.get(address) or (generator, OrderedDict())
    if in_backward():
        if states and _is_recomputation() and _hash(generator) not in states:
            raise RuntimeError(
                "fastreg: a checkpoint is recomputing a call with generator=, but has not restored "
                "that generator, so the mask and the gradients would be wrong. Leave generator= "
                "out, or seed it inside the checkpointed function"
            )
    elif _in_function_forward() or torch._C._autograd._top_saved_tensors_default_hooks(False):
        _remember(states, _hash(generator), None, limit=_MOST_STATES)
        _remember(_first_passes, address, (generator, states), limit=_MOST_GENERATORS)


def _remember(latest: OrderedDict[int, _Value], key: int, value: _Value, limit: int) -> None:
    latest[key] = value
    latest.move_to_end(key)
    if len(latest) > limit:
        latest.popitem(last=False)


def _is_recomputation() -> bool:
    """In a backward pass. The other kind of call there drops parts of a gradient."""
    return torch.is_grad_enabled() or any(
        code.co_filename == checkpoint.__file__ for code in _callers()
    )


def _hash(generator: Generator) -> int:
    """Of its state, which is read without a tensor op, since a dispatch mode may be active."""
    state = generator.get_state()
    return hash(ctypes.string_at(state.data_ptr(), state.nbytes))
