"""`max_grad_norm` and `grad_norm`, on both optimizers."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from fastreg.optim import SGD, AdamW
from tests.optim.support import parameter, twin, untouched
from tests.support import FORMS, all_dtypes, assert_close, in_form, unchanged

pytestmark = pytest.mark.usefixtures("backend")

# After one step, the first moment of each holds the gradient that its rule was given.
KINDS = {"SGD": partial(SGD, momentum=0.9), "AdamW": partial(AdamW, betas=(0.0, 0.9))}
both = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def first_moment(optimizer, param):
    state = optimizer.state[param]
    return state.get("exp_avg", state.get("momentum_buffer"))


def with_gradient(values, dtype=torch.float32):
    param = nn.Parameter(torch.ones(len(values), dtype=dtype))
    param.grad = torch.tensor(values, dtype=dtype)
    return param


def test_the_norm_is_over_all_groups():
    a, b = with_gradient([3]), with_gradient([4])
    optimizer = AdamW([{"params": [a]}, {"params": [b]}], max_grad_norm=1)
    assert optimizer.grad_norm is None
    with unchanged(a.grad, b.grad):
        optimizer.step()
    assert [first_moment(optimizer, p).item() for p in (a, b)] == pytest.approx([0.06, 0.08])
    assert (optimizer.grad_norm.shape, optimizer.grad_norm.item()) == ((), 5)


@both
@pytest.mark.parametrize(
    ("dtype", "values", "limit"),
    [
        (torch.float32, [3e-6, 4e-6], 5e-6),
        (torch.float32, [3, 4], 6),
        (torch.float32, [3, 4], math.inf),
        (torch.float32, [0, 0], 1),
        (torch.float16, [6e4, 6e4], 1),
        (torch.float32, [1e20, 1e20], 1),
        (torch.float32, [3e38, -3e38], 100),
        (torch.bfloat16, [1e30, 1e30], 1),
        (torch.float64, [1e200, 1e200], 1),
    ],
    ids=str,
)
def test_the_factor_is_torchs_and_the_norm_does_not_overflow(kind, dtype, values, limit):
    weight = with_gradient(values, dtype)
    optimizer = kind([weight], max_grad_norm=limit)
    optimizer.step()
    norm = math.hypot(*weight.grad.tolist())
    assert optimizer.grad_norm.item() == pytest.approx(norm, rel=1e-6)
    expected = weight.grad.double() * min(1, limit / (norm + 1e-6))
    assert_close(first_moment(optimizer, weight), expected)


@all_dtypes
def test_the_norm_of_long_tensors_in_any_form_and_at_any_thread_count(dtype, threads):
    params = [nn.Parameter(torch.ones(3, 9001 + k, dtype=dtype)) for k in range(len(FORMS))]
    for param, form in zip(params, FORMS, strict=True):
        param.grad = in_form(torch.randn_like(param), form)
    optimizer, norms = SGD(params, max_grad_norm=1), []
    for count in 1, 3:
        threads(count)
        optimizer.step()
        norms.append(optimizer.grad_norm)
    squares = torch.cat([param.grad.double().flatten() for param in params]).square().sum()
    assert_close(norms[0], squares.sqrt(), arithmetic=dtype, slack=1e-14 * squares.sqrt())
    assert norms[0] == norms[1]
    assert norms[0] is not norms[1]  # a log may keep each step's


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_long_sum_of_the_largest_numbers(dtype):
    size = torch.finfo(dtype).max / (1 if dtype == torch.float32 else 1000)
    weight = parameter(torch.ones(40_000, dtype=dtype), size)
    optimizer = SGD([weight, with_gradient([1])], max_grad_norm=1)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(200 * size, rel=1e-5)


def test_sgd_clips_before_its_penalties_and_sees_sparse_gradients():
    params = [parameter(torch.randn(6, 2)) for _ in range(2)]
    twins = [twin(param) for param in params]
    halves = (params[1].grad / 2).to_sparse(1)
    params[1].grad = torch.sparse_coo_tensor(  # each row twice, as an embedding gives them
        halves.indices().repeat(1, 2), halves.values().repeat(2, 1), check_invariants=True
    )
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.3, "l1": 0.2, "max_norm": 1}
    ours = SGD(params, **options, max_grad_norm=0.5)
    ours.step()
    norm = nn.utils.clip_grad_norm_(twins, 0.5)
    SGD(twins, **options).step()
    torch.testing.assert_close((params, ours.grad_norm.float()), (twins, norm))


@both
@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_a_norm_that_is_not_finite_skips_the_step(kind, bad, dtype):
    good, other = parameter(torch.ones(3, 3) * 9, 1), with_gradient([1, 1], dtype)
    optimizer = kind([good, other], weight_decay=0.1, max_norm=1, max_grad_norm=1)
    for first in True, False:
        other.grad[1] = bad
        # A GPU is not waited for, so there a skipped first step leaves a state of zeros.
        with unchanged(good, other) if first and good.is_cuda else untouched(optimizer):
            optimizer.step()
        assert optimizer.grad_norm.item() == pytest.approx(bad, nan_ok=True)
        other.grad[1] = 1
        optimizer.step()
        assert optimizer.grad_norm.isfinite()
        good.data.fill_(9)
    assert optimizer.state[good].get("step", 2) == 2


@both
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(kind, fused, unscale_first):
    weight = nn.Parameter(torch.ones(2))
    optimizer = kind([weight], fused=fused, max_grad_norm=1)
    scaler = torch.amp.GradScaler(weight.device.type)

    def step(slopes):
        optimizer.zero_grad()
        scaler.scale((weight * torch.tensor(slopes)).sum()).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    step([3.0, 4.0])
    assert first_moment(optimizer, weight).tolist() == pytest.approx([0.6, 0.8])
    assert (optimizer.grad_norm.item(), weight.grad.tolist()) == (5, [3, 4])
    with untouched(optimizer):
        step([3.0, 1e38])
    assert optimizer.grad_norm.item() == (math.inf if fused else 5)  # else step() has not run


@pytest.mark.parametrize("fused", [None, True])
def test_an_overflow_is_not_counted_without_clipping(fused):
    weight = nn.Parameter(torch.ones(2))
    optimizer = AdamW([weight], lr=0.1, weight_decay=0, fused=fused)
    scaler = torch.amp.GradScaler(weight.device.type)
    for slope in math.inf, 1, math.nan, 1:
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == pytest.approx([0.8, 0.8], abs=1e-6)
    assert (optimizer.state[weight]["step"], optimizer.grad_norm) == (2, None)
    assert first_moment(optimizer, weight).tolist() == pytest.approx([0.19, 0.19])


@both
@pytest.mark.parametrize("how", ["deepcopy", "pickle", "checkpoint"])
def test_the_limit_survives(kind, how):
    source = kind([with_gradient([0, 0])], max_grad_norm=1)
    if how == "checkpoint":
        optimizer = kind([with_gradient([0, 0])])
        optimizer.load_state_dict(source.state_dict())
    else:
        optimizer = (
            copy.deepcopy(source) if how == "deepcopy" else pickle.loads(pickle.dumps(source))
        )
    optimizer.add_param_group({"params": [weight := with_gradient([3, 4])]})
    optimizer.step()
    assert first_moment(optimizer, weight).tolist() == pytest.approx([0.6, 0.8])


def test_without_a_limit_a_checkpoint_has_no_new_key():
    """torch.distributed.checkpoint would look for it in those that were saved before it existed."""
    assert "max_grad_norm" not in SGD([with_gradient([1])]).state_dict()["param_groups"][0]


@both
def test_no_gradients_have_a_norm_of_zero(kind):
    optimizer = kind([nn.Parameter(torch.ones(2))], max_grad_norm=1)
    with untouched(optimizer):
        optimizer.step()
    assert optimizer.grad_norm == 0


@both
@pytest.mark.parametrize("other", [2.0, None])
def test_groups_with_different_limits_are_refused(kind, other):
    a, b = with_gradient([1]), with_gradient([1])
    refused = pytest.raises(ValueError, match=f"must be the same in each, got 1.0 and {other}")
    with refused:
        kind([{"params": [a], "max_grad_norm": 1.0}, {"params": [b]}], max_grad_norm=other)
    optimizer = kind([a], max_grad_norm=1.0)
    with untouched(optimizer), refused:
        optimizer.add_param_group({"params": [b], "max_grad_norm": other})
    optimizer.add_param_group({"params": [b]})
    checkpoint = optimizer.state_dict()
    checkpoint["param_groups"][1]["max_grad_norm"] = other
    with untouched(optimizer), refused:
        optimizer.load_state_dict(checkpoint)
    optimizer.param_groups[1]["max_grad_norm"] = other
    with untouched(optimizer), refused:
        optimizer.step()


@both
@pytest.mark.parametrize("limit", [0, -1.0, math.nan, "1"])
def test_a_bad_limit(kind, limit):
    weight = with_gradient([1])
    refused = pytest.raises((ValueError, TypeError), match=r"max_grad_norm must be (posit|a num)")
    with refused:
        kind([weight], max_grad_norm=limit)
    optimizer = kind([weight])
    optimizer.param_groups[0]["max_grad_norm"] = limit
    with unchanged(weight), refused:
        optimizer.step()


def test_clipping_is_differentiable():
    def step(grad):
        weight = torch.ones(4, dtype=torch.float64, requires_grad=True).clone()
        weight.grad = grad
        SGD([weight], lr=1, max_grad_norm=0.5, differentiable=True).step()
        return weight

    assert torch.autograd.gradcheck(step, torch.randn(4, dtype=torch.float64, requires_grad=True))


@both
def test_a_step_allocates_nothing_of_a_parameters_size(kind, backend):
    if backend == "reference":
        pytest.skip("plain PyTorch needs temporaries")
    params = [parameter(torch.randn(300, 300).to(t)) for t in (torch.float32, torch.bfloat16)]
    optimizer = kind(params, l1=0.1, max_norm=1, max_grad_norm=1)
    optimizer.step()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        optimizer.step()
    sizes = [max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profiler.events()]
    assert max(sizes) < 300 * 300 / 10
