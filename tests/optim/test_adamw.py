"""AdamW's rule and state. What it shares with SGD is tested in depth in test_sgd.py."""

import copy
import io
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from fastreg.optim import AdamW, param_groups
from tests.optim.support import by_hand, parameter, tensor_lists, total, twin, untouched
from tests.support import assert_close, in_form, unchanged

pytestmark = pytest.mark.usefixtures("backend")


@given(
    tensors=tensor_lists,
    shared=st.fixed_dictionaries(
        {
            "betas": st.sampled_from([(0.9, 0.999), (0.0, 0.5), (0.5, 0.0)]),
            "weight_decay": st.sampled_from([0, 0.1]),
            "amsgrad": st.booleans(),
            "maximize": st.booleans(),
        }
    ),
    own=st.fixed_dictionaries(
        {
            "l1": st.sampled_from([0, 0.5]),
            "l1_mode": st.sampled_from(["penalty", "proximal"]),
            "max_norm": st.sampled_from([None, 2.0]),
        }
    ),
    kahan=st.booleans(),
    limit=st.sampled_from([None, 3.0]),
)
def test_matches_float64(tensors, shared, own, kahan, limit):
    params = [
        nn.Parameter(in_form(torch.randn(s).to(dtype), form)) for s, dtype, form, _ in tensors
    ]
    # With a small eps, a gradient near zero would magnify every rounding error.
    shared = shared | {"lr": 0.1, "eps": 0.05}
    ours = AdamW(params, **shared, **own, kahan=kahan, max_grad_norm=limit)
    for _ in range(2):
        for param, (*_, form) in zip(params, tensors, strict=True):
            param.grad = in_form(torch.randn_like(param), form)
        # Each step starts from our own state, so that it is judged by one step's rounding.
        twins = [twin(param, torch.float64) for param in params]
        stock = torch.optim.AdamW(twins, **shared, foreach=False)
        for param, other in zip(params, twins, strict=True):
            other.data.copy_(total(ours, param))
            for name, value in ours.state.get(param, {}).items():
                stock.state[other][name] = value.to(torch.double, copy=True)
        versions = [param._version for param in params]
        with unchanged(*(param.grad for param in params)):
            ours.step()
        if limit:
            norm = torch.cat([other.grad.flatten() for other in twins]).norm()
            assert_close(ours.grad_norm, norm, arithmetic=torch.float32)
            nn.utils.clip_grads_with_norm_(twins, limit, ours.grad_norm)
        by_hand(stock, **own)

        for param, other, version in zip(params, twins, versions, strict=True):
            assert param._version > version
            # As with renorm_ after a step, max-norm starts from a rounded weight and its norm.
            again = torch.finfo(param.dtype).eps * other.detach().abs() * bool(own["max_norm"])
            assert_close(param, other, 4, slack=0 if kahan else again)
            wide = kahan and param.element_size() == 2
            if wide:
                assert_close(total(ours, param).float(), other, 4)
            state, expected = dict(ours.state[param]), stock.state[other]
            assert state.pop("step").item() == expected["step"].item()
            assert state.keys() - {"compensation"} == expected.keys() - {"step", "compensation"}
            for name in state.keys() - {"compensation"}:
                assert state[name].dtype == (torch.float32 if wide else param.dtype)
                assert_close(state[name], expected[name], 4)


def test_a_long_run_with_the_defaults_follows_stock():
    weight = parameter(torch.randn(5, 7, dtype=torch.float64))
    other = twin(weight)
    optimizers = AdamW([weight]), torch.optim.AdamW([other], foreach=False)
    for _ in range(30):
        weight.grad = torch.randn_like(weight) * torch.logspace(-10, 2, 7, dtype=torch.float64)
        other.grad = weight.grad
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(weight, other, rtol=0, atol=1e-13)
    assert isinstance(optimizers[0], torch.optim.AdamW)
    assert optimizers[0].defaults.items() >= torch.optim.AdamW([other]).defaults.items()


def test_decay_comes_first():
    weight = parameter(torch.ones(3), 1)
    AdamW([weight], lr=0.1, weight_decay=0.5).step()
    assert weight.tolist() == pytest.approx([0.85] * 3, abs=1e-6)


