import copy
import math
import pickle
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from fastreg.optim import SGD
from tests.optim.support import by_hand, parameter, tensor_lists, total, twin, untouched
from tests.support import assert_close, in_form, unchanged

pytestmark = pytest.mark.usefixtures("backend")


@given(
    tensors=tensor_lists,
    motion=st.sampled_from(
        [
            {},
            {"momentum": 0.9},
            {"momentum": 0.5, "dampening": 0.5},
            {"momentum": 0.9, "nesterov": True},
        ]
    ),
    shared=st.fixed_dictionaries(
        {"weight_decay": st.sampled_from([0, 0.1]), "maximize": st.booleans()}
    ),
    own=st.fixed_dictionaries(
        {
            "l1": st.sampled_from([0, 0.5]),
            "l1_mode": st.sampled_from(["penalty", "proximal"]),
            "max_norm": st.sampled_from([None, 2.0]),
            "decoupled_weight_decay": st.booleans(),
        }
    ),
    kahan=st.booleans(),
)
def test_matches_float64(tensors, motion, shared, own, kahan):
    params = [
        nn.Parameter(in_form(torch.randn(s).to(dtype), form)) for s, dtype, form, _ in tensors
    ]
    ours = SGD(params, 0.1, **motion, **shared, **own, kahan=kahan)
    for _ in range(3):
        for param, (*_, form) in zip(params, tensors, strict=True):
            param.grad = in_form(torch.randn_like(param), form)
        # Each step starts from our own state, so that it is judged by one step's rounding.
        twins = [twin(param, torch.float64) for param in params]
        stock = torch.optim.SGD(twins, 0.1, **motion, **shared, foreach=False)
        for param, other in zip(params, twins, strict=True):
            other.data.copy_(total(ours, param))
            if "momentum_buffer" in ours.state.get(param, {}):
                buffer = ours.state[param]["momentum_buffer"]
                stock.state[other]["momentum_buffer"] = buffer.to(torch.double, copy=True)
        by_hand(stock, **own)
        versions = [param._version for param in params]
        with unchanged(*(param.grad for param in params)):
            ours.step()
        for param, other, version in zip(params, twins, versions, strict=True):
            assert param._version > version
            # As with renorm_ after a step, max-norm starts from a rounded weight and its norm.
            again = torch.finfo(param.dtype).eps * other.detach().abs() * bool(own["max_norm"])
            assert_close(param, other, 4, slack=0 if kahan else again)
            if kahan and param.element_size() == 2:
                assert_close(total(ours, param).float(), other, 4)
            if motion:
                assert_close(
                    *(o.state[p]["momentum_buffer"] for o, p in ((ours, param), (stock, other))), 4
                )


def test_each_parameters_first_step_ignores_dampening():
    early, late = parameter(torch.ones(3), 1), nn.Parameter(torch.ones(3))
    optimizer = SGD([early, late], lr=1, momentum=0.25, dampening=0.5)
    optimizer.step()
    assert late not in optimizer.state
    late.grad = torch.ones(3)
    optimizer.step()
    assert (early[0].item(), late[0].item()) == (-0.75, 0)


@pytest.mark.parametrize("dampening", [0, 0.5])
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler(dampening, unscale_first, fused):
    weight = nn.Parameter(torch.ones(40, 2))
    optimizer = SGD([weight], lr=0.1, momentum=0.9, dampening=dampening, fused=fused)
    scaler = torch.amp.GradScaler(weight.device.type)
    second = 0.9 - 0.1 * (1.9 - dampening)
    for slope, expected in (math.inf, 1), (1, 0.9), (math.nan, 0.9), (1, second):
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        weight.grad = in_form(weight.grad, "reversed")
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert_close(weight, torch.full((40, 2), expected))
        assert slope != 1 or (weight.grad == 1).all()
    if fused:  # else GradScaler refuses a step without gradients, as for torch's SGD
        optimizer.zero_grad()
        with unchanged(weight):
            scaler.step(optimizer)


