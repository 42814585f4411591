"""Two Gloo processes on loopback, against one process with the joined batch."""

import copy
import datetime
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg._compile import backend as fuser
from fastreg.nn import NormAct, SyncBatchNorm
from tests import backends
from tests.compile.replay import Replay
from tests.support import (
    Forgets,
    all_dtypes,
    assert_close,
    batch_norm_definition,
    exact,
    in_form,
    leaf,
    split_batch_norm,
)


def join(path, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{path}", datetime.timedelta(seconds=120), world_size=2, rank=rank
    )


def on_rank(check, backend, *arguments):
    torch.manual_seed(0)
    torch.compiler.reset()
    with backends.using(backend):
        check(distributed.get_rank(), *arguments)


@pytest.fixture(scope="module")
def on_both(tmp_path_factory):
    """on_both(check, *arguments) calls check(rank, *arguments) in each process."""
    path, spawn = tmp_path_factory.mktemp("gloo") / "store", multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn, join, (path, 0)) as first,
        ProcessPoolExecutor(1, spawn, join, (path, 1)) as second,
    ):

        def run(check, *arguments, backend=backends.CPU[0]):
            for job in [
                pool.submit(on_rank, check, backend, *arguments) for pool in (first, second)
            ]:
                job.result()

        yield run


@all_dtypes
@pytest.mark.parametrize(
    ("shape", "form"),
    [((65,), "contiguous"), ((3, 7, 7), "channels_last"), ((2, 40, 41), "contiguous")],
)
def test_kernels_pool_uneven_batches(shape, form, dtype, kernels):
    sizes, centre = [0, 9, 1, 0, 30], 1e6 if dtype == torch.float32 else 3
    whole, grad = (torch.randn(sum(sizes), *shape) for _ in range(2))
    whole[10:] += 2
    whole, grad = (whole + centre).to(dtype), grad.to(dtype)
    weight, bias = torch.randn(2, shape[0], dtype=torch.promote_types(dtype, torch.float32))
    running = (*torch.ones(2, shape[0], dtype=weight.dtype), torch.tensor(1))
    parts, grads = ([in_form(t, form) for t in whole.split(sizes)] for whole in (whole, grad))
    y, dx, dw, db = zip(*split_batch_norm(parts, grads, weight, bias, running, "silu"), strict=True)

    inputs = [exact(t) for t in (whole, weight, bias)]
    mean, variance = torch.ones(2, shape[0], dtype=torch.float64)
    expected = F.silu(batch_norm_definition(inputs[0], (mean, variance), *inputs[1:], True, 0.5))
    wanted = torch.autograd.grad(expected, inputs, grad.double())
    assert_close(torch.cat(y), expected)
    assert_close(torch.cat(dx), wanted[0])
    terms = (grad.double().abs().sum() / shape[0]).item()
    assert_close(sum(dw), wanted[1], terms)
    assert_close(sum(db), wanted[2], terms)
    assert_close(running[0], mean)
    assert_close(running[1], variance)
    assert running[2] == 2


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.name().split("::")[1]
        if ("c10d" in op.namespace and name != "wait_tensor") or name == "_local_scalar_dense":
            self.seen.append(name)
        return op(*args, **kwargs or {})


def own(rank, whole, sizes):
    return whole.detach().split(sizes)[rank]


def total(tensor):
    distributed.all_reduce(tensor := tensor.clone())
    return tensor


def check_joined_batch(rank, sizes, kind, compiler):
    stock = nn.BatchNorm2d(3, momentum=None).double()
    nn.init.normal_(stock.weight), nn.init.normal_(stock.bias)
    norm = kind.convert_sync_batchnorm(copy.deepcopy(stock))
    block = NormAct(norm, "relu")
    if compiler is fuser:
        block = torch.compile(lambda x, r: (norm(x) + r).relu(), backend=fuser, fullgraph=True)
    elif compiler:
        block = torch.compile(block, backend=compiler, fullgraph=True)
    for _ in range(2):
        x, r, grad = (leaf(t) for t in torch.randn(3, sum(sizes), 3, 2, 5).double() * 2 + 1)
        y = (stock(x) + r).relu()
        expected = torch.autograd.grad(y, [x, r, *stock.parameters()], grad)
        inputs = [leaf(own(rank, t, sizes)) for t in (x, r)]
        ours = block(*inputs)
        found = torch.autograd.grad(ours, [*inputs, *norm.parameters()], own(rank, grad, sizes))
        found = [ours, *found[:2], *map(total, found[2:]), norm.state_dict()]
        parts = [own(rank, t, sizes) for t in (y, *expected[:2])]
        torch.testing.assert_close(found, [*parts, *expected[2:], stock.state_dict()])


