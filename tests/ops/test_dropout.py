import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

import fastreg
from tests.support import (
    ACTIVATIONS,
    DTYPES,
    FORMS,
    all_activations,
    all_dtypes,
    assert_close,
    away_from,
    exact,
    forms,
    generator,
    gradients,
    in_form,
    leaf,
    saved_bytes,
    unchanged,
)

pytestmark = pytest.mark.usefixtures("backend")


@given(
    shape=st.lists(st.integers(1, 9), max_size=4)
    | st.sampled_from([[70, 513], [3, 5, 4099], [40000, 3], [300, 256]]),
    dtype=st.sampled_from(DTYPES),
    p=st.sampled_from([0, 0.1, 0.5, 0.9, 1]),
    activation=st.sampled_from(ACTIVATIONS),
    bias_type=st.sampled_from([None, "same", torch.float32]),
    residual_type=st.sampled_from([None, "same", torch.float32, torch.bfloat16]),
    layouts=st.tuples(forms, forms, forms),
)
def test_matches_float64(shape, dtype, p, activation, bias_type, residual_type, layouts):
    def random(shape, kind, form):
        kind = dtype if kind == "same" else kind
        return kind and leaf(in_form((torch.randn(shape) * 3).to(kind), form))

    name, function, kinks = activation
    x, residual = random(shape, dtype, layouts[0]), random(shape, residual_type, layouts[1])
    bias = random(shape[-1:], bias_type, layouts[1]) if shape else None
    inputs, wide = [x, bias, residual], [exact(t) for t in (x, bias, residual)]
    lift = None if bias is None else torch.ones_like(bias)
    kept = (
        fastreg.dropout(
            in_form(torch.ones(shape), layouts[0]), p, bias=lift, generator=generator(1)
        )
        != 0
    )
    z = wide[0] if bias is None else wide[0] + wide[1]
    expected = function(z) * kept * (1 / (1 - p) if p < 1 else 0)
    expected = expected if residual is None else expected + wide[2]

    with unchanged(*(t for t in inputs if t is not None)):
        y = fastreg.dropout(
            x, p, bias=bias, activation=name, residual=residual, generator=generator(1)
        )
        assert y.dtype == sum(t for t in inputs if t is not None).dtype
        size = (1 + z.abs().max()) / (1 - p if p < 1 else 1) + expected.abs().max()
        assert_close(y, expected, size)
        safe = away_from(kinks, z)
        grad = in_form(torch.ones_like(y).uniform_(-1, 1, generator=generator(2)), layouts[2])
        grad = grad if safe.all() else in_form(grad * safe, "reversed")
        with unchanged(grad):
            actual = gradients(y, inputs, grad)
    terms = [1, x.numel() / (shape[-1] if shape else 1), 1]
    for a, e, count in zip(actual, gradients(expected, wide, grad.double()), terms, strict=True):
        if a is not None:
            # GELU's derivative multiplies the rounding of its sigmoid by up to 60.
            size = (8 if "gelu" in str(name).lower() else 2) / (1 - p if p < 1 else 1)
            assert_close(a, e, size * math.sqrt(count) + 2 * e.abs(), y.dtype)


@pytest.mark.parametrize(("p", "training"), [(0, True), (0.5, False)])
def test_nothing_to_drop_returns_the_input(p, training):
    x = torch.randn(5, 7)
    with unchanged(x):
        assert fastreg.dropout(x, p, training) is x
        assert fastreg.drop_path(x, p, training) is x
        assert fastreg.dropout(x.long(), p, training).dtype == torch.int64
        assert torch.equal(fastreg.dropout(x, p, training, residual=x), 2 * x)