@pytest.mark.parametrize(("fused", "seen"), [(None, 3), (False, 3), (True, 3 * 2**16)])
@pytest.mark.parametrize("duplicate", [lambda optimizer: optimizer, copy.deepcopy])
def test_a_hook_sees_unscaled_gradients_unless_fused(fused, seen, duplicate):
    optimizer = duplicate(SGD([nn.Parameter(torch.zeros(1))], lr=1, fused=fused))
    (weight,) = optimizer.param_groups[0]["params"]
    gradients = []
    optimizer.register_step_pre_hook(lambda *_: gradients.append(weight.grad.item()))
    scaler = torch.amp.GradScaler(weight.device.type)
    scaler.scale(3 * weight.sum()).backward()
    scaler.step(optimizer)
    assert (gradients, weight.item()) == ([seen], -3)


def interrupt_at_call(number):
    """A profile function that stands for Ctrl-C at that call of a tensor's hash."""
    calls = iter(range(number, -1, -1))

    def profile(frame, event, _):
        if event == "call" and frame.f_code is torch.Tensor.__hash__.__code__ and not next(calls):
            raise KeyboardInterrupt

    return profile


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_ctrl_c_is_raised_and_leaves_the_state_whole(earlier_steps):
    # Each weight with its momentum after 0, 1 and 2 steps.
    stages = [(0, None), (-1, 1), (-2.5, 1.5)]
    for number in range(100):
        params = [parameter(torch.zeros(1), 1) for _ in range(3)]
        optimizer = SGD(params, lr=1, momentum=0.5)
        for _ in range(earlier_steps):
            optimizer.step()
        profile = interrupt_at_call(number)
        sys.setprofile(profile)
        try:
            optimizer.step()
            raised = False
        except KeyboardInterrupt:
            raised = True
        finally:
            interrupted = sys.getprofile() is not profile  # Python removes one that raises
            sys.setprofile(None)
        assert raised == interrupted
        for param in params:
            buffer = optimizer.state.get(param, {}).get("momentum_buffer")
            assert (param.item(), buffer and buffer.item()) in stages[earlier_steps:][:2]
        if not interrupted:
            break
    assert 3 <= number < 99


def test_model_changes_layout_and_dtype_between_steps():
    ours = nn.Conv2d(3, 4, 3)
    stock = copy.deepcopy(ours).double()
    optimizers = SGD(ours.parameters(), 0.1, 0.9), torch.optim.SGD(stock.parameters(), 0.1, 0.9)
    for change in {}, {"memory_format": torch.channels_last}, {"dtype": torch.float64}:
        if change:
            ours.to(**change)
        grad = torch.randn(4, 3, 3, 3)
        for model, optimizer in zip((ours, stock), optimizers, strict=True):
            model.weight.grad = grad.to(model.weight.dtype)
            optimizer.step()
        assert_close(ours.weight, stock.weight, arithmetic=torch.float32)


def test_nothing_outside_a_view_is_written():
    memory = torch.ones(6, 40)
    SGD([parameter(memory[1:5:2, 3:37], 1), parameter(memory[0, :5], 1)], lr=1, momentum=0.9).step()
    expected = torch.ones(6, 40)
    expected[1:5:2, 3:37] = expected[0, :5] = 0
    assert torch.equal(memory, expected)


