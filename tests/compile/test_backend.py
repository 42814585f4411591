"""torch.compile(backend="fastreg") on small graphs: spellings, traps, and seeded random ones."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg._compile import backend as fuser
from tests.compile.replay import Replay
from tests.support import leaf, python, unchanged


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def timm_path(x, p, scale=True):
    noise = x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(1 - p)
    if scale:
        noise.div_(1 - p)
    return x * noise


def torchvision_path(x, p, rows=True):
    size = [x.shape[0] if rows else 1] + [1] * (x.ndim - 1)
    noise = torch.empty(size, dtype=x.dtype, device=x.device).bernoulli_(1 - p)
    noise.div_(1 - p)
    return x * noise


def own_norm(x, module):
    return fastreg.batch_norm(x, module.running_mean, module.running_var, training=True)


class Program(nn.Module):
    """Statements over the inputs x and r, and this module's members. The last is returned."""

    def __init__(self, source):
        super().__init__()
        self.bn, self.other = nn.BatchNorm2d(3), nn.BatchNorm2d(3)
        self.ours = fastreg.nn.BatchNorm2d(3)
        self.conv, self.relu = nn.Conv2d(3, 3, 1), nn.ReLU(inplace=True)
        self.b = nn.Parameter(torch.empty(5))
        for parameter in self.parameters():
            nn.init.normal_(parameter)
        *statements, result = source.split("; ")
        lines = ["def run(m, x, r):", *statements, f"return {result}"]
        scope = dict(globals())
        exec("\n    ".join(lines), scope)
        self.run = scope["run"]
        self.double()

    def forward(self, x, r):
        return self.run(self, x, r)


def observe(model, module, batch=4):
    """All that a caller can see of one step."""
    torch.manual_seed(1)
    leaves = [leaf(torch.randn(batch, 3, 5, 5, dtype=torch.float64) * 3) for _ in range(2)]
    inputs = [t.clone() for t in leaves]
    module.zero_grad()
    result = model(*inputs)
    tensors = [*(result if isinstance(result, tuple) else [result]), *inputs]
    storages = [t.untyped_storage().data_ptr() for t in tensors]
    seen = {
        "tensors": tensors,
        "buffers": [buffer.clone() for buffer in module.buffers()],
        "aliases": [storages.index(storage) for storage in storages],
        "strides": [t.stride() for t in tensors],
        "tracked": [t.requires_grad for t in tensors],
    }
    loss = sum((t * torch.linspace(-1, 2, t.numel()).view(t.shape)).sum() for t in tensors)
    try:
        loss.backward()
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return seen
    grads = [t.grad for t in (*leaves, *module.parameters())]
    return seen | {"grads": [torch.zeros(()) if g is None else g for g in grads]}


def fused_like_stock(source, training=True, batches=(4,), **options):
    """Checks the compiled program against the plain one, and returns its fused ops."""
    stock = Program(source).train(training)
    twin, replay = copy.deepcopy(stock), Replay()
    compiled = torch.compile(twin, backend=fuser, **options)
    for batch in batches:
        replay.calls.clear()
        with replay.recording():
            found = observe(compiled, twin, batch)
        with replay:
            expected = observe(stock, stock, batch)
        replay.assert_all_used()
        # A fused op can have a gradient where torch's has none, since it saves less.
        torch.testing.assert_close({key: found.get(key) for key in expected}, expected)
    return " | ".join(map(describe, replay.calls))


def describe(a):
    words = {
        "bn": a["op"] == "batch_norm",
        "bias": a["op"] == "dropout" and a["bias"] is not None,
        a["activation"]: a["activation"] != "none",
        "dropout": a["p"] > 0,
        "path": a["path_p"] > 0,
        "add": a["residual"] is not None,
    }
    return " ".join(word for word, present in words.items() if present)


