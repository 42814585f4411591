"""What the tests share: forms of input, float64 activations, and tolerances."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st
from torch import nn

import fastreg

ROOT = Path(__file__).parents[1]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
all_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])

# Each is the argument, the module that defines it, and the points where its derivative jumps.
ACTIVATIONS = [
    (None, nn.Identity(), []),
    ("relu", nn.ReLU(), [0]),
    ("relu6", nn.ReLU6(), [0, 6]),
    ("leaky_relu", nn.LeakyReLU(), [0]),
    (nn.LeakyReLU(-0.3), nn.LeakyReLU(-0.3), [0]),
    ("silu", nn.SiLU(), []),
    ("gelu", nn.GELU(), []),
    (nn.GELU("tanh"), nn.GELU("tanh"), []),
    ("hardswish", nn.Hardswish(), [-3, 3]),
]
all_activations = pytest.mark.parametrize("activation", [a[0] for a in ACTIVATIONS], ids=str)

FORMS = [
    "contiguous",
    "channels_last",
    "reversed",
    "rolled",
    "gapped",
    "sliced",
    "misaligned",
    "expanded",
]
forms = st.sampled_from(FORMS)


def in_form(x, form):
    """x's values in another memory layout. "expanded" repeats the first slice instead."""
    dims = list(range(x.dim()))
    if form == "misaligned":
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    if not dims or form == "contiguous":
        return x.contiguous()
    if form == "expanded":
        return x[:1].expand(x.shape)
    if form == "gapped":
        return x.new_empty(*x.shape, 2)[..., 0].copy_(x)
    if form == "sliced":
        return x.new_full((*x.shape[:-1], x.size(-1) + 3), 99)[..., 1:-2].copy_(x)
    order = {
        "channels_last": [0, *dims[2:], *dims[1:2]],
        "reversed": dims[::-1],
        "rolled": dims[1:] + dims[:1],
    }[form]
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def leaf(x):
    return None if x is None else x.detach().requires_grad_()


def exact(x):
    return None if x is None else x.detach().double().contiguous().requires_grad_()


def gradients(y, inputs, grad):
    found = iter(torch.autograd.grad(y, [t for t in inputs if t is not None], grad))
    return [None if t is None else next(found) for t in inputs]


class Forgets(torch.autograd.Function):
    """A copy that passes no gradient back, not even zeros."""

    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(*_):
        return None


def away_from(kinks, z):
    """False where rounding could put z on the other side of a kink."""
    safe = torch.ones_like(z, dtype=torch.bool)
    for kink in kinks:
        safe &= (z.detach() - kink).abs() > 1e-3
    return safe


def assert_close(actual, expected, scale=None, arithmetic=None, slack=0):
    """`actual` is `expected` rounded once, after a few roundings in the arithmetic type.

    `scale` is the size of the terms that went into a result; by default, of the largest result.
    """
    assert actual.shape == expected.shape
    if actual.numel() == 0:
        return
    expected = expected.detach().double()
    stored = torch.finfo(actual.dtype)
    inner = max(
        torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        for dtype in (actual.dtype, arithmetic or actual.dtype)
    )
    scale = expected.abs().max() if scale is None else scale
    allowed = stored.eps / 2 * (expected.abs() + stored.tiny) + 8 * inner * scale + slack
    excess = (actual.detach().double() - expected).abs() - allowed
    assert (excess <= 0).all(), f"over the allowed error by {excess.max():.3g} in {actual.dtype}"


def rng_state():
    device = torch.get_default_device()
    return torch.cuda.get_rng_state() if device.type == "cuda" else torch.get_rng_state()


def generator(seed):
    return torch.Generator(torch.get_default_device()).manual_seed(seed)


@contextlib.contextmanager
def unchanged(*tensors):
    """Neither these tensors nor the default generator change."""
    before, state = [t.detach().clone() for t in tensors], rng_state()
    yield
    for tensor, old in zip(tensors, before, strict=True):
        assert torch.equal(tensor, old)
    assert torch.equal(rng_state(), state)


def saved_bytes(run, ignore=()):
    """The bytes that `run` saves for backward, apart from the tensors in `ignore`."""
    sizes = []

    def pack(t):
        sizes.append(0 if any(t is other for other in ignore) else t.nbytes)
        return t

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        run()
    return sum(sizes)


def per_channel(t):
    return t.transpose(0, 1).flatten(1)


def along_channels(values, x):
    return values.view(-1, *[1] * (x.dim() - 2))


def batch_norm_definition(x, running, weight, bias, training, momentum):
    """BatchNorm from torch's pairwise sums. Its own op adds in order, and is off by many ulps."""
    rows = per_channel(x).contiguous()
    mean, variance = running
    if training:
        first = rows[:, 0].detach()
        rows = rows - first[:, None]  # exact for a constant channel
        mean = rows.mean(1)
        variance = (rows - mean[:, None]).square().mean(1)
        running[0].lerp_(first + mean.detach(), momentum)
        running[1].lerp_(variance.detach() * rows.size(1) / (rows.size(1) - 1), momentum)
    rows = (rows - mean[:, None]) / (variance[:, None] + 1e-5).sqrt()
    rows = rows if weight is None else rows * weight[:, None]
    rows = rows if bias is None else rows + bias[:, None]
    return rows.view(x.transpose(0, 1).shape).transpose(0, 1)


def split_batch_norm(parts, grads, weight=None, bias=None, running=(None,) * 3, activation="none"):
    """SyncBatchNorm's kernel calls for each of `parts`, with the collectives done by hand.

    Returns each part's output and gradients. The first part updates `running`.
    """
    ops, order = torch.ops.fastreg, list(fastreg._arguments.dense_order(parts[0]))
    epilogue = (order, activation, 0.0, 0.0, 0.0, True)
    states = [running, *[(None,) * 3] * (len(parts) - 1)]
    pairs = list(zip(parts, states, strict=True))
    rows = torch.cat([ops._batch_norm_moments(x, state[2], order) for x, state in pairs])
    shared = (None, None, weight, bias, None, None, None, rows, None, 1e-5, True, False, *epilogue)
    outputs = [ops._batch_norm_forward(x, *state, *shared) for x, state in pairs]

    def backward(op, total):
        options = (total, True, 1e-5, "", [True, True, True, False], None, *epilogue)
        return [
            op(grad, x, weight, bias, None, output[1], None, None, *options)
            for grad, x, output in zip(grads, parts, outputs, strict=True)
        ]

    sums = backward(ops._batch_norm_sums, None)
    last = backward(ops._batch_norm_backward, sum(own[0] for own in sums))
    return [(y[0], g[0], *own[1:3]) for y, g, own in zip(outputs, last, sums, strict=True)]


def python(*arguments, cwd=None, **env):
    """Runs Python with the fastreg that is under test."""
    env = {"PYTHONPATH": Path(fastreg.__file__).parents[1]} | env
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in env.items()},
        capture_output=True,
        text=True,
        check=False,
    )
