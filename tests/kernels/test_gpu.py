"""What only a real GPU can show: streams, graphs, devices, and that the host never waits."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fastreg
from tests.support import leaf, unchanged

pytestmark = pytest.mark.usefixtures("gpu")


def training(dropout):
    block = fastreg.nn.NormAct(nn.BatchNorm1d(64, momentum=None), "relu", dropout, dropout)
    model = nn.Sequential(nn.Linear(32, 64), block, fastreg.nn.Dropout(dropout), nn.Linear(64, 1))
    lr = torch.tensor(0.01)
    optimizer = fastreg.optim.SGD(model.parameters(), lr, 0.9, l1=1e-4, max_norm=1)
    x = torch.randn(4096, 32)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return model, lr, step


def capture(work):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def test_a_graph_draws_a_new_mask_at_each_replay():
    def work():
        x = leaf(torch.ones(4096))
        y = fastreg.dropout(x)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    graph, (y, grad) = capture(work)
    masks = []
    for _ in range(3):
        graph.replay()
        assert torch.equal(y, grad)
        masks.append(y - 1)
    assert ((torch.stack(masks) @ torch.stack(masks).T).triu(1).abs() < 6 * 64).all()


def test_the_key_is_what_randint_draws():
    """So a traced call has the same mask, and the generator moves as it does for torch's ops."""
    x = torch.ones(4096)
    y = fastreg.dropout(x)
    after = torch.cuda.get_rng_state()
    torch.manual_seed(0)
    with FlopCounterMode(display=False):
        assert torch.equal(fastreg.dropout(x), y)
    assert torch.equal(torch.cuda.get_rng_state(), after)


def test_a_recurrent_layer_keeps_its_dropout_state():
    """cuDNN draws a seed to rebuild that state whenever a generator's offset has been set."""
    rnn, x = nn.LSTM(4, 4, num_layers=2, dropout=0.5), torch.ones(3, 2, 4)
    rnn(x)
    fastreg.dropout(x)
    with unchanged():
        rnn(x)


def test_a_captured_training_step_equals_eager_steps():
    states = []
    for captured in False, True:
        torch.manual_seed(0)
        model, lr, step = training(0.0)
        if captured:
            repeat = capture(step)[0].replay  # `step` keeps the graph's tensors alive
        else:
            step()  # as capture() does, to warm up
            repeat = step
        for _ in range(3):
            repeat()
            lr.mul_(0.5)
        states.append(copy.deepcopy(model.state_dict()))
    torch.testing.assert_close(*states)


def test_the_host_never_waits():
    model, _, step = training(0.1)
    step()
    before = model[0].weight.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(model[0].weight, before)


def test_each_replay_of_adamw_has_its_own_bias_corrections_and_norm():
    weight, other = (nn.Parameter(torch.ones(5000)) for _ in range(2))
    weight.grad = torch.ones(5000)
    lr, beta = torch.tensor(0.1), torch.tensor(0.5)
    ours = fastreg.optim.AdamW([weight], lr, (beta, 0.75), eps=0.01, max_grad_norm=1)
    stock = torch.optim.AdamW([other], 0.1, (0.5, 0.75), eps=0.01, foreach=False)

    def follow():
        other.grad = weight.grad.clone()
        norm = nn.utils.clip_grad_norm_([other], 1)
        stock.step()
        return norm

    graph, _ = capture(ours.step)  # it takes one step to warm up
    follow()
    for _ in range(3):
        weight.grad.fill_(torch.inf)
        graph.replay()
        weight.grad.normal_()
        graph.replay()
        torch.testing.assert_close(ours.grad_norm.float(), follow())
        torch.testing.assert_close(weight, other)
        lr.mul_(0.5)
        stock.param_groups[0]["lr"] *= 0.5
    assert ours.state[weight]["step"] == 4


@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"amsgrad": True}], ids=["sgd", "adamw"])
@pytest.mark.parametrize("scaled", [False, True])
def test_clipping_and_skipping_never_wait(options, scaled):
    weight = nn.Parameter(torch.ones(5000))
    kind = fastreg.optim.SGD if "momentum" in options else fastreg.optim.AdamW
    optimizer = kind([weight], fused=True, max_grad_norm=1, **options)
    scaler, weights = torch.amp.GradScaler(enabled=scaled), []
    scaler.scale(weight.sum())  # makes the scale
    torch.cuda.set_sync_debug_mode("error")
    try:
        for slope in torch.inf, 1, torch.nan:
            optimizer.zero_grad()
            scaler.scale((weight * slope).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            weights.append(weight.detach().clone())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (weights[0] == 1).all()
    assert (weights[1] < 1).all()
    assert torch.equal(weights[1], weights[2])


def everything(x):
    weight = nn.Parameter(torch.ones(x.size(1), device=x.device))
    y = fastreg.batch_norm(x, None, None, weight, training=True, activation="relu")
    fastreg.dropout(y, 0, residual=y).square().mean().backward()
    fastreg.optim.SGD([weight], lr=1).step()
    return y.detach().cpu(), weight.detach().cpu()


def test_a_side_stream():
    x = torch.randn(512, 64)
    expected, late, side = everything(x), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would still see zeros
        torch.testing.assert_close(everything(late.copy_(x)), expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    x = torch.randn(512, 64)
    torch.testing.assert_close(everything(x.to("cuda:1")), everything(x))
    assert fastreg.dropout(torch.ones(99, device="cuda:1")).unique().tolist() == [0, 2]
    assert torch.cuda.current_device() == 0


def test_one_optimizer_over_the_cpu_and_a_gpu():
    params = [nn.Parameter(torch.ones(5, device=device)) for device in ("cuda", "cpu", "cuda")]
    for param in params:
        param.grad = torch.ones_like(param)
    fastreg.optim.SGD(params, lr=torch.tensor(0.25), momentum=0.9).step()
    assert [param.tolist() for param in params] == [[0.75] * 5] * 3


def test_one_norm_over_the_cpu_and_a_gpu():
    params = [nn.Parameter(torch.ones(3, device=device)) for device in ("cuda", "cpu", "cuda")]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = fastreg.optim.AdamW(params, max_grad_norm=1.5)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(3)
    assert [optimizer.state[p]["exp_avg"][0].item() for p in params] == pytest.approx([0.05] * 3)


def test_tensors_and_generators_on_another_device_are_refused():
    with pytest.raises(RuntimeError, match="bias must be on cuda"):
        fastreg.dropout(torch.ones(3), bias=torch.ones(3, device="cpu"))
    with pytest.raises(RuntimeError, match="generator must be on"):
        fastreg.dropout(torch.ones(3), generator=torch.Generator("cpu"))


def test_sync_batch_norm_on_nccl_never_waits(tmp_path):
    """One rank is all that one GPU allows, so this names the group to the op itself."""
    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("nccl", store, world_size=1, rank=0)
    x, grad = leaf(torch.randn(64, 32, 9)), torch.randn(64, 32, 9)

    def run(group):
        options = {"training": True, "dim_order": (0, 1, 2), "activation": "relu"}
        y = torch.ops.fastreg.batch_norm(x, group=group, **options)
        return y, torch.autograd.grad(y, x, grad)

    try:
        run(name := torch.distributed.group.WORLD.group_name)
        torch.cuda.set_sync_debug_mode("error")
        found = run(name)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(found, run(""))
