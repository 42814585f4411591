"""Attention on a CPU, against torch's plain form in float64."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg import scaled_dot_product_attention as attention
from tests.support import (
    DTYPES,
    all_dtypes,
    assert_close,
    exact,
    forms,
    generator,
    in_form,
    leaf,
    saved_bytes,
    unchanged,
)

pytestmark = pytest.mark.usefixtures("cpu_backend")

stock = functional.scaled_dot_product_attention


def factors(shape, p):
    """What the dropout of `generator(1)` multiplies weights of this shape by."""
    *batch, queries, keys = shape
    zeros = torch.zeros(*batch, queries, 1), torch.zeros(keys, 1)
    kept = attention(*zeros, torch.eye(keys), dropout_p=p, generator=generator(1)) != 0
    return kept.double() / (1 - p)


def oracle(query, key, value, mask, p=0, **options):
    """The result, and the dropped weights, which torch shows when the values are an identity."""
    shape = stock(query, key, value, enable_gqa=options["enable_gqa"]).shape
    query = query.expand(*shape[:-1], -1)
    identity = torch.eye(key.size(-2), dtype=key.dtype).expand(*key.shape[:-1], -1)
    with sdpa_kernel(SDPBackend.MATH):
        weights = stock(query, key, identity, mask, **options)
    weights = weights * factors(weights.shape, p)
    if options["enable_gqa"]:
        value = value.repeat_interleave(query.size(-3) // value.size(-3), -3)
    return weights @ value, weights.detach()


def check(
    query, key, value, mask=None, p=0, causal=False, scale=None, gqa=False, form="contiguous"
):
    """Compares the result and every gradient with the oracle's."""
    learned = mask is not None and mask.is_floating_point()
    inputs = [leaf(t) for t in (query, key, value, *[mask] * learned)]
    wide = [exact(t) for t in inputs]
    options = {"is_causal": causal, "scale": scale, "enable_gqa": gqa}
    expected, weights = oracle(*wide, *[mask] * (not learned), p, **options)
    grad = in_form(torch.randn(expected.shape).to(query.dtype), form)
    with unchanged(*inputs, grad):
        out = attention(*inputs, *[mask] * (not learned), p, **options, generator=generator(1))
        found = out, *torch.autograd.grad(out, inputs, grad)
    wanted = expected, *torch.autograd.grad(expected, wide, grad.double())

    # The sizes of the terms of each sum. A 16-bit weight or share of a sum is rounded once.
    q, k, v, g = (t.detach().double().abs().max() for t in (query, key, value, grad))
    scale = abs(query.size(-1) ** -0.5 if scale is None else scale)
    rows, columns = (max(weights.sum(dim).max(), 1) for dim in (-1, -2))
    score_grad = g * v * value.size(-1) ** 0.5 / (1 - p)
    terms = [rows * v, scale * score_grad * k, scale * score_grad * q * columns, columns * g]
    terms.append(score_grad * columns)
    # The rounding of a score passes through `exp`.
    steepness = 1 + scale * q * k * query.size(-1) ** 0.5 / 8
    rounding = torch.finfo(query.dtype).eps / 4 if query.dtype.itemsize == 2 else 0
    for actual, target, size, source in zip(found, wanted, terms, [out, *inputs], strict=False):
        assert actual.dtype == source.dtype
        shares = math.sqrt(weights.shape[:-2].numel() / source.shape[:-2].numel())
        slack = rounding * size * shares
        assert_close(actual, target, size * shares * steepness, query.dtype, slack)


def random_mask(kind, shape, dtype):
    if kind == "bool":
        return torch.rand(shape) < 0.7
    if kind == "padding":
        return torch.arange(shape[-1]) <= torch.randint(shape[-1], (*shape[:-1], 1))
    mask = torch.randn(shape).masked_fill(torch.rand(shape) < 0.2, -math.inf)
    return mask.to(dtype if kind == "own" else torch.float32)


lengths = st.integers(1, 8) | st.integers(9, 40) | st.sampled_from([64, 65, 128, 129, 150, 270])
head_sizes = st.sampled_from([1, 5, 16, 24, 32, 67])


