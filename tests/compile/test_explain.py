"""explain leaves the model as it was. What it reports is in test_backend.py."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.ao import quantization
from torch.distributed.fsdp import fully_shard

import fastreg


class Memory(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change
        self.register_buffer("seen", torch.arange(3.0))
        self.unregistered = torch.zeros(2)

    def forward(self, x):
        self.unregistered.add_(1)
        self.change(self.seen, x)
        return x.relu()


CHANGES = {
    "grows": lambda seen, x: seen.resize_(x.shape).copy_(x),
    "shrinks": lambda seen, _: seen.resize_(1).fill_(9),
    "gets other data": lambda seen, x: setattr(seen, "data", x.double()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_resized_buffer_is_put_back(change):
    model = Memory(change)
    seen = model.seen
    fastreg.explain(model, torch.randn(4, 5))
    assert model.seen is seen
    torch.testing.assert_close(seen, torch.arange(3.0), rtol=0, atol=0)
    assert not model.unregistered.any()


def test_quantizations_observers_have_seen_nothing():
    model = nn.Sequential(nn.Linear(5, 3), quantization.PerChannelMinMaxObserver(ch_axis=1))
    before = copy.deepcopy(model.state_dict())
    fastreg.explain(model, torch.randn(4, 5))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.fixture
def mesh(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/meet", rank=0, world_size=1)
    yield distributed.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@pytest.mark.parametrize("called_before", [False, True])
def test_a_sharded_model_goes_on_training(called_before, mesh):
    plain = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    model, x = copy.deepcopy(plain), torch.randn(3, 4)
    for module in model[0], model:
        fully_shard(module, mesh=mesh)
    if called_before:
        with torch.no_grad():
            model(x)
    fastreg.explain(model, x)
    for one in model, plain:
        one(x).sum().backward()
    for param, twin in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(param.grad.full_tensor(), twin.grad)
