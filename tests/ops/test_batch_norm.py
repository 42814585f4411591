import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import fastreg
from tests.support import (
    ACTIVATIONS,
    DTYPES,
    all_dtypes,
    along_channels,
    assert_close,
    away_from,
    batch_norm_definition,
    exact,
    forms,
    generator,
    gradients,
    in_form,
    leaf,
    per_channel,
    saved_bytes,
    unchanged,
)

pytestmark = pytest.mark.usefixtures("backend")

# Between them these reach every way that the kernels split their work.
SHAPES = [
    (128, 256),
    (70, 1001),
    (700, 96),
    (66000, 3),
    (5, 65, 1, 1),
    (32, 70, 7, 7),
    (20, 200, 3, 3),
    (4, 32, 33, 32),
    (3, 5, 61, 61),
    (1, 16, 70, 71),
    (2, 1, 9000),
    (40, 24, 2, 3, 4),
]
LAYOUTS = [((64, 8), "contiguous"), ((8, 8, 9, 9), "contiguous"), ((8, 8, 9, 9), "channels_last")]
all_layouts = pytest.mark.parametrize(("shape", "form"), LAYOUTS, ids=["2d", "nchw", "nhwc"])


def check(shape, dtype, activation, layouts, *, training=True, residual=None, p=0, path_p=0,
          affine=(True, True), narrow=False):  # fmt: skip
    """Compares the output, the running statistics and all gradients with float64 PyTorch."""
    name, function, kinks = activation
    channels, count = shape[1], math.prod(shape) // shape[1]
    state_type = dtype if narrow else torch.promote_types(dtype, torch.float32)
    x = leaf(in_form((torch.randn(shape) * 2 + 1).to(dtype), layouts[0]))
    residual = residual and leaf(in_form(torch.randn(shape).to(residual), layouts[1]))
    weight, bias = (leaf(torch.randn(channels).to(state_type) * 2) if on else None for on in affine)
    running = [in_form(torch.rand(channels).to(state_type) + 0.5, layouts[1]) for _ in range(2)]
    running = [t.clone() if layouts[1] == "expanded" else t for t in running]
    inputs = [x, weight, bias, residual]
    wide, wide_running = (
        [exact(t) for t in inputs],
        [t.to(torch.double, copy=True) for t in running],
    )

    draws = generator(1)
    path = fastreg.drop_path(torch.ones(shape[0]).double(), path_p, training, generator=draws)
    kept = fastreg.dropout_with_mask(x, p if training else 0, generator=draws)[1]
    gain = 1 / (1 - kept.p) / (1 - path_p)
    z = batch_norm_definition(wide[0], wide_running, *wide[1:3], training, 0.3)
    z = z * path.view(-1, *[1] * (len(shape) - 1)) + (0 if residual is None else wide[3])
    expected = function(z) * kept.to_bool() / (1 - kept.p)

    with unchanged(*(t for t in inputs if t is not None)):
        y = fastreg.batch_norm(
            x, *running, weight, bias, training, 0.3,
            residual=residual, activation=name, dropout=p, drop_path=path_p, generator=generator(1),
        )  # fmt: skip
    assert y.dtype == (dtype if residual is None else torch.promote_types(dtype, residual.dtype))
    assert_close(y, expected, gain * (8 + z.abs().max()))
    for actual, wanted in zip(running, wide_running, strict=True):
        assert_close(actual, wanted, 4 + wanted.abs().max(), y.dtype)

    grad = in_form(torch.randn(shape).to(y.dtype), layouts[2])
    safe = away_from(kinks, z)
    grad = grad if safe.all() else in_form(grad * safe, layouts[2].replace("expanded", "gapped"))
    with unchanged(grad, x):
        found = gradients(y, inputs, grad)
    variance = per_channel(wide[0]).var(1, correction=0) if training else wide_running[1]
    steepness = along_channels((variance.detach() + 1e-5).rsqrt(), x)
    # A curved activation passes the rounding of z on to the gradient.
    size = gain * 4 * (1 if kinks in ([0], [0, 6]) or name is None else 4)
    sums = size * (count**0.5 + per_channel(grad.double()).sum(1).abs())
    scales = [8 * size * steepness, 2 * sums, sums, size]
    wanted = gradients(expected, wide, grad.double())
    for actual, target, scale, source in zip(found, wanted, scales, inputs, strict=True):
        if source is not None:
            assert actual.dtype == source.dtype
            assert_close(actual, target, scale, y.dtype)
    return x, y, found[0]