SPELLINGS = {
    "m.bn(x)": "bn",
    "F.batch_norm(x, None, None, training=True).relu()": "bn relu",
    "torch.relu_(F.batch_norm(input=x, running_mean=None, running_var=None, training=True))": (
        "bn relu"
    ),
    "torch.batch_norm(x, None, m.bn.bias, None, None, True, 0.1, 0.1, True)": "bn",
    "y = m.relu(m.bn(x)); y = m.other(m.conv(y)); y += x; m.relu(y)": "bn relu | bn relu add",
    "y = m.bn(x); y.add_(r); y.relu_(); y": "bn relu add",
    "y = m.bn(x); s = m.other(m.conv(r)); y += s; m.relu(y)": "bn | bn relu add",
    "y = m.conv(r); y += m.bn(x); y.relu()": "bn relu add",
    "nn.functional.hardtanh(m.bn(x), 0.0, 6.0, True)": "bn relu6",
    "F.relu6(torch.add(r, m.bn(x)))": "bn relu6 add",
    "F.leaky_relu(m.bn(x), negative_slope=0.3)": "bn leaky_relu",
    "F.leaky_relu_(m.bn(x))": "bn leaky_relu",
    "F.silu(m.bn(x) + m.conv(r), inplace=True)": "bn silu add",
    "F.hardswish(m.bn(x), True)": "bn hardswish",
    "F.dropout(F.gelu(m.bn(x), approximate='tanh'), 0.3, inplace=True)": "bn gelu_tanh dropout",
    "F.dropout((timm_path(m.bn(x), 0.4) + r).relu(), 0.2)": "bn relu dropout path add",
    "y = torchvision_path(m.bn(x), 0.4); y += r; y": "bn path add",
    "r + timm_path(x, 0.4, scale=False)": "path add",
    "r + timm_path(F.dropout(x, 0.2), 0.4)": "dropout path add",
    "F.dropout(x)": "dropout",
    "F.dropout(x, 1.0)": "dropout",
    "torch.dropout(x, 0.3, train=True) + r": "dropout add",
    "r + F.dropout(F.gelu(m.conv(x) + m.b), 0.3)": "bias gelu dropout add",
    "F.dropout(m.relu(m.conv(x).flatten(2)), 0.3, True, True)": "relu dropout",
    "m.relu(m.ours(x) + r)": "bn relu add",
    "F.dropout(m.bn(x), 0.3) + r": "bn dropout",
    # A later view() relies on the layout that torch would have given.
    "(r + F.dropout(x.transpose(2, 3))).view(-1)": "dropout add",
    "m.bn(x.transpose(2, 3)).relu()": "bn relu",
    "m.ours(x.transpose(2, 3)).relu().view(-1)": "bn relu",
    "F.dropout(x.transpose(2, 3) + m.b)": "bias dropout",
    "r.transpose(2, 3) + m.bn(x)": "bn add",
    "m.bn(x.contiguous(memory_format=torch.channels_last)) + r": "bn add",
}
TRAPS = {
    # A second user.
    "y = m.bn(x); y.relu(), y": "bn",
    "y = m.bn(x); z = y * 2; m.relu(y), z": "bn",
    "y = m.bn(x); y + y": "bn",
    "y = m.bn(x); v = y[0]; m.relu(y), v": "bn",
    "y = x.relu(); F.dropout(y), y": "dropout",
    "y = m.bn(x); y.relu() + y": "bn",
    # A target that is visible elsewhere.
    "F.dropout(x, inplace=True)": "",
    "F.dropout(m.relu(x))": "dropout",
    "r += m.bn(x); r": "bn",
    "y = m.conv(x); F.dropout(y[:2], inplace=True); y": "",
    "y = m.conv(x); v = y.view(-1); F.dropout(m.relu(y)), v": "dropout",
    "F.dropout(m.conv(x)[..., ::2], inplace=True)": "",
    "F.dropout(m.relu(F.dropout(x, training=False)))": "dropout",
    "y = m.bn(x.transpose(2, 3)); F.dropout(m.relu(y.contiguous())), y": "bn | dropout",
    # Not this op's arithmetic.
    "m.bn(x) + r[:1]": "bn",
    "m.bn(x) + r[:1].expand(4, 3, 5, 5)": "bn",
    "F.dropout(x[:1]) + r": "dropout",
    "m.bn(x) + 1": "bn",
    "torch.add(m.bn(x), r, alpha=2)": "bn",
    "F.hardtanh(m.bn(x))": "bn",
    "m.bn(x).relu().relu()": "bn relu",
    "y = F.dropout(x.float()); y += r; y": "dropout",
    "torchvision_path(m.bn(x), 0.4, rows=False)": "bn",
    "n = x.new_empty(4, 1, 1, 1).bernoulli_(0.5); m.bn(x) * n, n": "bn",
    "m.bn(x) * x.new_empty(4, 1, 1, 1).bernoulli_(0.5).div_(0.7)": "bn",
    "m.bn(x) * x.new_empty(4, 3, 1, 1).bernoulli_(0.5)": "bn",
    "F.dropout(x, 0.0), F.dropout(r, training=False)": "",
    "F.dropout2d(x)": "",
    # Something between two steps.
    "y = m.bn(x); x.mul_(2); y.relu()": "bn",
    "h = m.conv(x); y = m.bn(h); h[0] = 1; y + r": "bn",
    "y = m.bn(x); s = m.bn.running_mean * 1; y.relu(), s": "bn",
    "y = m.bn(x); z = m.bn(r); y.relu(), z": "bn | bn",
    "s = m.conv(r); y = m.bn(x) + s; s.zero_(); y.relu(), s": "bn add",
    "y = m.bn(x); z = own_norm(r, m.bn); y.relu(), z": "bn | bn",
    "y = m.bn(x); torch.neg(r.detach(), out=x.detach()); y.relu()": "bn",
    "y = m.bn(x); with torch.no_grad(): z = y.relu(); z": "bn",
    "y = m.conv(x); with torch.no_grad(): F.dropout(y, inplace=True); y": "",
    "s = m.conv(r)[0]; y = F.dropout(x[:1]) + s; s.unsqueeze_(0); y, s": "dropout",
    "y = m.bn(x); z = F.softmax(r, 1).cumsum(0).float(); y.relu(), z": "bn relu",
    # These are harmless, but they are written in Python and no list says so.
    "y = m.bn(x); z = F.triplet_margin_loss(r, r * 2, r * 3); y.relu(), z": "bn",
    "y = m.bn(x); z = torch.atleast_3d(r * 2); y.relu(), z": "bn",
    # The fused op would save a tensor that is overwritten later.
    "s = m.conv(r); y = F.silu(m.bn(x) + s); s.mul_(2); y, s": "bn add",
    "F.silu(m.bn(x) + r)": "bn add",
    "h = m.conv(x); y = F.dropout(F.gelu(h + m.b)); h.zero_(); y, h": "gelu dropout",
}