@given(
    batch=st.lists(st.integers(1, 3), max_size=3),
    lengths=st.tuples(lengths, lengths),
    sizes=st.tuples(head_sizes, st.none() | head_sizes),
    dtype=st.sampled_from(DTYPES),
    p=st.sampled_from([0, 0.3]),
    kind=st.sampled_from([None, "causal", "bool", "padding", "own", "float32"]),
    scale=st.sampled_from([None, None, 0.3]),
    sharing=st.sampled_from([None, None, "groups", "broadcast"]),
    layouts=st.lists(forms, min_size=5, max_size=5),
    random=st.randoms(),
)
def test_matches_float64(batch, lengths, sizes, dtype, p, kind, scale, sharing, layouts, random):
    def some_ones(shape):
        return [random.choice([1, size]) for size in shape][random.randint(0, len(shape)) // 2 :]

    batch = batch[:2] if max(lengths) > 100 else batch
    batches = [batch] * 3
    gqa = sharing == "groups" and bool(batch)
    if gqa:
        batch = [*batch[:-1], 2 * batch[-1]]
        batches = [batch, batches[1], random.choice([batches[2], batches[2], batch])]
    elif sharing:
        batches = [some_ones(batch) for _ in range(3)]
        batch = torch.broadcast_shapes(*batches)
    queries, keys = lengths
    matrices = (queries, sizes[0]), (keys, sizes[0]), (keys, sizes[1] or sizes[0])
    inputs = [
        in_form(torch.randn(*lead, *matrix).to(dtype), form)
        for lead, matrix, form in zip(batches, matrices, layouts, strict=False)
    ]
    mask = None
    if kind not in (None, "causal"):
        mask = in_form(random_mask(kind, some_ones([*batch, *lengths]), dtype), layouts[3])
    check(*inputs, mask, p, kind == "causal", scale, gqa, layouts[4])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["causal", "window", "bias", "key bias"])
def test_long_heads_that_threads_share(kind, dtype):
    query, key, value = (torch.randn(heads, 600, 16).to(dtype) for heads in (2, 1, 1))
    distance = torch.arange(600)[:, None] - torch.arange(600)
    masks = {
        "window": (distance >= 0) & (distance < 100),
        "bias": torch.randn(600, 600),
        "key bias": torch.randn(1, 600),
    }
    check(query, key, value, masks.get(kind), p=0.1, causal=kind == "causal", gqa=True)


@all_dtypes
@pytest.mark.parametrize(("heads", "queries"), [(1, 1), (8, 1), (2, 3)])
def test_decoding_with_a_long_cache(heads, queries, dtype):
    query, key, value = (
        torch.randn(2, *shape).to(dtype)
        for shape in ((heads, queries, 43), (1, 300, 43), (1, 300, 72))
    )
    mask = torch.arange(300) < torch.tensor([300, 140]).view(2, 1, 1, 1)
    check(query, key, value, mask, p=0.1, gqa=True)


@pytest.mark.parametrize("shape", [(1, 1, 700, 24), (3, 5, 130, 16)], ids=str)
@pytest.mark.parametrize("mask_rows", [None, 1, -1])
def test_any_thread_count_gives_the_same_bits(shape, mask_rows, threads, cpu_backend):
    if cpu_backend == "reference":
        pytest.skip("torch's own sums depend on the thread count")
    inputs = [leaf(torch.randn(shape)) for _ in range(3)]
    if mask_rows:
        inputs.append(leaf(torch.randn(*shape[:-1], shape[-2])[..., :mask_rows, :]))
        inputs[0] = leaf(inputs[0][..., : shape[-2] - 1, :])
    results = []
    for count in 1, 2, 5:
        threads(count)
        out = attention(*inputs, dropout_p=0.2, is_causal=not mask_rows, generator=generator(1))
        results.append([out, *torch.autograd.grad(out, inputs, out.detach())])
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other))


def test_the_dropout_is_the_dropout_kernels(cpu_backend):
    """So it is the same in every instruction set: see test_masks.py."""
    if cpu_backend == "reference":
        pytest.skip("its masks have other bits")
    expected = fastreg.dropout(torch.ones(2, 3, 70, 304), 0.5, generator=generator(1))
    assert torch.equal(factors([2, 3, 70, 301], 0.5), expected[..., :301].double())


def test_an_identity_shows_the_dropped_weights():
    query, key, value = torch.randn(130, 8), torch.randn(130, 8), leaf(torch.eye(130))
    out = attention(query, key, value, dropout_p=0.3, is_causal=True)
    weights = stock(query, key, value.detach(), is_causal=True)
    torch.testing.assert_close(out, weights / 0.7 * (out != 0))
    assert abs((out != 0).sum() / (weights != 0).sum() - 0.7) < 0.03
    grad = torch.randn(130, 130)
    torch.testing.assert_close(torch.autograd.grad(out, value, grad)[0], out.T @ grad)