@pytest.mark.parametrize("sizes", [(4, 4), (1, 6), (5, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("kernels_or_not", [backends.CPU[0], "reference"])
def test_joined_batch(on_both, sizes, kernels_or_not):
    on_both(check_joined_batch, sizes, SyncBatchNorm, None, backend=kernels_or_not)


def test_norm_act_synchronises_torchs_class(on_both):
    on_both(check_joined_batch, (2, 3), nn.SyncBatchNorm, None)


@pytest.mark.parametrize(
    ("sizes", "compiler"),
    [((2, 5), fuser), ((0, 5), fuser), ((3, 0), "aot_eager"), ((2, 5), "inductor")],
    ids=["fused", "fused-empty", "aot-empty", "inductor"],
)
def test_compiled(on_both, sizes, compiler):
    on_both(check_joined_batch, sizes, SyncBatchNorm, compiler)


def check_communication(rank):
    block, x = NormAct(SyncBatchNorm(3), "silu", 0.1, 0.1), leaf(torch.randn(4 * rank, 3))
    with Collectives() as forward:
        y = block(x)
    with Collectives() as backward:
        y.sum().backward()
    with Collectives() as evaluation:
        block.eval()(x).sum().backward()
    assert (forward.seen, backward.seen) == (["all_gather_into_tensor"], ["all_reduce"])
    assert evaluation.seen == []


def test_one_collective_each_way_and_no_host_read(on_both):
    on_both(check_communication)


def check_a_missing_gradient(rank):
    whole, grad = leaf(torch.randn(6, 3).double()), torch.randn(6, 3).double()
    grad[3:] = 0
    (expected,) = torch.autograd.grad(F.batch_norm(whole, None, None, training=True), whole, grad)
    x = leaf(own(rank, whole, 3))
    y = SyncBatchNorm(3).double()(x)
    (Forgets.apply(y) if rank else y).backward(grad[:3])
    torch.testing.assert_close(x.grad, own(rank, expected, 3))


def test_a_rank_with_no_gradient_still_takes_part(on_both):
    on_both(check_a_missing_gradient)


def check_statistics_that_stay(rank):
    norm, x = SyncBatchNorm(2), torch.full((1, 2), 9.0 + 2 * rank)
    x[0, 1] *= torch.inf if rank else 1
    checkpoint(norm, leaf(x), use_reentrant=False).sum().backward()
    torch.testing.assert_close(norm.running_mean, torch.tensor([1.0, 0.0]))
    torch.testing.assert_close(norm.running_var, torch.tensor([1.1, 1.0]))
    assert norm.num_batches_tracked == 1


@pytest.mark.parametrize("name", [backends.CPU[0], "reference"])
def test_neither_a_recomputation_nor_one_ranks_inf_moves_the_statistics(on_both, name):
    on_both(check_statistics_that_stay, backend=name)


def check_corners(rank):
    # A large mean, and one value a channel on each rank.
    whole = torch.tensor([[1e6 + 0.0625, 3.0], [1e6 + 1, -1.0]])
    y = SyncBatchNorm(2)(whole[rank, None])
    assert_close(y, F.batch_norm(whole.double(), None, None, training=True)[rank, None])

    # One value in all has no variance to record.
    norm = SyncBatchNorm(2)
    assert not norm(whole[:rank]).any()
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0, 0], [1, 1])

    # A group of one, and a group that this rank is not in.
    groups = [distributed.new_group([k]) for k in range(2)]
    x = torch.randn(5, 2) + rank
    alone = copy.deepcopy(SyncBatchNorm(2, process_group=groups[rank]))
    torch.testing.assert_close(alone(x), nn.BatchNorm1d(2)(x))
    with pytest.raises(ValueError, match="not in its process_group"):
        SyncBatchNorm(2, process_group=groups[1 - rank])(x)

    # Double backward.
    def penalty_gradient(norm, x):
        (grad,) = torch.autograd.grad(norm.double()(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    x = leaf(torch.randn(7, 2).double())
    torch.testing.assert_close(
        penalty_gradient(SyncBatchNorm(2), leaf(own(rank, x, (3, 4)))),
        own(rank, penalty_gradient(nn.BatchNorm1d(2), x), (3, 4)),
    )


@pytest.mark.parametrize("kernels_or_not", [backends.CPU[0], "reference"])
def test_corners(on_both, kernels_or_not):
    on_both(check_corners, backend=kernels_or_not)


class Layers(nn.Sequential):
    """Under a wrapper, Dynamo skips a forward() that is torch's own."""

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


class Network(nn.Sequential):
    """FSDP's hooks break the graph, and Dynamo gives up on a loop that has a break."""

    def forward(self, x):
        return self[2](self[1](self[0](x)))


def network():
    first = Layers(nn.Linear(6, 5), NormAct(nn.BatchNorm1d(5), "silu"))
    second = Layers(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True))
    return Network(first, second, nn.Linear(8, 1)).double()


def optimizer_for(model):
    groups = fastreg.optim.param_groups(model, weight_decay=0.01, l1=0.01, max_norm=0.5)
    return fastreg.optim.SGD(groups, lr=0.1, momentum=0.9, dampening=0.1)


def sharded(model, columns=False):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, init_device_mesh

    def place(param):
        return Shard(1) if columns and param.dim() == 2 and param.size(1) % 2 == 0 else None

    for module in model[0], model[1], model:
        fully_shard(
            module,
            mesh=init_device_mesh("cpu", (distributed.get_world_size(),)),
            shard_placement_fn=place,
        )
    return model


def gathered(tensors):
    return {k: t.full_tensor() if hasattr(t, "full_tensor") else t for k, t in tensors.items()}


def check_training(rank, wrapper, compiled):
    single = network()
    model = SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(single))
    wrapped = {
        "ddp": lambda: nn.parallel.DistributedDataParallel(model),
        "fsdp": lambda: sharded(model),
        "fsdp-columns": lambda: sharded(model, columns=True),
    }[wrapper]()
    if compiled:
        wrapped = torch.compile(wrapped, backend=fuser)
    ours, theirs, replay = optimizer_for(model), optimizer_for(single), Replay()
    for _ in range(3):
        # Two forward passes for each backward one, as DDP's broadcast of buffers must allow.
        batches = torch.randn(2, 8, 6).double()
        sum(single(x).square().sum() for x in batches).backward()
        with replay.recording():
            sum(2 * wrapped(own(rank, x, (3, 5))).square().sum() for x in batches).backward()
        for optimizer in ours, theirs:
            optimizer.step()
            optimizer.zero_grad()
    assert [a["activation"] for a in replay.calls] == ["silu", "relu"] * 6 * compiled
    torch.testing.assert_close(gathered(model.state_dict()), single.state_dict())
    for param, twin in zip(model.parameters(), single.parameters(), strict=True):
        torch.testing.assert_close(gathered(ours.state[param]), theirs.state[twin])
        buffer = ours.state[param]["momentum_buffer"]
        assert getattr(buffer, "placements", None) == getattr(param, "placements", None)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp-columns"])
def test_training_equals_one_process(on_both, wrapper, compiled):
    on_both(check_training, wrapper, compiled)


def check_buckets(rank):
    layers = [[nn.Linear(600, 600), nn.BatchNorm1d(600), nn.ReLU()] for _ in range(3)]
    model = Layers(*(layer for three in layers for layer in three)).double()
    twin, replay, x = copy.deepcopy(model), Replay(), torch.randn(4, 600).double()
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return fuser(graph, inputs)

    wrapped = nn.parallel.DistributedDataParallel(twin, bucket_cap_mb=1)
    with replay.recording():
        compiled = torch.compile(wrapped, backend=counting)
        compiled(x), replay.calls.clear()
        compiled(x).square().sum().backward()
    model(x).square().sum().backward()
    assert len(graphs) > 1
    assert [a["activation"] for a in replay.calls] == ["relu"] * 3
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (twin, model)))