@pytest.mark.parametrize("source", SPELLINGS | TRAPS)
def test_fuses_what_it_may(source):
    assert fused_like_stock(source) == (SPELLINGS | TRAPS)[source]


@pytest.mark.parametrize("source", [s for s in SPELLINGS if "path(m.bn" in s or "+ m.b)" in s])
def test_dynamic_shapes(source):
    assert fused_like_stock(source, batches=(4, 7), dynamic=True) == SPELLINGS[source]


@pytest.mark.parametrize(
    ("source", "changed"),
    [
        ("m.bn(x).relu()", "bn.bias"),
        ("F.dropout(F.gelu(m.conv(x) + m.b))", "b"),
        ("F.silu(m.bn(x) + m.whole)", "whole"),
    ],
)
def test_a_parameter_that_torch_does_not_save_may_change(source, changed):
    program, x = Program(source), leaf(torch.randn(4, 3, 5, 5, dtype=torch.float64))
    program.whole = nn.Parameter(torch.randn_like(x))
    loss = torch.compile(program, backend=fuser)(x, x).square().sum()
    expected = torch.autograd.grad(loss, x, retain_graph=True)
    program.get_parameter(changed).detach().add_(5)
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected, rtol=0, atol=0)


def test_eval_mode():
    source = "y = m.bn(x); y += m.other(r); F.dropout(m.relu(y), 0.3, m.training)"
    assert fused_like_stock(source, training=False) == "bn | bn relu add"