@pytest.mark.parametrize("compiled", [False, True])
def test_calls_heads_and_rows_have_unrelated_masks(compiled):
    def twice(zeros, identity):
        return torch.stack([attention(zeros, zeros, identity, dropout_p=0.5) for _ in range(2)])

    torch.compiler.reset()
    twice = torch.compile(twice, backend="aot_eager", fullgraph=True) if compiled else twice
    rows = (twice(torch.zeros(3, 256, 1), torch.eye(256)) != 0).flatten(0, -2) * 2.0 - 1
    assert (rows @ rows.T).triu(1).abs().max() < 6.5 * 16


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_mask(reentrant):
    zeros, value = torch.zeros(40, 1), leaf(torch.eye(40))
    out = checkpoint(
        lambda v: attention(zeros, zeros, v, None, 0.5), value, use_reentrant=reentrant
    )
    out.backward(torch.eye(40))
    torch.testing.assert_close(value.grad, out.T)


@pytest.mark.parametrize("keys", [3, 300])
@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("hidden", [False, -math.inf])
def test_a_row_that_sees_no_key_gives_zeros(hidden, queries, keys):
    inputs = [leaf(torch.randn(length, 4)) for length in (queries, keys, keys)]
    mask = torch.ones(queries, keys, dtype=type(hidden) if hidden is False else None)
    mask[0] = hidden
    out = attention(*inputs, mask, 0.1)
    for t in out[0], *torch.autograd.grad(out[0].sum(), inputs):
        assert torch.equal(t, torch.zeros_like(t))


@all_dtypes
def test_a_row_of_the_least_number_is_uniform(dtype):
    query, key, value = (leaf(torch.tensor(v, dtype=dtype)[:, None]) for v in ([1], [0, 1], [1, 3]))
    least = torch.finfo(dtype if dtype != torch.float16 else torch.float32).min
    mask = torch.full((1, 2), least, dtype=dtype if dtype != torch.float16 else torch.float32)
    out = attention(query, key, value, mask)
    assert out.item() == 2
    assert torch.autograd.grad(out, value)[0].flatten().tolist() == [0.5, 0.5]


@pytest.mark.parametrize("as_bool", [False, True])
def test_only_the_last_of_many_keys_is_seen(as_bool):
    query, key, value = torch.randn(2, 8), torch.randn(600, 8), torch.randn(600, 8)
    shown = torch.arange(600) == 599
    assert torch.equal(
        attention(query, key, value, shown if as_bool else shown.log())[1], value[-1]
    )


@pytest.mark.parametrize(("queries", "keys", "means"), [(2, 3, [1, 1.5]), (3, 2, [1, 1.5, 1.5])])
def test_causal_starts_at_the_top_left(queries, keys, means):
    value = torch.arange(1.0, keys + 1)[:, None]
    out = attention(torch.zeros(queries, 1), torch.zeros(keys, 1), value, is_causal=True)
    assert out.flatten().tolist() == means


@pytest.mark.parametrize("scale", [0.0, -0.7])
def test_causal_with_a_scale_that_is_not_positive(scale):
    check(*torch.randn(3, 2, 2, 20, 8), causal=True, scale=scale)


@pytest.mark.parametrize("keys", [2, 16, 140])
def test_a_nan_query_gives_nan_in_its_own_row(keys):
    query = torch.randn(1, 1, 3, 8)
    query[..., 1, 5] = math.nan
    out = attention(query, *torch.randn(2, 1, 1, keys, 8))
    assert out.isnan().sum(-1).flatten().tolist() == [0, 8, 0]


def test_grouped_heads_repeat_in_place():
    value = torch.tensor([5.0, 7.0]).view(2, 1, 1)
    out = attention(torch.ones(4, 1, 1), torch.ones(2, 1, 1), value, enable_gqa=True)
    assert out.flatten().tolist() == [5, 5, 7, 7]


def test_no_dropout_draws_nothing_and_all_dropout_gives_zeros():
    inputs = [leaf(t) for t in torch.randn(3, 2, 5, 4)]
    with unchanged():
        attention(*inputs)
    out = attention(*inputs, dropout_p=1)
    for t in out, *torch.autograd.grad(out.sum(), inputs):
        assert torch.equal(t, torch.zeros_like(t))