def test_empty_input():
    x, bias = leaf(torch.empty(0, 3)), leaf(torch.ones(3))
    with unchanged():
        y = fastreg.dropout(x, 0.5, bias=bias, activation="gelu")
        assert fastreg.drop_path(torch.empty(3, 0), 0.5).shape == (3, 0)
        assert fastreg.dropout_with_mask(x)[1].to_bool().shape == (0, 3)
    assert y.shape == (0, 3)
    assert torch.equal(torch.autograd.grad(y.sum(), bias)[0], torch.zeros(3))


def test_p_one_gives_zeros():
    x = leaf(torch.randn(100))
    for y in fastreg.dropout(x, 1), fastreg.drop_path(x, 1):
        assert not y.any()
        assert not torch.autograd.grad(y.sum(), x)[0].any()


@all_dtypes
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_dropping_does_not_hide_overflow(value, dtype):
    x = torch.full((200,), value, dtype=dtype)
    y, mask = fastreg.dropout_with_mask(x)
    assert y[~mask.to_bool()].isnan().all()
    assert not y.isfinite().any()
    assert not fastreg.drop_path(x, 0.5).isfinite().any()


def test_16_bit_input_is_scaled_in_float32():
    x = torch.full((1000,), 255 / 128).bfloat16()
    for p in 0.001, 0.002:  # the second just reaches the next bfloat16
        y, mask = fastreg.dropout_with_mask(x, p)
        assert torch.equal(y, (x.float() / (1 - p)).bfloat16() * mask.to_bool())
    y = fastreg.dropout(torch.full((2_000_000,), 1e-3).half(), 0.99999)
    assert y.any()
    assert ((y[y != 0] - 100).abs() < 0.1).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_widened_and_rounded_as_torch_does(dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    for other in torch.zeros_like(x), x.flip(0), x.roll(1), x.roll(1500), x.roll(3):
        torch.testing.assert_close(
            fastreg.dropout(x, 0, residual=other), x + other, rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_gradient_is_rounded_as_torch_does(dtype):
    """Every upper half, NaN's among them, over lower halves at and around a tie."""
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    grad = (torch.arange(-(2**15), 2**15)[:, None] << 16 | lower).int().view(torch.float32)
    x = leaf(torch.zeros_like(grad, dtype=dtype))
    (found,) = torch.autograd.grad(fastreg.dropout(x, 0, residual=grad), x, grad)
    torch.testing.assert_close(found, grad.to(dtype), rtol=0, atol=0, equal_nan=True)


@all_activations
def test_activations_over_a_wide_range(activation):
    function = next(f for name, f, _ in ACTIVATIONS if name is activation)
    x = leaf(torch.cat([torch.linspace(-120, 120, 30000), torch.tensor([-1e9, 1e9, 1e-20])]))
    y, wide = fastreg.dropout(x, 0, activation=activation), exact(x)
    assert_close(y, function(wide), x.detach().abs())
    expected = torch.autograd.grad(function(wide).sum(), wide)[0]
    assert_close(torch.autograd.grad(y.sum(), x)[0], expected, 2)
    assert fastreg.dropout(torch.tensor([math.nan]), 0, activation=activation).isnan().all()


@all_dtypes
@pytest.mark.parametrize("form", FORMS)
def test_every_small_size(form, dtype):
    for size in range(1, 71):
        x = in_form((torch.rand(2, size) + 1).to(dtype), form)
        y, mask = fastreg.dropout_with_mask(x)
        assert torch.equal(y, 2 * x * mask.to_bool())
        assert torch.equal(fastreg.Mask.from_bool(y != 0, mask.dim_order, 0.5).bits, mask.bits)


def test_expanded_rows_get_their_own_masks():
    y = fastreg.dropout(torch.ones(256).expand(8, 256))
    assert len(y.unique(dim=0)) == 8


def test_mask_layout():
    x = in_form(torch.ones(3, 5, 7, 2), "channels_last")
    y, mask = fastreg.dropout_with_mask(x, 0.25)
    assert y.stride() == x.stride()
    assert (mask.shape, tuple(mask.dim_order), mask.p) == (x.shape, (0, 2, 3, 1), 0.25)
    assert (mask.bits.dtype, mask.bits.shape) == (torch.uint8, (27,))
    number = int.from_bytes(bytes(mask.bits.tolist()), "little")
    in_memory = (y != 0).permute(0, 2, 3, 1).flatten().tolist()
    assert number == sum(kept << i for i, kept in enumerate(in_memory))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("p", [0, 0.5])
def test_apply_mask_follows_the_logical_element(form, p):
    _, mask = fastreg.dropout_with_mask(in_form(torch.ones(4, 5, 6), "rolled"), p)
    x = leaf(in_form(torch.randn(4, 5, 6).double(), form))
    y = fastreg.apply_mask(x, mask)
    assert torch.equal(y, x * mask.to_bool() / (1 - p))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], mask.to_bool().double() / (1 - p))


