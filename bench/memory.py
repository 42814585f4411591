"""How much memory a call takes from torch's allocator."""

import itertools

import torch


def allocated(call, gpu=False):
    """The bytes that `call` has allocated when it returns, and at most."""
    if gpu:
        torch.cuda.reset_peak_memory_stats()
        before, _result = torch.cuda.memory_allocated(), call()
        return torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _result = call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    totals = list(itertools.accumulate(changes, initial=0))
    return totals[-1], max(totals)