@pytest.mark.parametrize("empty", range(6))
def test_a_size_of_zero(empty):
    b, h, queries, keys, size, value_size = (0 if k == empty else 2 + k for k in range(6))
    matrices = (queries, size), (keys, size), (keys, value_size), (1, keys)
    inputs = [leaf(torch.randn(b, h, *matrix)) for matrix in matrices]
    out = attention(*inputs)
    expected = inputs[3].softmax(-1).expand(b, h, queries, keys) @ inputs[2] + 0 * inputs[0].sum()
    torch.testing.assert_close(out, expected)
    found, wanted = (
        torch.autograd.grad(t.sum(), inputs, materialize_grads=True) for t in (out, expected)
    )
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_torchs_dtypes(dtype):
    query, key, value = torch.randn(3, 2, 5, 8)
    inputs = [leaf(query), leaf(key.bfloat16()), leaf(value.half()), leaf(torch.randn(5, 5).half())]
    with torch.autocast("cpu", dtype):
        out, expected = attention(*inputs), stock(*inputs)
        assert attention(*(t.double() for t in inputs)).dtype == torch.float64
    torch.testing.assert_close(out, expected, atol=4 * torch.finfo(dtype).eps, rtol=0)
    grads = torch.autograd.grad(out.sum(), inputs)
    assert [grad.dtype for grad in grads] == [t.dtype for t in inputs]


def test_float16_scores_do_not_overflow():
    x = leaf(torch.full((2, 40, 64), 300.0).half())
    out = attention(x, x, x)
    assert torch.equal(out, x)
    assert torch.autograd.grad(out.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("p", [0, 0.1])
def test_the_result_has_torchs_layout_and_may_be_changed(p, cpu_backend):
    projected = leaf(torch.randn(2, 5, 3, 4, 8))
    heads = projected.permute(2, 0, 3, 1, 4)
    out = attention(*heads, dropout_p=p)
    assert cpu_backend == "reference" or out.stride() == stock(*heads, dropout_p=p).stride()
    out.mul_(0).sum().backward()
    assert not projected.grad.any()


def test_what_only_torch_knows_goes_to_torch():
    query, key = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8)
    bias = causal_lower_right(3, 5)
    assert torch.equal(attention(query, key, key, bias), stock(query, key, key, bias))
    rows = [torch.randn(length, 2, 8) for length in (3, 5)]
    nested = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    found, wanted = (f(nested, nested, nested).unbind() for f in (attention, stock))
    torch.testing.assert_close(found, wanted)


def test_export_and_fx_record_one_call():
    class Model(torch.nn.Module):
        def forward(self, x):
            return attention(x, x, x, is_causal=True)

    x = torch.randn(1, 2, 5, 8)
    exported = torch.export.export(Model(), (x,))
    assert "aten.scaled_dot_product_attention" in str(exported.graph)
    for model in exported.module(), torch.fx.symbolic_trace(Model()):
        torch.testing.assert_close(model(x), Model()(x))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("p", [0, 0.4])
def test_gradient_checks(p, causal):
    def function(*inputs):
        options = {"is_causal": causal, "enable_gqa": True, "generator": generator(1)}
        return attention(*inputs, dropout_p=p, **options)

    shapes = [(4, 3, 2), (2, 5, 2), (2, 5, 3), *[(1, 5)] * (not causal)]
    inputs = [leaf(torch.randn(shape).double()) for shape in shapes]
    assert gradcheck(function, inputs, check_batched_grad=True)
    assert gradgradcheck(function, inputs, fast_mode=True)
    out = function(*inputs)
    plain = torch.autograd.grad(out, inputs, out.detach(), retain_graph=True)
    torch.testing.assert_close(
        torch.autograd.grad(out, inputs, out.detach(), create_graph=True), plain
    )


def test_torch_func_and_one_tensor_in_every_role():
    def loss(x):
        return attention(x, x, x, is_causal=True).square().sum()

    xs = leaf(torch.randn(3, 2, 5, 4).double())
    for create_graph in False, True:
        (expected,) = torch.autograd.grad(loss(xs), xs, create_graph=create_graph)
        torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(xs), expected)


def test_some_gradients_alone():
    values = [*torch.randn(3, 2, 70, 8), torch.randn(70, 70)]
    inputs = [leaf(t) for t in values]
    expected = torch.autograd.grad(attention(*inputs).square().sum(), inputs)
    for wanted in itertools.combinations(range(4), 2):
        inputs = [leaf(t) if k in wanted else t for k, t in enumerate(values)]
        attention(*inputs).square().sum().backward()
        assert all(torch.equal(inputs[k].grad, expected[k]) for k in wanted)


def test_one_bit_a_score_is_saved(cpu_backend):
    if cpu_backend == "reference":
        pytest.skip("plain PyTorch saves what it likes")
    inputs = [leaf(t) for t in (*torch.randn(3, 2, 2, 100, 8), torch.randn(100))]
    assert saved_bytes(lambda: attention(*inputs, dropout_p=0.1), ignore=inputs) == 4 * 100 * 13