def test_a_mask_made_by_hand_applies_without_scaling():
    x, kept = leaf(torch.randn(7, 9)), torch.rand(7, 9) < 0.5
    y = fastreg.apply_mask(x, fastreg.Mask.from_bool(kept, (1, 0), 0.0))
    assert torch.equal(y, x * kept)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], kept.float())


def test_apply_mask_refuses_what_does_not_fit():
    x = torch.ones(4, 6)
    _, mask = fastreg.dropout_with_mask(x)
    with pytest.raises(RuntimeError, match=r"mask's shape \(4, 6\), got \(6, 4\)"):
        fastreg.apply_mask(x.T, mask)
    with pytest.raises(TypeError, match=r"must be a fastreg\.Mask"):
        fastreg.apply_mask(x, mask.to_bool())
    with pytest.raises(RuntimeError, match="shape"):
        fastreg.apply_mask(x, fastreg.Mask(mask.bits[:2], x.shape, (0, 1), 0.5))


def test_mask_is_a_pytree_and_can_be_saved():
    _, mask = fastreg.dropout_with_mask(torch.ones(5, 6).T)
    assert _pytree.tree_leaves(mask) == [mask.bits]
    file = io.BytesIO()
    torch.save(_pytree.tree_map(torch.clone, mask), file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())).to_bool(), mask.to_bool())