@pytest.mark.parametrize(
    ("steps", "lr", "expected"),
    [(200, 1e-3, 0.8), pytest.param(20_000, 1e-6, 0.98, marks=pytest.mark.large)],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_small_updates_add_up_in_16_bits(steps, lr, expected, dtype):
    weight = parameter(torch.ones(37, dtype=dtype), 1)
    optimizer = SGD([weight], lr=lr)
    for _ in range(steps):
        optimizer.step()
    assert torch.equal(weight, torch.full_like(weight, expected))
    assert optimizer.state[weight]["compensation"].dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("max_norm", [None, 1e4])
def test_a_stale_compensation_moves_no_weight(dtype, max_norm):
    weight = parameter(torch.full((7, 19), 512.0, dtype=dtype), 1)
    optimizer = SGD([weight], lr=0.1, max_norm=max_norm)
    optimizer.step()
    weight.data.uniform_(-2, 2)[0, :4] = torch.tensor([0, 1, -1, 2**-20])
    weight.grad.zero_()
    with unchanged(weight):
        optimizer.step()
    assert not optimizer.state[weight]["compensation"].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_compensation_stays_exactly_when_the_sum_rounds_to_the_weight(dtype):
    info = torch.finfo(dtype)
    values = torch.tensor([0, info.tiny * 4, 1, 1 + info.eps, 2 - info.eps, 300])
    values = torch.cat([values, -values]).to(dtype)
    # Around a quarter and a half of an ulp. The sum of the least excess is rounded to a tie.
    shares = torch.tensor([0.2, 0.25, 0.3, 0.499, 0.5, 0.5 + 2**-22, 0.501, 1, math.nan, math.inf])
    shares = torch.cat([shares, -shares])
    ulps = values.float().abs().clamp(min=2**-14).log2().floor().exp2() * info.eps
    rest = ulps[:, None] * shares
    weight = parameter(values[:, None].expand_as(rest).clone(), 0)
    current = (weight.float() + rest).to(dtype) == weight
    assert (rest.abs() > ulps[:, None] / 2)[current].any()
    optimizer = SGD([weight], lr=1)
    optimizer.state[weight]["compensation"] = rest.clone()
    with unchanged(weight):
        optimizer.step()
    assert torch.equal(optimizer.state[weight]["compensation"], rest.where(current, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tensor_lr", [False, True])
def test_creating_the_state_for_a_checkpoint_moves_no_weight(dtype, tensor_lr):
    model = nn.Linear(40, 3, dtype=dtype)
    lr = torch.tensor(0.1) if tensor_lr else 0.1
    own = {"l1": 0.1, "l1_mode": "proximal", "max_norm": 0.1, "decoupled_weight_decay": True}
    optimizer = SGD(model.parameters(), lr, momentum=0.9, weight_decay=0.1, **own)
    with unchanged(*model.parameters()):
        assert get_optimizer_state_dict(model, optimizer)["state"].keys() == {"weight", "bias"}


def test_a_schedule_may_miss_zero_by_a_rounding_error():
    weight = parameter(torch.ones(2, 2), 1)
    optimizer = SGD([weight], lr=0.01)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.3, end_factor=0, total_iters=3)
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] < 0
    with unchanged(weight):
        optimizer.step()
    SGD([weight]).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "RMSprop", "Adagrad", "other shape"])
def test_a_foreign_checkpoint_is_refused_and_changes_nothing(kind):
    weight = parameter(torch.ones(3), 1)
    optimizer = SGD([weight], lr=0.5, momentum=0.9)
    optimizer.step()
    if kind == "other shape":
        source = SGD([parameter(torch.ones(4))], momentum=0.9)
    else:
        source = getattr(torch.optim, kind)([twin(weight)])
    source.step()
    refused = pytest.raises(ValueError, match=r"not from an SGD optimizer|must have shape \[3\]")
    with untouched(optimizer), refused:
        optimizer.load_state_dict(source.state_dict())


@pytest.mark.parametrize("name", ["lr", "momentum", "weight_decay", "l1", "max_norm", "nesterov"])
def test_an_option_left_as_text_is_named(name):
    weight = parameter(torch.ones(2))
    refused = pytest.raises(TypeError, match=f"{name} must be .* got '1e-3'")
    with refused:
        SGD([weight], **{name: "1e-3"})
    with refused:
        SGD([{"params": [weight], name: "1e-3"}])


def test_own_checkpoint_resumes_exactly():
    weight = parameter(torch.randn(9, 11).bfloat16())
    first = SGD([weight], 1e-3, 0.9, l1=0.01, l1_mode="proximal", max_norm=3)
    first.step()
    other = twin(weight)
    other.data.zero_()
    second = SGD([other])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    other.data.copy_(weight)  # the model may be loaded after its optimizer
    third = pickle.loads(pickle.dumps(first))
    third.param_groups[0]["params"][0].grad = weight.grad
    for optimizer in first, second, third:
        optimizer.step()
    for optimizer in second, third:
        assert torch.equal(optimizer.param_groups[0]["params"][0], weight)
        torch.testing.assert_close(
            optimizer.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0
        )