def test_amsgrad_keeps_the_largest_second_moment():
    weight = parameter(torch.ones(3), 1)
    optimizer = AdamW([weight], 0.1, (0.5, 0.5), weight_decay=0, amsgrad=True)
    optimizer.step()
    weight.grad.zero_()
    optimizer.step()
    assert weight.tolist() == pytest.approx([0.859175] * 3, abs=1e-6)


@pytest.mark.large
def test_decay_and_moments_do_not_stall_in_bfloat16():
    decayed, pushed = (parameter(torch.ones(3, dtype=torch.bfloat16), grad) for grad in (0, 1))
    optimizer = AdamW([decayed, pushed], lr=1e-3, weight_decay=0.1)
    for _ in range(1000):
        optimizer.step()
    assert decayed.tolist() == pytest.approx([0.9048] * 3, abs=2**-8)
    assert optimizer.state[pushed]["exp_avg_sq"].tolist() == pytest.approx([0.6323] * 3, abs=1e-4)


@pytest.mark.parametrize("kahan", [True, False])
def test_tiny_float16_gradients(kahan):
    weight = parameter(torch.ones(2, dtype=torch.float16), 0)
    weight.grad[1] = 1e-4
    AdamW([weight], kahan=kahan).step()
    assert torch.equal(weight, torch.tensor([1, 0.999], dtype=torch.float16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_float32_state_is_loaded_exactly_and_copied(dtype):
    weight = parameter(torch.randn(9, 11).to(dtype))
    first = AdamW([weight], amsgrad=True, l1=0.01, max_norm=3)
    first.step()
    torch.save(first.state_dict(), file := io.BytesIO())
    checkpoint = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    other = twin(weight)
    second = AdamW([other])
    second.load_state_dict(checkpoint)
    with unchanged(*checkpoint["state"][0].values()):
        second.step()
    first.step()
    assert torch.equal(other, weight)
    torch.testing.assert_close(second.state[other], first.state[weight], rtol=0, atol=0)


@pytest.mark.parametrize("kinds", [(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_checkpoints_move_between_stock_and_ours(kinds, dtype):
    weight = parameter(torch.randn(5, 3).to(dtype))
    source = kinds[0]([weight], 0.1, (0.8, 0.9), 1e-3, 0.2, amsgrad=True)
    source.step()
    weight.grad = torch.randn_like(weight)
    other = twin(weight)
    target = kinds[1]([other])
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    source.step()
    target.step()
    torch.testing.assert_close(other, weight, rtol=0, atol=8 * torch.finfo(dtype).eps)
    assert target.state[other]["step"] == 2


def test_own_options_survive_a_stock_checkpoint_with_a_plain_step_count():
    weight = parameter(torch.ones(2, 2))
    stock = torch.optim.AdamW([weight], lr=0.7)
    stock.step()
    checkpoint = copy.deepcopy(stock.state_dict())
    checkpoint["state"][0]["step"] = 41
    optimizer = AdamW([{"params": [weight], "l1": 0.5}], max_norm=3, kahan=False, max_grad_norm=2)
    optimizer.load_state_dict(checkpoint)
    expected = {"lr": 0.7, "l1": 0.5, "max_norm": 3, "kahan": False, "max_grad_norm": 2}
    assert optimizer.param_groups[0].items() >= expected.items()
    optimizer.step()
    assert optimizer.state[weight]["step"] == 42


def test_elements_are_paired_by_index_and_nothing_else_is_written():
    base = torch.ones(8, 4)
    weight = nn.Parameter(base[::2])
    weight.grad = in_form(torch.ones(4, 4).triu(), "reversed")
    AdamW([weight], lr=0.5, weight_decay=0).step()
    torch.testing.assert_close(base[::2], 1 - torch.ones(4, 4).triu() / 2)
    assert (base[1::2] == 1).all()


def test_each_parameter_counts_its_own_steps():
    early, late = parameter(torch.ones(3), 1), nn.Parameter(torch.ones(3))
    optimizer = AdamW([early, late], lr=0.1, weight_decay=0.5)
    with unchanged(late):
        optimizer.step()
    assert late not in optimizer.state
    late.grad = torch.ones(3)
    optimizer.step()
    assert [optimizer.state[param]["step"].item() for param in (early, late)] == [2, 1]
    assert late.tolist() == pytest.approx([0.85] * 3, abs=1e-6)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_takes_two_steps():
    weight = parameter(torch.randn(5))
    other = twin(weight)
    ours, stock = AdamW([weight, weight], 0.1), torch.optim.AdamW([other] * 2, 0.1, foreach=False)
    ours.step()
    stock.step()
    torch.testing.assert_close(
        (weight, ours.state[weight]), (other, stock.state[other]), check_device=False
    )


@pytest.mark.parametrize("tensors", [False, True])
def test_schedulers_closures_hooks_and_new_groups(tensors):
    results = []
    for kind, how in (AdamW, {"foreach": True}), (torch.optim.AdamW, {"foreach": False}):
        a, b, events = nn.Parameter(torch.ones(5)), nn.Parameter(torch.ones(3)), []
        lr, *betas = (torch.tensor([x], device="cpu") if tensors else x for x in (0.1, 0.75, 0.875))
        optimizer = kind([a], lr, tuple(betas), **how)
        optimizer.add_param_group({"params": b, "weight_decay": 0.5, "lr": 0.2})
        optimizer.register_step_pre_hook(lambda *_, events=events: events.append(-1.0))
        optimizer.register_step_post_hook(lambda *_, events=events: events.append(-2.0))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, [0.1, 0.2], total_steps=6, cycle_momentum=not tensors
        )

        def closure(optimizer=optimizer, a=a, b=b):
            optimizer.zero_grad()
            loss = a.square().sum() + b.sin().sum()
            loss.backward()
            return loss.item()

        for _ in range(5):
            events.append(optimizer.step(closure))
            scheduler.step()
        results.append((a, b, torch.tensor(events)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("count", [20, pytest.param(700, marks=pytest.mark.large)])
def test_complex_and_many_parameters(count):
    params = [parameter(torch.randn(k % 5)) for k in range(count)]
    params.append(parameter(torch.randn(4, 3, dtype=torch.complex64).T))
    twins = [twin(param) for param in params]
    ours = AdamW(params, 0.1, amsgrad=True, max_grad_norm=1)
    stock = torch.optim.AdamW(twins, 0.1, amsgrad=True, foreach=False)
    nn.utils.clip_grad_norm_(twins, 1)
    for optimizer in (ours, stock) * 2:
        optimizer.step()
    torch.testing.assert_close(params, twins)
    torch.testing.assert_close(
        ours.state_dict()["state"], stock.state_dict()["state"], check_device=False
    )


def test_a_sparse_gradient_is_refused_before_anything_changes():
    dense, sparse = parameter(torch.ones(2)), parameter(torch.ones(2))
    sparse.grad = sparse.grad.to_sparse()
    optimizer = AdamW([dense, sparse])
    with untouched(optimizer), pytest.raises(RuntimeError, match="does not support sparse"):
        optimizer.step()


def test_it_takes_param_groups_and_a_step_that_only_creates_state_moves_nothing():
    model = nn.Linear(40, 3, dtype=torch.bfloat16)
    optimizer = AdamW(param_groups(model, l1=0.1, max_norm=0.1), max_grad_norm=1)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.01, 0]
    with unchanged(*model.parameters()):
        assert get_optimizer_state_dict(model, optimizer)["state"].keys() == {"weight", "bias"}


def test_the_state_follows_a_model_that_changes_layout_and_dtype():
    ours = nn.Conv2d(3, 4, 3)
    stock = copy.deepcopy(ours).double()
    optimizers = AdamW(ours.parameters(), 0.1), torch.optim.AdamW(stock.parameters(), 0.1)
    for change in (
        {"dtype": torch.float32},
        {"memory_format": torch.channels_last},
        {"dtype": float},
    ):
        ours.to(**change)
        grad = torch.randn(4, 3, 3, 3)
        for model, optimizer in zip((ours, stock), optimizers, strict=True):
            model.weight.grad = grad.to(model.weight.dtype)
            optimizer.step()
        assert_close(ours.weight, stock.weight, 1, arithmetic=torch.float32)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lr", -1.0, "lr must be finite and >= 0"),
        ("eps", math.nan, "eps must be finite and >= 0"),
        ("weight_decay", math.inf, "weight_decay must be finite and >= 0"),
        ("l1", -1, "l1 must be finite and >= 0"),
        ("max_norm", 0, "max_norm must be positive"),
        ("l1_mode", "lasso", "l1_mode must be"),
        ("betas", (1.0, 0.9), r"betas\[0\] must be in \[0, 1\)"),
        ("betas", (0.9, math.nan), r"betas\[1\] must be in \[0, 1\)"),
        ("betas", (0.9, torch.tensor(-0.5)), r"betas\[1\] must be in \[0, 1\)"),
        ("betas", (0.9, torch.zeros(2)), r"a tensor betas\[1\] must have one element"),
        ("betas", ("0.9", 0.9), r"betas\[0\] must be a number"),
        ("betas", 0.9, "betas must be two numbers"),
        ("betas", (0.9, 0.9, 0.9), "betas must be two numbers"),
    ],
)
def test_bad_hyperparameter(name, value, message):
    a, b = parameter(torch.ones(2)), parameter(torch.ones(2))
    refused = pytest.raises((ValueError, TypeError), match=f"fastreg.optim.AdamW: {message}")
    with refused:
        AdamW([a], **{name: value})
    with refused:
        AdamW([{"params": [a], name: value}])
    optimizer = AdamW([{"params": [a]}, {"params": [b]}])
    optimizer.param_groups[1][name] = value
    with unchanged(a, b), refused:
        optimizer.step()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"exp_avg_sq": torch.ones(1)}, r"exp_avg_sq must have shape \[5\], got \[1\]"),
        ({"max_exp_avg_sq": torch.ones(6)}, r"max_exp_avg_sq must have shape \[5\]"),
        ({"step": torch.ones(2)}, "step must have one element"),
        ({"step": None}, "has exp_avg(_sq)? but no step"),
        ({"exp_avg": None}, "has step but no exp_avg"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_state_that_does_not_fit_changes_nothing(damage, message, dtype):
    a, b = parameter(torch.ones(2)), parameter(torch.ones(5, dtype=dtype))
    optimizer = AdamW([a, b], amsgrad=True)
    optimizer.step()
    checkpoint = copy.deepcopy(optimizer.state_dict())
    checkpoint["state"][1] |= damage
    with untouched(optimizer), pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    optimizer.state[b] |= damage
    with untouched(optimizer), pytest.raises(RuntimeError, match=message):
        optimizer.step()


@pytest.mark.parametrize("kind", ["SGD", "RMSprop", "Adamax", "negative count"])
def test_a_foreign_checkpoint_is_refused_and_changes_nothing(kind):
    weight = parameter(torch.ones(3), 1)
    optimizer, source = AdamW([weight]), getattr(torch.optim, kind, AdamW)([twin(weight)])
    optimizer.step()
    source.step()
    checkpoint = source.state_dict()
    if kind == "negative count":
        checkpoint["state"][0]["step"].fill_(-1)
    refused = pytest.raises(ValueError, match=r"not from an AdamW optimizer|step must be finite")
    with untouched(optimizer), refused:
        optimizer.load_state_dict(checkpoint)


def test_inside_a_compiled_function():
    weight = nn.Parameter(torch.ones(3))
    optimizer = AdamW([weight], lr=0.1, weight_decay=0, max_grad_norm=1)

    @torch.compile(backend="eager")
    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    step()
    step()
    assert weight.tolist() == pytest.approx([0.8] * 3, abs=1e-6)
    assert optimizer.grad_norm.item() == pytest.approx(3**0.5)


def test_a_pickle_names_the_public_class():
    assert b"cfastreg.optim\nAdamW\n" in pickle.dumps(AdamW([parameter(torch.ones(1))]), protocol=2)


def test_differentiable():
    def two_steps(kind, start, grad):
        weight = start.clone()
        optimizer = kind([weight], 0.1, eps=0.1, amsgrad=True, differentiable=True)
        for scale in 1, -0.5:
            weight.grad = grad * scale
            optimizer.step()
        return weight

    inputs = [torch.randn(4, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    with torch.no_grad():
        expected = two_steps(
            lambda *a, **k: torch.optim.AdamW(*a, **k | {"differentiable": False}), *inputs
        )
    torch.testing.assert_close(two_steps(AdamW, *inputs), expected)
    assert torch.autograd.gradcheck(lambda *tensors: two_steps(AdamW, *tensors), inputs)