@pytest.mark.parametrize("op", [fastreg.dropout, fastreg.drop_path])
def test_same_seed_same_mask(op):
    x = torch.ones(500)
    with torch.random.fork_rng():
        first = op(x, 0.5)
        assert not torch.equal(op(x, 0.5), first)
    assert torch.equal(op(x, 0.5), first)
    torch.manual_seed(0)
    assert torch.equal(op(x, 0.5), first)
    with unchanged():
        own = generator(5)
        first = op(x, 0.5, generator=own)
        assert not torch.equal(op(x, 0.5, generator=own), first)
        assert torch.equal(op(x, 0.5, generator=generator(5)), first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_mask(reentrant):
    x = leaf(torch.ones(64, 9))
    y = checkpoint(lambda x: fastreg.drop_path(fastreg.dropout(x), 0.5), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("form", ["contiguous", "reversed", "gapped", "misaligned"])
@pytest.mark.parametrize("fused", [False, True])
def test_inplace(form, fused):
    x, bias, residual = (leaf(torch.randn(shape)) for shape in ((6, 7), 7, (6, 7)))
    options = {"bias": bias, "residual": residual} if fused else {}
    inputs, grad = [x, *options.values()], torch.randn(6, 7)
    expected = fastreg.dropout(in_form(x, form), **options, generator=generator(1))
    target = in_form(x * 1, form)
    version, address = target._version, target.data_ptr()
    assert fastreg.dropout(target, inplace=True, **options, generator=generator(1)) is target
    assert target._version > version
    assert target.data_ptr() == address
    assert torch.equal(target, expected)
    torch.testing.assert_close(gradients(target, inputs, grad), gradients(expected, inputs, grad))


def test_inplace_on_a_view_reaches_its_base():
    x = leaf(torch.ones(4, 50))
    base = x * 1
    fastreg.dropout(base[1:3], inplace=True)
    assert base[1:3].unique().tolist() == [0, 2]
    assert (base[::3] == 1).all()
    assert torch.equal(torch.autograd.grad(base.sum(), x)[0], base)


def test_inplace_with_a_residual_that_overlaps():
    memory = torch.arange(200.0)
    expected = memory[1:] + memory[:-1]
    assert torch.equal(fastreg.dropout(memory[1:], 0, inplace=True, residual=memory[:-1]), expected)


def test_inplace_refusals_leave_the_input():
    expanded, needs_grad = torch.ones(4).expand(3, 4), leaf(torch.ones(4))
    with unchanged(expanded), pytest.raises(RuntimeError, match="expanded"):
        fastreg.dropout(expanded, inplace=True)
    with pytest.raises(RuntimeError, match="leaf"):
        fastreg.dropout(needs_grad, inplace=True)
    assert (needs_grad == 1).all()


def test_residual_broadcasts():
    x, residual = leaf(torch.randn(4, 3, 5)), leaf(torch.randn(3, 1))
    y = fastreg.dropout(x, 0, residual=residual)
    assert torch.equal(y, x + residual)
    assert torch.equal(torch.autograd.grad(y.sum(), residual)[0], torch.full((3, 1), 20.0))


@all_dtypes
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(200,), (200, 3), (200, 5, 7), (200, 16, 4, 4)], ids=str)
@pytest.mark.parametrize("scale", [True, False])
def test_drop_path(shape, form, dtype, scale):
    x = leaf(in_form(torch.randint(1, 9, shape).to(dtype), form))
    residual = leaf(torch.randint(9, shape).to(dtype))
    y = fastreg.drop_path(x, 0.75, scale_by_keep=scale, residual=residual)
    factors = ((y - residual) / x).detach()
    assert factors.unique().tolist() == [0, 4 if scale else 1]
    assert (factors.reshape(200, -1) == factors.reshape(200, -1)[:, :1]).all()
    assert 20 < (factors.reshape(200, -1)[:, 0] != 0).sum() < 80
    grad_x, grad_residual = torch.autograd.grad(y.sum(), (x, residual))
    assert torch.equal(grad_x, factors)
    assert (grad_residual == 1).all()


def test_drop_path_needs_a_batch():
    with unchanged(), pytest.raises(ValueError, match="batch dimension"):
        fastreg.drop_path(torch.ones(()), 0.5)


def test_complex_input():
    x = torch.randn(100, dtype=torch.complex64)
    y, mask = fastreg.dropout_with_mask(x)
    assert torch.equal(y, 2 * x * mask.to_bool())


@pytest.mark.parametrize("activation", [None, "relu", "relu6"])
def test_only_one_bit_an_element_is_saved(activation, backend):
    if backend == "reference":
        pytest.skip("plain PyTorch saves what it likes")
    x, bias = leaf(torch.randn(64, 64)), leaf(torch.randn(64))
    saved = saved_bytes(lambda: fastreg.dropout(x, bias=bias, activation=activation, residual=x))
    assert saved == x.nbytes // 32


@pytest.mark.parametrize("shape", [(3, 5, 4, 7), (2, 40, 3, 33), (2, 300, 2, 3)])
def test_a_bias_keeps_the_layout(shape):
    x, bias = leaf(in_form(torch.randn(shape), "channels_last")), leaf(torch.randn(shape[-1]))
    grad, wide = torch.randn(shape), [exact(x), exact(bias)]
    y, expected = fastreg.dropout(x, 0, bias=bias, activation="silu"), torch.nn.SiLU()(sum(wide))
    assert y.stride() == x.stride()
    assert_close(y, expected)
    found, wanted = gradients(y, [x, bias], grad), gradients(expected, wide, grad.double())
    assert_close(found[0], wanted[0])
    assert_close(found[1], wanted[1], grad.abs().sum() / shape[-1])


