"""The back end puts the fused attention wherever torch would take its slow path."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as stock
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg._compile import backend as fuser
from tests.compile.replay import Replay
from tests.support import leaf

RARE = 1e-9  # a dropout that draws, and in these tests drops nothing


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Call(nn.Module):
    def __init__(self, function, module=None):
        super().__init__()
        self.function, self.module = function, module

    def forward(self, *inputs):
        return self.function(self.module, *inputs) if self.module else self.function(*inputs)


def observe(model, module, inputs):
    torch.manual_seed(1)
    leaves = [leaf(t) for t in inputs]
    out = model(*leaves)
    sources = [*leaves, *module.parameters()]
    grad = torch.linspace(-1, 2, out.numel(), dtype=out.dtype).view(out.shape)
    return out, out.stride(), torch.autograd.grad(out, sources, grad, materialize_grads=True)


def reasons_like_stock(model, *shapes, **options):
    """Checks the compiled model against the plain one, and returns what `explain` left, and why."""
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    twin, replay = copy.deepcopy(model.double()), Replay()
    with replay.recording():
        found = observe(torch.compile(twin, backend=fuser, fullgraph=True, **options), twin, inputs)
    with replay:
        torch.testing.assert_close(found, observe(model, model, inputs))
    explained = fastreg.explain(model, *map(leaf, inputs))
    assert sum(site.steps == ("attention",) for site in explained.fused) == len(replay.attentions)
    left = [site.reason for site in explained.left if site.steps == ("attention",)]
    assert bool(left) != bool(replay.attentions)
    return " ".join(left)


def overwrites(q, k):
    k = k * 2
    out = stock(q, k, q, dropout_p=0.3)
    k.zero_()
    return out


FUNCTIONS = {
    "dropout": (lambda q, k: stock(q, k, k, None, 0.3), ""),
    "keywords": (lambda q, k: stock(key=k, query=q, value=k, dropout_p=0.3, scale=0.2), ""),
    "causal": (lambda q, k: stock(q.mT, k.mT, k.mT, dropout_p=0.3, is_causal=True), ""),
    "groups": (lambda q, k: stock(q, k[:, :2], k[:, 2:], dropout_p=0.3, enable_gqa=True), ""),
    "learned mask": (lambda q, k: stock(q, k, k, k[0, :, :, :5]), ""),
    "three dimensions": (lambda q, k: stock(q[0], k[0], k[0]), ""),
    "narrow values": (lambda q, k: stock(q, k, k[..., :3]), ""),
    "changed in place": (lambda q, k: stock(q, k, k, dropout_p=0.3).mul_(2).view(8, -1), ""),
    "no dropout": (lambda q, k: stock(q, k, k), "tiled kernel"),
    "overwritten": (overwrites, "is overwritten"),
}


@pytest.mark.parametrize(("function", "reason"), FUNCTIONS.values(), ids=list(FUNCTIONS))
def test_the_function(function, reason):
    found = reasons_like_stock(Call(function), (2, 4, 5, 8), (2, 4, 5, 8))
    assert reason in found
    assert bool(found) == bool(reason)


def test_dynamic_shapes():
    model = Call(lambda q, k: stock(q, k, k, dropout_p=0.3, scale=q.size(-1) ** -0.5))
    assert not reasons_like_stock(model, (2, 4, 5, 8), (2, 4, 7, 8), dynamic=True)


PADDING = torch.arange(5) >= torch.tensor([[5], [3], [4]])
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)
# The module's options, and the call's.
MODULES = {
    "plain": ({}, {}),
    "sequence first": ({"batch_first": False}, {}),
    "padding": ({}, {"key_padding_mask": PADDING}),
    "bool mask": ({}, {"attn_mask": FUTURE, "key_padding_mask": PADDING}),
    "float mask": ({}, {"attn_mask": torch.linspace(-2, 2, 150).view(6, 5, 5).double()}),
    "causal": ({}, {"attn_mask": FUTURE, "is_causal": True}),
    "wrong causal hint": ({}, {"attn_mask": FUTURE.T, "is_causal": True}),
    "extra keys": ({"add_bias_kv": True, "add_zero_attn": True}, {"key_padding_mask": PADDING}),
    "kdim": ({"kdim": 6, "vdim": 6}, {}),
}


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(("made", "called"), MODULES.values(), ids=list(MODULES))
def test_multihead_attention(made, called, need_weights):
    # With its weights torch draws a mask of another shape, which is not replayed.
    module = nn.MultiheadAttention(
        8, 2, RARE if need_weights else 0.3, **{"batch_first": True} | made
    )
    model = Call(lambda m, q, k: m(q, k, k, need_weights=need_weights, **called)[0], module)
    assert not reasons_like_stock(model, (3, 5, 8), (3, 5, module.kdim))


def test_multihead_attention_is_left_if_its_weights_are_used_or_it_drops_nothing():
    module = nn.MultiheadAttention(8, 2, RARE)
    assert (
        reasons_like_stock(Call(lambda m, x: m(x, x, x)[1], module), (5, 3, 8))
        == "its weights are used"
    )
    model = Call(lambda m, x: m(x, x, x)[0], module).eval()
    assert reasons_like_stock(model, (5, 3, 8)) == "it drops nothing"


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_a_checkpoint_recomputes_the_same_mask(inside, reentrant):
    def attend(value):
        zeros = torch.zeros(1, 1, 40, 40)
        return stock(zeros, zeros, value, dropout_p=0.5)

    inner = attend if inside else torch.compile(attend, backend=fuser)
    model = Call(lambda value: checkpoint(inner, value, use_reentrant=reentrant))
    value = leaf(torch.eye(40)[None, None])
    out = (torch.compile(model, backend=fuser) if inside else model)(value)
    out.backward(value.detach())
    torch.testing.assert_close(value.grad, out.mT)


@pytest.mark.parametrize(
    ("autocast", "inductor"),
    [(False, False), (True, False), pytest.param(True, True, marks=pytest.mark.ci)],
)
def test_a_transformer_layer_runs_on_the_kernel(autocast, inductor):
    layer = nn.TransformerDecoderLayer(16, 2, 8, RARE, batch_first=True)
    compiled = torch.compile(layer, backend=fuser, options={"inductor": inductor}, fullgraph=True)
    inputs = [torch.randn(3, length, 16) for length in (4, 5)]
    with torch.autocast("cpu", enabled=autocast):
        expected = observe(layer, layer, inputs)
        observe(compiled, layer, inputs)
        with torch.profiler.profile() as profile:
            found = observe(compiled, layer, inputs)
    names = [event.name for event in profile.events()]
    assert names.count("fastreg::_scaled_dot_product_attention_backward") == 2
    for ours, theirs in zip((found[0], *found[2]), (expected[0], *expected[2]), strict=True):
        assert (ours - theirs).norm() < (0.05 if autocast else 1e-5) * theirs.norm()