@pytest.mark.parametrize("kinds", [(SGD, torch.optim.SGD), (torch.optim.SGD, SGD)])
def test_checkpoints_move_between_stock_and_ours(kinds):
    weight = parameter(torch.randn(5, 3))
    source = kinds[0]([weight], 0.1, 0.9, weight_decay=0.01, nesterov=True)
    source.step()
    other = twin(weight)
    target = kinds[1]([other])
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    source.step()
    target.step()
    assert_close(other, weight)


def test_own_options_survive_a_checkpoint_that_lacks_them():
    weight = parameter(torch.ones(2, 2))
    optimizer = SGD([{"params": [weight], "l1": 0.5}], max_norm=3)
    checkpoint = torch.optim.SGD([weight], lr=0.7).state_dict()
    optimizer.load_state_dict(checkpoint)
    group = optimizer.param_groups[0]
    assert (group["lr"], group["l1"], group["max_norm"]) == (0.7, 0.5, 3)
    checkpoint["param_groups"][0]["lr"] = -1
    with pytest.raises(ValueError, match="lr"):
        optimizer.load_state_dict(checkpoint)
    assert optimizer.param_groups[0]["lr"] == 0.7


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_schedulers_closures_hooks_and_new_groups(tensor_lr):
    results = []
    for kind, how in (SGD, {"foreach": True, "fused": True}), (torch.optim.SGD, {"foreach": False}):
        a, b, events = nn.Parameter(torch.ones(5)), nn.Parameter(torch.ones(3)), []
        optimizer = kind([a], torch.tensor([0.1]) if tensor_lr else 0.1, 0.9, **how)
        optimizer.add_param_group({"params": b, "weight_decay": 0.5, "lr": 0.2})
        optimizer.register_step_pre_hook(lambda *_, events=events: events.append(-1.0))
        optimizer.register_step_post_hook(lambda *_, events=events: events.append(-2.0))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], total_steps=6)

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


def test_a_subclass_runs_hooks_once_and_the_profiler_sees_a_step():
    class Custom(SGD):
        def step(self, closure=None):
            return super().step(closure)

    for kind in SGD, Custom:
        optimizer, calls = kind([parameter(torch.ones(2))]), []
        with torch.autograd.profiler.profile() as profile:
            optimizer.step()
        names = [event.name for event in profile.function_events]
        assert names.count(f"Optimizer.step#{kind.__name__}.step") == 1
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        optimizer.step()
        assert calls == [1]


@pytest.mark.parametrize("count", [20, pytest.param(5000, marks=pytest.mark.large)])
def test_sparse_complex_and_many_parameters(count):
    params = [parameter(torch.randn(k % 5)) for k in range(count)]
    params += [parameter(torch.randn(4, 3, dtype=torch.complex64)), parameter(torch.randn(6, 2))]
    params[-1].grad = (params[-1].grad * (torch.arange(6) % 2)[:, None]).to_sparse(1)
    twins = [twin(param) for param in params]
    optimizers = SGD(params, 0.1, 0.9), torch.optim.SGD(twins, 0.1, 0.9, foreach=False)
    for optimizer in optimizers * 2:
        optimizer.step()
    torch.testing.assert_close(*(torch.cat([p.flatten() for p in ps]) for ps in (params, twins)))


def test_regularizers_reach_rows_without_a_sparse_gradient():
    dense = parameter(torch.randn(6, 2), 0)
    dense.grad[1] = 1
    sparse = twin(dense)
    sparse.grad = dense.grad.to_sparse(1)
    for param in dense, sparse:
        SGD([param], 0.1, 0.9, weight_decay=0.1, l1=0.1, max_norm=1).step()
    torch.testing.assert_close(sparse, dense)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_parameters_that_share_memory_are_stepped_in_order():
    results = []
    for kind in SGD, torch.optim.SGD:
        torch.manual_seed(0)
        memory, twice = torch.randn(60_000), parameter(torch.randn(40_000))
        params = [twice, parameter(memory[:50_000]), twice, parameter(memory[9_000:])]
        optimizer = kind(params, 0.1, 0.9, weight_decay=0.5, foreach=False)
        optimizer.step()
        optimizer.step()
        results.append((memory, twice))
    torch.testing.assert_close(*results)


