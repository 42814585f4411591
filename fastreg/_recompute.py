"""Calls that run twice: once for the result, and again in the backward pass, as under a checkpoint.

The second pass must draw what the first drew, and must not count a batch again.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterator
from types import CodeType
from weakref import WeakKeyDictionary

import torch
from torch import Generator
from torch.utils import checkpoint

# For each explicit generator, hashes of the states that its latest first passes drew from.
_first_draws: WeakKeyDictionary[Generator, OrderedDict[int, None]] = WeakKeyDictionary()
_REMEMBERED_DRAWS = 65536


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _in_function_forward() -> bool:
    """An autograd.Function switches forward-mode AD off too, which `no_grad` does not."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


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
    callers = _callers()  # each search goes on from where the last one stopped
    if not any(code.co_name == "unpack_hook" for code in callers):
        return True
    any(code is torch.autograd.graph._engine_run_backward.__code__ for code in callers)
    # The first pass was itself a recomputation if a Function's backward started this backward pass.
    return any(code.co_filename == torch.autograd.function.__file__ for code in callers)


def check_repeatable(generator: Generator) -> None:
    """Refuse to recompute with other draws: a checkpoint restores only the default generators."""
    if generator.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return  # its state cannot be read
    if in_backward():
        known = _first_draws.get(generator)
        if known and _is_recomputation() and _state_hash(generator) not in known:
            raise RuntimeError(
                "fastreg: a checkpoint is recomputing a call with generator=, but has not restored "
                "that generator, so the mask and the gradients would be wrong. Leave generator= "
                "out, or seed it inside the checkpointed function"
            )
    elif _in_function_forward() or torch._C._autograd._top_saved_tensors_default_hooks(False):
        known = _first_draws.setdefault(generator, OrderedDict())
        state = _state_hash(generator)
        known[state] = None
        known.move_to_end(state)
        if len(known) > _REMEMBERED_DRAWS:
            known.popitem(last=False)


def _is_recomputation() -> bool:
    """In a backward pass. The other kind of call there drops parts of a gradient."""
    return torch.is_grad_enabled() or any(
        code.co_filename == checkpoint.__file__ for code in _callers()
    )


def _state_hash(generator: Generator) -> int:
    return hash(generator.get_state().numpy().tobytes())