@given(
    shape=st.lists(st.integers(1, 9), min_size=2, max_size=5).filter(lambda s: math.prod(s) > s[1])
    | st.sampled_from(SHAPES),
    dtype=st.sampled_from(DTYPES),
    activation=st.sampled_from(ACTIVATIONS),
    layouts=st.tuples(forms, forms, forms),
    options=st.fixed_dictionaries(
        {
            "training": st.sampled_from([True, True, False]),
            "residual": st.sampled_from([None, None, *DTYPES[:3]]),
            "p": st.sampled_from([0, 0.3]),
            "path_p": st.sampled_from([0, 0.4]),
            "affine": st.tuples(st.booleans(), st.booleans()),
            "narrow": st.booleans(),
        }
    ),
)
def test_matches_float64(shape, dtype, activation, layouts, options):
    check(shape, dtype, activation, layouts, **options)


@all_dtypes
@pytest.mark.parametrize("form", ["contiguous", "channels_last"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_plan(shape, form, dtype):
    x, y, grad_x = check(shape, dtype, ACTIVATIONS[1], [form] * 3)
    if math.prod(shape[2:]) > 1 and shape[1] > 1:
        assert y.stride()[1:] == grad_x.stride()[1:] == x.stride()[1:]
    check(shape, dtype, ACTIVATIONS[2], [form] * 3, residual=dtype, p=0.3, path_p=0.2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(5, 9003), (3, 3001, 3), (2, 2101, 2, 2), (7, 4099, 2)], ids=str)
def test_wide_rows_that_end_inside_a_byte_of_the_mask(shape, training, dtype):
    for p in 0, 0.3:
        check(
            shape, dtype, ACTIVATIONS[1], ["contiguous"] * 3, training=training, residual=dtype, p=p
        )


@pytest.mark.large
@pytest.mark.parametrize("shape", [(101, 2064), (70, 1400, 2)], ids=str)
def test_eval_mode_with_thousands_of_channels(shape):
    for residual in None, torch.float32:
        check(
            shape,
            torch.float32,
            ACTIVATIONS[1],
            ["contiguous"] * 3,
            training=False,
            residual=residual,
        )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "relu", "relu6", "silu"])
@pytest.mark.parametrize("shape", [(5, 9003), (6, 5, 9, 9)], ids=str)
def test_inference_gives_the_same_bits(shape, activation, training):
    x, residual, weight = leaf(torch.randn(shape) * 4), torch.randn(shape), torch.randn(shape[1])
    found = []
    for grad in True, False:
        running = [weight.cos(), weight.exp()]
        with torch.set_grad_enabled(grad):
            for p in 0, 0.3:
                options = {"activation": activation, "dropout": p, "generator": generator(1)}
                y = fastreg.batch_norm(
                    x, *running, weight, None, training, residual=residual, **options
                )
                found.append([y, *(t.clone() for t in running)])
    torch.testing.assert_close(found[:2], found[2:], rtol=0, atol=0)


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", ["contiguous", "channels_last"])
def test_outputs_too_large_for_the_caches(form, dtype):
    for training in True, False:
        check(
            (9, 48, 100, 101), dtype, ACTIVATIONS[1], [form] * 3, residual=dtype, training=training
        )


@all_layouts
@pytest.mark.parametrize("mean", [0, 1e2, 1e4, 1e5, 1e6])
def test_large_mean(shape, form, mean):
    x = leaf(in_form(torch.randn(shape) + mean, form))
    weight, grad = leaf(torch.ones(8)), torch.randn(shape)
    wide = [exact(x - mean), exact(weight)]
    y = fastreg.batch_norm(x, None, None, weight, training=True)
    expected = functional.batch_norm(wide[0], None, None, wide[1], training=True)
    assert_close(y, expected)
    found, wanted = gradients(y, [x, weight], grad), gradients(expected, wide, grad.double())
    for actual, target in zip(found, wanted, strict=True):
        assert_close(actual, target)


@all_layouts
def test_constant_channel_gives_the_bias(shape, form):
    x, bias = in_form(torch.full(shape, 100.1), form), torch.randn(8)
    y = fastreg.batch_norm(x, None, None, torch.randn(8), bias, True)
    assert torch.equal(y, along_channels(bias, x).expand(shape))