def test_inference_fuses_more_and_calls_no_idle_dropout():
    stock = Program(
        "y = F.dropout(F.silu(m.bn(x) + r), 0.3, m.training); y, F.dropout(x, 0)"
    ).eval()
    compiled, x = torch.compile(stock, backend=fuser), torch.randn(4, 3, 5, 5, dtype=torch.float64)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x, x), stock(x, x))
        with torch.profiler.profile() as profile:
            assert compiled(x, x)[1] is x
    names = {event.name for event in profile.events()}
    assert "fastreg::_batch_norm_forward" in names
    assert not names & {"aten::silu", "aten::dropout"}


UNARY = """m.bn({}); m.bn({}); m.other({}); m.ours({}); m.conv({}); {}.relu(); m.relu({})
F.silu({}); F.silu({}, True); F.gelu({}); F.hardtanh({}, 0, 6); {}.mul_(1.5); {} + m.b
F.dropout({}, P); F.dropout({}, P); F.dropout({}, P, True, True); F.dropout({}, P, False)
timm_path({}, P); torchvision_path({}, P); {}.transpose(2, 3); {}.contiguous(); {}[:]"""
BINARY = "{} + {}; {} + {}; {}.add_({}); {}.add_({} * 1); {} + {}[:1]; {} * {}"


def random_program(seed):
    """Mostly one chain, with earlier values used again, written to and returned."""
    draw, names, lines = random.Random(seed), ["r", "x"], []
    for k in range(draw.randint(4, 12)):
        form = draw.choice(
            (UNARY if draw.random() < 0.75 else BINARY).replace("\n", "; ").split("; ")
        )
        operands = [names[-1] if draw.random() < 0.8 else draw.choice(names), draw.choice(names)]
        operands = operands[:: draw.choice([1, -1]) if form.count("{}") == 2 else 1]
        lines.append(f"v{k} = " + form.replace("P", str(0.2 + k / 64)).format(*operands))
        names.append(f"v{k}")
    return "; ".join(
        [*lines, ", ".join([names[-1], *draw.sample(names, draw.randint(0, 2))]) + ","]
    )


def test_random_graphs(pytestconfig):
    count = 3000 if pytestconfig.getoption("hypothesis_profile") == "thorough" else 120
    ran, fusions = 0, 0
    for seed in range(count):
        source = random_program(seed)
        try:
            program = Program(source)
            observe(program, program)
        except RuntimeError:  # torch refuses to write to what it is reading
            continue
        torch.compiler.reset()
        try:
            ops = fused_like_stock(source)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {source}") from error
        ran += 1
        fusions += sum(" " in op for op in ops.split(" | "))
    assert ran > 0.9 * count
    assert fusions > 0.4 * count


def test_drop_path_as_transformers_writes_it():
    def block(x):
        noise = 0.75 + torch.rand((x.shape[0], 1), dtype=x.dtype, device=x.device)
        noise.floor_()
        return x + x.div(0.75) * noise

    y = torch.compile(block, backend=fuser)(leaf(torch.full((4000, 2), 3.0)))
    assert "fastreg" in y.grad_fn.name()
    assert y.sum(1).unique().tolist() == [6, 14]
    assert abs((y == 3).float().mean() - 0.25) < 0.04


@pytest.mark.parametrize("options", [None, {"inductor": True}], ids=["plain", "inductor"])
def test_checkpointing_recomputes_the_same_draws(options):
    def function(x):
        return checkpoint(lambda x: F.dropout(F.leaky_relu(x)) * x, x, use_reentrant=False)

    x = leaf(torch.ones(500))
    y = torch.compile(function, backend=fuser, options=options, fullgraph=True)(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * y)
    assert 0 < y.count_nonzero() < 500


def test_a_reentrant_checkpoint_around_it_repeats_the_draws():
    @torch.compile(backend=fuser, fullgraph=True)
    def function(x, r):
        y = timm_path(F.batch_norm(x, None, None, training=True), 0.5) + r
        z = F.dropout(r)
        return F.silu(y), z

    x, r = torch.randn(50, 8), leaf(torch.ones(50, 8))
    z = checkpoint(function, x, r, use_reentrant=True)[1]
    z.sum().backward()
    assert torch.equal(r.grad, z)