def test_a_graph_that_ddp_cuts_at_its_buckets(on_both):
    on_both(check_buckets)


@mock.patch.object(fastreg.optim.SGD, "_step_in_pytorch", None)
def check_shards(rank):
    from torch.distributed.checkpoint import state_dict as checkpoints

    single = network().bfloat16()
    model = sharded(copy.deepcopy(single))
    ours, theirs = optimizer_for(model), optimizer_for(single)
    for param, twin in zip(model.parameters(), single.parameters(), strict=True):
        twin.grad = torch.randn_like(twin)
        param.grad = distributed.tensor.distribute_tensor(
            twin.grad, param.device_mesh, param.placements
        )
    versions = [param._version for param in model.parameters()]
    ours.step()
    assert all(p._version > old for p, old in zip(model.parameters(), versions, strict=True))
    theirs.step()

    saved, ours = checkpoints.get_optimizer_state_dict(model, ours), optimizer_for(model)
    checkpoints.set_optimizer_state_dict(model, ours, saved)
    ours.step(), theirs.step()
    for param, twin in zip(model.parameters(), single.parameters(), strict=True):
        assert torch.equal(param.full_tensor(), twin)
        torch.testing.assert_close(gathered(ours.state[param]), theirs.state[twin], rtol=0, atol=0)


def test_shards_run_on_the_kernels_and_survive_a_checkpoint(on_both):
    on_both(check_shards)