@pytest.mark.parametrize("shape", [(6000, 2), (6, 2, 11000)], ids=str)
def test_outliers_where_the_pivot_is_sampled(shape):
    x = torch.randn(shape) * 1e-2
    rows = x.view(shape[0], 2, -1)
    for k in range(3):
        rows[shape[0] * (2 * k + 1) // 6, :, rows.size(2) * (2 * k + 3) // 11] = 1000.3
    variance = torch.zeros(2)
    fastreg.batch_norm(x, torch.zeros(2), variance, training=True, momentum=1)
    assert_close(variance, per_channel(x.double()).var(1))


def test_gradient_through_a_transposed_view():
    x, grad = leaf(torch.randn(1, 3, 4, 4)), torch.randn(1, 16, 3)
    y = fastreg.batch_norm(x, None, None, training=True)
    (viewed,) = torch.autograd.grad(y.flatten(2).transpose(1, 2), x, grad, retain_graph=True)
    (plain,) = torch.autograd.grad(y, x, grad.transpose(1, 2).reshape(x.shape).contiguous())
    torch.testing.assert_close(viewed, plain)


def test_backward_uses_the_statistics_that_forward_saw():
    norm, x = fastreg.nn.BatchNorm1d(3, momentum=1), leaf(torch.randn(8, 3))
    y = norm.eval()(x)
    norm.train()(torch.randn(8, 3) * 5 + 7)
    y.sum().backward()
    assert_close(x.grad, torch.full((8, 3), (1 + 1e-5) ** -0.5))
    assert_close(norm.weight.grad, x.double().sum(0) * (1 + 1e-5) ** -0.5, 8)


def test_two_forwards_and_in_place_ops_before_one_backward():
    x = torch.randn(4, 3, 5, 5)
    grads = []
    for norm in fastreg.nn.BatchNorm2d(3), torch.nn.BatchNorm2d(3):
        out = norm(x)
        out += norm(x.square())
        out.relu_()
        if type(norm) is fastreg.nn.BatchNorm2d:
            norm.running_mean.zero_()  # as DDP's buffer broadcast writes them
        grads.append(torch.autograd.grad(out.square().sum(), list(norm.parameters())))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    ("shape", "eps", "error", "message"),
    [
        ((1, 3, 1, 1), 1e-5, ValueError, "more than 1 value per channel"),
        ((2, 3, 2, 2), 0.0, ValueError, "eps must be positive"),
        ((2, 3, 2, 2), math.nan, ValueError, "eps must be positive"),
        ((2, 3, 2), 1e-5, ValueError, "expected 4D input"),
        ((2, 4, 2, 2), 1e-5, RuntimeError, r"weight must have shape \[4\], got \[3\]"),
    ],
)
def test_bad_input_updates_nothing(shape, eps, error, message):
    block, x = fastreg.nn.NormAct(fastreg.nn.BatchNorm2d(3, eps), "relu", 0.5), torch.randn(shape)
    with unchanged(*block.buffers()), pytest.raises(error, match=message):
        block(x)


def test_empty_batch():
    norm, x = fastreg.nn.BatchNorm2d(3), leaf(torch.empty(0, 3, 4, 4))
    with unchanged(norm.running_mean, norm.running_var):
        y = norm(x)
    y.sum().backward()
    assert y.shape == x.grad.shape == x.shape
    assert norm.weight.grad.tolist() == norm.bias.grad.tolist() == [0, 0, 0]
    assert norm.num_batches_tracked == 1


