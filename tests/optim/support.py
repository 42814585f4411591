"""What the optimizers' tests share."""

import contextlib
import copy

import torch
from hypothesis import strategies as st
from torch import nn

from tests.support import DTYPES, FORMS, unchanged

# Each is a shape, a dtype, the parameter's form and the gradient's.
tensor_lists = st.lists(
    st.tuples(
        st.lists(st.integers(0, 7), max_size=4)
        | st.sampled_from([[90, 301], [2, 20001], [9000, 3]]),
        st.sampled_from(DTYPES),
        st.sampled_from(FORMS[:-1]),
        st.sampled_from(FORMS),
    ),
    min_size=1,
    max_size=4,
)


def parameter(value, grad=None):
    param = nn.Parameter(value)
    param.grad = torch.randn_like(value) if grad is None else torch.full_like(value, grad)
    return param


def twin(param, dtype=None):
    other = nn.Parameter(param.detach().to(dtype or param.dtype, copy=True).contiguous())
    other.grad = param.grad.to(other.dtype, copy=True)
    return other


def total(optimizer, param):
    return param.detach().double() + optimizer.state.get(param, {}).get("compensation", 0)


@contextlib.contextmanager
def untouched(optimizer):
    """No weight, state or option changes."""
    before = copy.deepcopy(optimizer.state_dict())
    with unchanged(*(param for group in optimizer.param_groups for param in group["params"])):
        yield
    after = optimizer.state_dict()
    assert after["param_groups"] == before["param_groups"]
    torch.testing.assert_close(after["state"], before["state"], rtol=0, atol=0)


@torch.no_grad()
def by_hand(stock, *, l1, l1_mode, max_norm, decoupled_weight_decay=False):
    """The documented meaning of our own options, around one step of torch's optimizer."""
    (group,) = stock.param_groups
    decay, lr = group["weight_decay"], group["lr"]
    for p in group["params"]:
        if l1_mode == "penalty":
            p.grad += (-l1 if group["maximize"] else l1) * p.sign()
        if decoupled_weight_decay:
            p.mul_(1 - lr * decay)
            group["weight_decay"] = 0
    stock.step()
    group["weight_decay"] = decay
    for p in group["params"]:
        if l1_mode == "proximal":
            p.copy_(nn.functional.softshrink(p, lr * l1))
        if max_norm is not None and p.dim() > 1:
            p.renorm_(2, 0, max_norm)