def test_inductor_gets_the_fused_graph():
    stock = Program("y = m.bn(m.conv(x)); y += m.other(r); m.relu(y).sin()")
    twin = copy.deepcopy(stock)
    compiled = torch.compile(twin, backend=fuser, options={"inductor": True, "size_asserts": True})
    torch.testing.assert_close(observe(compiled, twin), observe(stock, stock))
    with torch.profiler.profile() as profile:
        observe(compiled, twin)
    names = [event.name for event in profile.events()]
    assert names.count("fastreg::_batch_norm_forward") == 2
    assert names.count("fastreg::_batch_norm_backward") == 2
    assert "aten::sin" not in names


def test_forward_mode_and_double_backward():
    stock = Program("F.silu(m.bn(x))")
    compiled = torch.compile(copy.deepcopy(stock), backend=fuser)
    x = leaf(torch.randn(4, 3, 5, 5, dtype=torch.float64))
    compiled(x, x)

    def derivatives(model):
        (grad,) = torch.autograd.grad(model(x, x).square().sum(), x, create_graph=True)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.detach().cos())
            tangent = forward_ad.unpack_dual(model(dual, dual)).tangent
        return tangent, torch.autograd.grad(grad.square().sum(), x)

    torch.testing.assert_close(derivatives(compiled), derivatives(stock))


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="no option 'inducter'"):
        torch.compile(F.dropout, backend=fuser, options={"inducter": True})(torch.ones(2))


def test_the_name_is_registered_without_an_import():
    code = """if True:
        import torch
        model = torch.compile(torch.nn.Sequential(torch.nn.BatchNorm1d(2)), backend="fastreg")
        print(model(torch.randn(3, 2)).grad_fn.name())"""
    result = python("-c", code)
    assert "fastreg" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("source", "steps", "reason"),
    [
        ("y = m.bn(x); y.relu(), y", "relu", "second user"),
        ("y = x.relu(); F.dropout(y), y", "relu", "second user"),
        ("F.dropout(x, inplace=True)", "dropout", "visible elsewhere"),
        ("m.bn(x) + r[:1]", "add", "broadcasts"),
        ("y = m.bn(x); x.mul_(2); y.relu()", "relu", "mul_ comes between"),
        ("y = F.dropout(x.float()); y += r; y", "add", "torch.float32"),
        ("F.dropout(x.to('meta'))", "dropout", "no kernels for torch.float64 on meta"),
        ("F.dropout2d(x)", "dropout2d", "no fused op"),
        ("F.scaled_dot_product_attention(x, r, r)", "attention", "tiled kernel"),
    ],
)
def test_explain_gives_the_reason(source, steps, reason):
    found = fastreg.explain(Program(source), *torch.randn(2, 4, 3, 5, 5, dtype=torch.float64))
    (site,) = found.left
    assert site.steps == (steps,)
    assert reason in site.reason
    assert site.reason in str(found)


def test_explain_changes_nothing():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(nn.ReLU(True), nn.BatchNorm1d(4), nn.SiLU(), nn.Dropout())
            self.table = nn.Embedding(3, 4, max_norm=0.1)
            self.last = nn.BatchNorm1d(4, momentum=None)
            self.calls, self.seen = 0, []
            self.register_buffer("ones", torch.ones(1).expand(4))

        def forward(self, x, *, index):
            self.calls += 1
            self.seen.append(x)
            return self.last(self.first(x) * self.table(index))

    model, x = Model(), torch.randn(3, 4)
    with unchanged(x, *model.state_dict().values()):
        found = fastreg.explain(model, x, index=torch.arange(3))
    assert (model.calls, model.seen) == (0, [])
    assert found.fused[0] == ("first.1", ("batch_norm", "silu", "dropout"), None)
    assert "item()" in found.graph_breaks[0]
    with pytest.raises(TypeError, match="must be a module"):
        fastreg.explain(F.dropout, x)
    with pytest.raises(ValueError, match="lazy"):
        fastreg.explain(nn.LazyBatchNorm1d(), x)