def test_cumulative_average():
    norm = fastreg.nn.BatchNorm1d(1, momentum=None)
    for mean, average in (1, 1), (3, 2), (8, 4):
        norm(torch.tensor([[mean - 1.0], [mean + 1.0]]))
        assert norm.running_mean.item() == pytest.approx(average)
        assert norm.running_var.item() == pytest.approx(2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    linear, block = torch.nn.Linear(4, 8), fastreg.nn.NormAct(torch.nn.BatchNorm1d(8), "relu", 0.1)
    with torch.autocast(torch.get_default_device().type, dtype):
        hidden = linear(torch.randn(16, 4))
        y = block(hidden)
        mixed = fastreg.dropout(y, bias=linear.bias, residual=torch.ones(16, 8))
    assert (y.dtype, mixed.dtype) == (dtype, torch.float32)
    mixed.sum().backward()
    assert block.norm.weight.grad.dtype == linear.weight.grad.dtype == torch.float32
    assert_close(block.norm.running_mean, hidden.double().mean(0) / 10)


@pytest.mark.large
def test_float16_sums_do_not_overflow():
    x, grad = (in_form(torch.rand(16, 3, 224, 224).half(), "channels_last") for _ in range(2))
    norm = fastreg.nn.BatchNorm2d(3)
    norm(x.requires_grad_()).backward(grad)
    assert x.grad.isfinite().all()
    assert norm.weight.grad.isfinite().all()
    assert_close(norm.bias.grad, per_channel(grad.double()).sum(1))


@pytest.mark.parametrize("residual", [False, True])
def test_nan_passes_through_relu(residual):
    x = leaf(torch.tensor([[math.nan], [1.0], [-1.0], [math.inf]]))
    residual = torch.zeros(()) if residual else None
    y = fastreg.batch_norm(
        x, torch.zeros(1), torch.ones(1), eps=0, activation="relu", residual=residual
    )
    assert y[0].isnan()
    assert y[1:].flatten().tolist() == [1, 0, math.inf]
    grad = torch.tensor([[1.0], [1.0], [math.inf], [1.0]])
    assert torch.autograd.grad(y, x, grad)[0].flatten().tolist() == [1, 1, 0, 1]


@all_layouts
def test_nan_stays_in_its_channel(shape, form):
    x = in_form(torch.randn(shape), form)
    x[-1, 3] = math.nan
    y = fastreg.batch_norm(x.requires_grad_(), None, None, training=True)
    for t in y, torch.autograd.grad(y, x, torch.randn(shape))[0]:
        assert per_channel(t).isnan().any(1).tolist() == [c == 3 for c in range(8)]


@all_layouts
@pytest.mark.parametrize("frozen", [True, False])
def test_an_eval_mode_gradient_depends_on_its_own_element_alone(shape, form, frozen):
    x, grad = (in_form(torch.randn(shape), form) for _ in range(2))
    x[0, 3], x[1, 3], grad[2, 3] = math.nan, math.inf, math.inf
    inputs = [leaf(x), torch.full((8,), 3.0, requires_grad=not frozen)]
    y = fastreg.batch_norm(inputs[0], torch.ones(8), torch.full((8,), 4.0), inputs[1], eps=0)
    y.backward(grad)
    assert torch.equal(inputs[0].grad, grad * 1.5)


@pytest.mark.parametrize("needs", ["x", "weight", "bias", "residual"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_one_gradient_alone(needs, training, activation):
    shapes = {"x": (6, 4, 5), "weight": 4, "bias": 4, "residual": (6, 4, 5)}
    values, grad = (
        {name: torch.randn(shape) for name, shape in shapes.items()},
        torch.randn(6, 4, 5),
    )
    found = []
    for wanted in [needs], shapes:
        inputs = {name: leaf(t) if name in wanted else t for name, t in values.items()}
        running = {"running_mean": torch.zeros(4), "running_var": torch.ones(4)}
        fastreg.batch_norm(**inputs, **running, training=training, activation=activation).backward(
            grad
        )
        found.append(inputs[needs].grad)
    assert torch.equal(*found)


@pytest.mark.parametrize("form", ["contiguous", "channels_last"])
@pytest.mark.parametrize("shape", [*SHAPES, (5, 9003)], ids=str)
def test_any_thread_count_gives_the_same_bits(shape, form, threads, backend):
    if backend == "reference":
        pytest.skip("torch's own sums depend on the thread count")
    x, residual, grad = (leaf(in_form(torch.randn(shape), form)) for _ in range(3))
    weight, bias = (leaf(torch.randn(shape[1])) for _ in range(2))
    results = []
    for count in 1, 2, 5:
        threads(count)
        running = torch.zeros(shape[1]), torch.ones(shape[1])
        y = fastreg.batch_norm(
            x, *running, weight, bias, True,
            residual=residual, activation="relu", dropout=0.2, generator=generator(1),
        )  # fmt: skip
        results.append([y, *running, *gradients(y, [x, weight, bias, residual], grad)])
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other))


@pytest.mark.parametrize(
    ("activation", "added", "share"),
    [
        ("relu", False, 0),
        ("silu", False, 0),
        (None, True, 0),
        ("relu", True, 1 / 32),
        ("silu", True, 1),
    ],
)
def test_what_is_saved_beside_the_input(activation, added, share, backend):
    if backend == "reference":
        pytest.skip("plain PyTorch saves what it likes")
    x = leaf(torch.randn(8, 4, 16, 16))
    options = {"activation": activation, "residual": torch.randn_like(x) if added else None}
    saved = saved_bytes(lambda: fastreg.batch_norm(x, None, None, training=True, **options), [x])
    assert saved == share * x.nbytes + 3 * 4 * 4


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS[:2] + ACTIVATIONS[5:6], ids=lambda a: str(a[0]))
@pytest.mark.parametrize("through_data", [False, True])
def test_the_bias_may_change_before_backward(through_data, activation, training, create_graph):
    x, grad = torch.randn(2, 8, 3, 5).double()
    results = []
    for fused in True, False:
        torch.manual_seed(1)
        norm = torch.nn.BatchNorm1d(3).double().train(training)
        inputs = [leaf(x), torch.nn.init.normal_(norm.weight), torch.nn.init.normal_(norm.bias)]
        block = (fastreg.nn.NormAct if fused else torch.nn.Sequential)(norm, activation[1])
        y = block(inputs[0])
        (norm.bias.data if through_data else norm.bias.detach()).add_(5)
        found = torch.autograd.grad(y, inputs, grad, create_graph=create_graph)
        if create_graph:
            size = sum(g.square().sum() for g in found)
            found += torch.autograd.grad(size, inputs, materialize_grads=True)
        results.append(found)
    torch.testing.assert_close(*results)