@pytest.mark.parametrize("shape", [(1, 9001), (3, 9000), (3, 9001)], ids=str)
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_a_bias_much_longer_than_the_batch(shape, activation):
    x, bias, grad = leaf(torch.randn(shape)), leaf(torch.randn(shape[1])), torch.randn(shape)
    y = fastreg.dropout(x, 0.5, bias=bias, activation=activation, generator=generator(1))
    factors, wide = (
        fastreg.dropout(torch.ones(shape), generator=generator(1)),
        [exact(x), exact(bias)],
    )
    expected = getattr(torch.nn.functional, activation)(sum(wide)) * factors
    assert_close(y, expected)
    wanted = gradients(expected, wide, grad.double())
    for found, right in zip(gradients(y, [x, bias], grad), wanted, strict=True):
        assert_close(found, right)


@pytest.mark.parametrize("form", ["contiguous", "reversed"])
@pytest.mark.parametrize("shape", [(1, 70), (5, 33), (62, 1001), (30000, 3)])
def test_drop_path_with_several_samples_in_a_vector(shape, form):
    x = leaf(in_form(torch.ones(shape), form))
    y = fastreg.drop_path(x, 0.5, generator=generator(3))
    assert torch.equal(
        y, 2.0 * (torch.rand(len(x), 1, generator=generator(3)) >= 0.5).expand(shape)
    )
    for layout in "contiguous", "reversed":
        grad = in_form(torch.randn(shape), layout)
        assert torch.equal(torch.autograd.grad(y, x, grad, retain_graph=True)[0], grad * y)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("activation", ["relu", "relu6"])
@pytest.mark.parametrize("biased", [False, True])
@all_dtypes
def test_a_closed_gate_stops_a_non_finite_gradient(dtype, biased, activation, create_graph):
    x = torch.rand(4, 3, 50).to(dtype) + 1
    x[:, 1] *= -1
    inputs = [leaf(x), leaf(torch.zeros(50, dtype=dtype))][: 1 + biased]
    y = fastreg.dropout(inputs[0], bias=inputs[1] if biased else None, activation=activation)
    (grad,) = torch.autograd.grad(y.var(2).sqrt().sum(), y)
    grad[:, 1] = math.inf
    found = torch.autograd.grad(y, inputs, grad, create_graph=create_graph)
    assert all(t.isfinite().all() for t in found)
    assert torch.equal(found[0], (2 * grad).where(y > 0, 0))


@pytest.mark.parametrize("create_graph", [False, True])
def test_dropping_alone_does_not_hide_a_non_finite_gradient(create_graph):
    x = leaf(torch.ones(100))
    grad = torch.full_like(x, math.inf)
    (found,) = torch.autograd.grad(fastreg.dropout(x), x, grad, create_graph=create_graph)
    assert not found.isfinite().any()


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("form", ["contiguous", "gapped"])
def test_the_bias_may_change_before_backward(form, through_data):
    x, bias = leaf(torch.randn(6, 5).double()), leaf(in_form(torch.randn(5).double(), form))
    y = fastreg.dropout(x, 0, bias=bias, activation="gelu")
    expected, grad = torch.nn.functional.gelu(x + bias), torch.randn_like(x)
    (bias.data if through_data else bias.detach()).add_(5)
    torch.testing.assert_close(gradients(y, [x, bias], grad), gradients(expected, [x, bias], grad))


def test_a_tensor_of_zeros_without_memory_is_read_as_zeros():
    x = leaf(torch.ones(50))
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert zeros._is_zerotensor()
    assert torch.equal(fastreg.dropout(x * 1, 0, inplace=True, residual=zeros), x)
    y = fastreg.dropout(x, 0, bias=zeros, activation="leaky_relu")
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], x)
    with pytest.raises(RuntimeError, match="immutable"):
        fastreg.dropout(zeros, inplace=True)