def test_l1_does_not_push_a_zero_and_proximal_makes_zeros():
    start = torch.tensor([0.0, -0.0, 0.01, -0.01, 1.0])
    for mode, expected in ("penalty", [0, 0, -0.04, 0.04, 0.95]), ("proximal", [0, 0, 0, 0, 0.95]):
        weight = parameter(start.clone(), 0)
        SGD([weight], lr=0.1, l1=0.5, l1_mode=mode).step()
        torch.testing.assert_close(weight.detach(), torch.tensor(expected), atol=0, rtol=1e-6)


@pytest.mark.parametrize("shape", [(3, 400_001), (5, 7, 3, 3)], ids=str)
def test_max_norm(shape):
    value = in_form(torch.randn(shape), "channels_last")
    value[0], value[1] = 0, value[1] * 1e-4
    weight, bias = parameter(value.clone(), 0), parameter(torch.full((4,), 9.0), 0)
    with unchanged(weight[:2], bias):
        SGD([weight, bias], max_norm=0.5).step()
    assert_close(weight, value.double().renorm(2, 0, 0.5))


@pytest.mark.parametrize("row", [1, 2, 3, 9, 15, 16, 17, 147, 8193])
def test_max_norm_scales_only_the_rows_beyond_it(row, threads):
    value = torch.randn(40_000 // row + 1, row)
    norms = torch.tensor([0.4, 3, 0.6])[torch.arange(len(value)) % 3]
    value *= (norms / value.norm(dim=1)).unsqueeze(1)
    results = []
    for count in 1, 3:
        threads(count)
        weight = parameter(value.clone(), 0)
        with unchanged(weight[::3]):
            SGD([weight], max_norm=0.5).step()
        results.append(weight)
    assert_close(results[0], value.double().renorm(2, 0, 0.5))
    assert torch.equal(*results)


def test_max_norm_keeps_the_compensation_of_other_rows():
    value = torch.tensor([[1.0], [9.0]], dtype=torch.bfloat16)
    weight = parameter(value, 1)
    optimizer = SGD([weight], lr=2**-40, max_norm=2)
    optimizer.step()
    assert weight.tolist() == [[1], [2]]
    assert optimizer.state[weight]["compensation"][0] == -(2**-40)


@pytest.mark.parametrize("value", [-1.0, math.nan])
@pytest.mark.parametrize(
    "name", ["lr", "momentum", "dampening", "weight_decay", "l1", "max_norm", "l1_mode"]
)
def test_bad_hyperparameter(name, value):
    a, b = parameter(torch.ones(2)), parameter(torch.ones(2))
    refused = pytest.raises(ValueError, match=f"{name} must be .* got {value}")
    with refused:
        SGD([a], **{name: value})
    with refused:
        SGD([{"params": [a], name: value}])
    optimizer = SGD([{"params": [a]}, {"params": [b]}])
    optimizer.param_groups[1][name] = value
    with unchanged(a, b), refused:
        optimizer.step()


def test_state_of_the_wrong_shape_changes_nothing():
    a, b = parameter(torch.ones(2)), parameter(torch.ones(50))
    optimizer = SGD([a, b], momentum=0.9)
    optimizer.state[b]["momentum_buffer"] = torch.ones(1)
    with (
        unchanged(a, b),
        pytest.raises(RuntimeError, match=r"momentum_buffer must have shape \[50\]"),
    ):
        optimizer.step()
    assert a not in optimizer.state


def test_differentiable():
    def two_steps(kind, start, grad):
        weight = start.clone()
        weight.grad = grad
        optimizer = kind([weight], 0.1, 0.9, weight_decay=0.2, differentiable=True)
        optimizer.step()
        optimizer.step()
        return weight

    inputs = [torch.randn(4, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    ours, stock = (two_steps(kind, *inputs) for kind in (SGD, torch.optim.SGD))
    torch.testing.assert_close(ours, stock)
    torch.testing.assert_close(
        *(torch.autograd.grad(w.square().sum(), inputs) for w in (ours, stock))
    )