def test_a_changed_weight_does_not_move_the_gate():
    x, grad = leaf(torch.randn(16, 3)), torch.randn(16, 3)
    block = fastreg.nn.NormAct(torch.nn.BatchNorm1d(3), "relu")
    y = block(x)
    block.norm.weight.data.neg_()
    y.backward(grad, retain_graph=True)
    assert_close(block.norm.bias.grad, (grad.double() * (y > 0)).sum(0), 16)
    block.norm.weight.detach().neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.backward(grad)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("activation", ["relu", "relu6"])
@pytest.mark.parametrize("path_p", [0, 0.3])
def test_a_closed_gate_stops_a_non_finite_gradient(path_p, activation, create_graph):
    x, bias = leaf(torch.randn(8, 3, 40)), leaf(torch.tensor([0.0, -100.0, 0.0]))
    options = {"activation": activation, "dropout": 0.25, "drop_path": path_p}
    y = fastreg.batch_norm(x, None, None, None, bias, True, **options)
    grad = torch.ones_like(y).index_fill(1, torch.tensor(1), math.inf)
    grad_x, grad_bias = torch.autograd.grad(y, [x, bias], grad, create_graph=create_graph)
    assert grad_x.isfinite().all()
    assert grad_bias[1] == 0


@all_dtypes
@all_layouts
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_channel_skips_a_batch_that_is_not_finite(value, shape, form, dtype):
    x, others = in_form(torch.randn(shape).to(dtype), form), torch.arange(8) != 3
    for state_type in dtype, torch.promote_types(dtype, torch.float32):
        clean, spoiled = (fastreg.nn.SyncBatchNorm(8).to(state_type) for _ in range(2))
        clean(x)
        bad = x.clone()
        bad[1, 3].view(-1)[0] = value
        assert not spoiled(bad)[:, 3].isfinite().any()
        assert spoiled.num_batches_tracked == 1
        for name, start in ("running_mean", 0), ("running_var", 1):
            assert getattr(spoiled, name)[3] == start
            assert torch.equal(getattr(spoiled, name)[others], getattr(clean, name)[others])


def test_a_variance_too_large_for_its_dtype_keeps_the_mean_too():
    norm = fastreg.nn.BatchNorm1d(2).half()
    norm(torch.tensor([[0, 0], [4000, 20]]).half())
    assert norm.running_mean.tolist() == [0, 1]
    assert norm.running_var.tolist() == pytest.approx([1, 20.9], rel=1e-3)


def test_a_cumulative_average_counts_a_skipped_batch_as_the_average_so_far():
    norm = fastreg.nn.BatchNorm1d(1, momentum=None)
    for mean in 3, math.inf, 6:
        norm(torch.tensor([[mean - 1.0], [mean + 1.0]]))
    assert norm.running_mean.item() == pytest.approx(4)


def test_a_channel_skips_a_batch_under_torch_func():
    x, running = torch.randn(8, 2), [torch.full((2,), 3.0), torch.full((2,), 5.0)]
    x[0, 0] = math.inf
    torch.func.grad(lambda x: fastreg.batch_norm(x, *running, training=True).sum())(x)
    expected = [[3, 2.7 + x[:, 1].mean() / 10], [5, 4.5 + x[:, 1].var() / 10]]
    torch.testing.assert_close(torch.stack(running), torch.tensor(expected))
