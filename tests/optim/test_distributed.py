"""AdamW and clipping on two Gloo processes, against one process with the joined batch."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed, nn

from fastreg.optim import SGD, AdamW, param_groups
from tests import backends
from tests.nn.test_distributed import gathered, on_both, own, sharded  # noqa: F401 (a fixture)

KINDS = {"sgd": partial(SGD, momentum=0.9), "adamw": partial(AdamW, eps=1e-3, amsgrad=True)}
OPTIONS = {"lr": 0.1, "weight_decay": 0.1, "l1": 0.01, "max_norm": 0.5, "max_grad_norm": 0.5}


def network():
    """One rank's shard of the last layer is empty."""
    return nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)).double()


def assert_same_on_both_ranks(value):
    values = [torch.empty_like(value) for _ in range(2)]
    distributed.all_gather(values, value)
    assert values[0].item() == values[1].item()


def check_training(rank, wrapper, kind):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    single = network()
    model = copy.deepcopy(single)
    if "fsdp" in wrapper:
        wrapped = sharded(model, columns=wrapper == "fsdp-columns")
    else:
        wrapped = nn.parallel.DistributedDataParallel(model)
    theirs = KINDS[kind](param_groups(single), **OPTIONS)
    if wrapper == "zero":
        ours = ZeroRedundancyOptimizer(param_groups(model), KINDS[kind], **OPTIONS)
    else:
        ours = KINDS[kind](param_groups(model), **OPTIONS)
    local = ours.optim if wrapper == "zero" else ours

    for x in torch.randn(3, 8, 6).double():
        (single(x) - 1).square().sum().backward()
        (2 * (wrapped(own(rank, x, (3, 5))) - 1).square().sum()).backward()
        for optimizer in ours, theirs:
            optimizer.step()
            optimizer.zero_grad()
        assert theirs.grad_norm > OPTIONS["max_grad_norm"]
        torch.testing.assert_close(local.grad_norm, theirs.grad_norm)
        assert_same_on_both_ranks(local.grad_norm)
    torch.testing.assert_close(gathered(model.state_dict()), single.state_dict())
    for param, twin in zip(model.parameters(), single.parameters(), strict=True):
        if wrapper != "zero" or param in local.state:
            torch.testing.assert_close(gathered(local.state[param]), theirs.state[twin])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrapper", ["ddp", "zero", "fsdp", "fsdp-columns"])
def test_training_equals_one_process(on_both, wrapper, kind):  # noqa: F811
    on_both(check_training, wrapper, kind)


def test_fsdp_on_the_reference(on_both):  # noqa: F811
    on_both(check_training, "fsdp", "adamw", backend="reference")


def check_placements(rank):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    # The whole gradients are [1, 2], [2], [1 + 2] and [4], times a size whose square overflows.
    params = [nn.Parameter(torch.ones(1))]
    params[0].grad = torch.tensor([4e30])
    for cut, value in (Shard(0), rank + 1), (Replicate(), 2), (Partial(), rank + 1):
        held = Replicate() if cut.is_partial() else cut
        params.append(nn.Parameter(DTensor.from_local(torch.ones(1), mesh, [held])))
        params[-1].grad = DTensor.from_local(torch.tensor([value * 1e30]), mesh, [cut])
    optimizer = SGD(params, lr=1, max_grad_norm=34**0.5)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(34**0.5 * 1e30)
    weights = torch.cat(list(gathered(dict(enumerate(params))).values()))
    assert weights.tolist() == pytest.approx([-3, 0, -1, -1, -2], abs=1e-5)

    # One rank's overflow stops both.
    params[1].grad.to_local().fill_(torch.inf if rank else 1)
    optimizer.step()
    assert optimizer.grad_norm.isinf()
    assert torch.equal(torch.cat(list(gathered(dict(enumerate(params))).values())), weights)


@pytest.mark.parametrize("name", [backends.CPU[0], "reference"])
def test_each_element_of_a_dtensor_counts_once(on_both, name):  # noqa: F811
    on_both(check_placements, backend=name)


@mock.patch.object(AdamW, "_step_in_pytorch", None)
def check_checkpoint(rank, folder):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict as states

    single = network().bfloat16()
    model = sharded(copy.deepcopy(single))
    ours, theirs = (AdamW(param_groups(m), lr=0.1, max_grad_norm=1e3) for m in (model, single))

    def step():
        for param, twin in zip(model.parameters(), single.parameters(), strict=True):
            twin.grad = torch.randn_like(twin)
            param.grad = distributed.tensor.distribute_tensor(
                twin.grad, param.device_mesh, param.placements
            )
        for optimizer in ours, theirs:
            optimizer.step()
            optimizer.zero_grad()

    step()
    step()
    checkpoint.save(states.get_optimizer_state_dict(model, ours), checkpoint_id=folder)
    ours = AdamW(param_groups(model), max_grad_norm=1)
    saved = states.get_optimizer_state_dict(model, ours)
    checkpoint.load(saved, checkpoint_id=folder)
    states.set_optimizer_state_dict(model, ours, saved)
    step()
    for param, twin in zip(model.parameters(), single.parameters(), strict=True):
        assert torch.equal(param.full_tensor(), twin)
        assert ours.state[param]["step"] == 3
        torch.testing.assert_close(gathered(ours.state[param]), theirs.state[twin], rtol=0, atol=0)


def test_shards_run_on_the_kernels_and_survive_a_checkpoint(on_both, tmp_path):  # noqa: F811
    on_both(check_checkpoint, tmp_path)


def check_fsdp1(rank, use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(
        network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    model(torch.ones(2, 6).double()).sum().backward()
    with pytest.raises(RuntimeError, match="Call the model's clip_grad_norm_"):
        AdamW(model.parameters(), max_grad_norm=1).step()
    optimizer = AdamW(model.parameters())
    optimizer.step()
    assert optimizer.state


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_cannot_give_the_norm(on_both, use_orig_params):  # noqa: F811
    on_both(check_fsdp1, use_orig_params)
