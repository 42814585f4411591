"""Augment and SGD beside torch's tracers: in other threads, exported, and on fake tensors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from fastreg import Augment
from fastreg.optim import SGD

STEPS = {
    "padding": 2,
    "hflip": 0.5,
    "degrees": 10,
    "brightness": 0.2,
    "hue": 0.1,
    "noise": 0.1,
    "erase": 0.5,
    "cutout": 3,
}


def while_compiling(work):
    results = []

    def backend(graph, _):
        results.append(work())
        return graph.forward

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    return results


def while_exporting(work):
    results = []

    class Model(nn.Module):
        def forward(self, x):
            results.append(work())
            return x + 1

    torch.export.export(Model(), (torch.ones(1),), strict=False)
    return results


@pytest.mark.parametrize("during", [while_compiling, while_exporting])
def test_another_thread_goes_on_training(during):
    weight = nn.Parameter(torch.ones(2))
    optimizer, augment = SGD([weight], lr=1), Augment(hflip=1)
    images = torch.rand(2, 3, 5, 5)

    def train():
        weight.grad = torch.ones(2)
        optimizer.step()
        optimizer.zero_grad()
        return augment(images)

    with ThreadPoolExecutor(1) as pool:
        (batch,) = during(lambda: pool.submit(train).result())
    assert torch.equal(batch, images.flip(3))
    assert (weight.tolist(), weight.grad) == ([0, 0], None)


def assert_only_torchs_ops(program):
    assert not [node for node in program.graph.nodes if "fastreg" in str(node.target)]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_a_model_that_starts_with_augment_is_exported(strict, dtype):
    augment = Augment(crop=(6, 12), **STEPS, mean=(0.4, 0.5, 0.6), std=0.25)
    model = nn.Sequential(augment, nn.Conv2d(3, 2, 3)).eval()
    images = torch.randint(2, (5, 3, 9, 10)).to(dtype)
    shapes = ({0: torch.export.Dim("count")},)
    program = torch.export.export(model, (images[:2],), dynamic_shapes=shapes, strict=strict)
    assert_only_torchs_ops(program)
    torch.testing.assert_close(program.module()(images), model(images))


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_in_training_mode_draws_at_each_call(strict):
    augment = Augment(**STEPS, mixup=1.0, cutmix=1.0, num_classes=4)
    inputs = torch.rand(4, 3, 8, 8), torch.arange(4)
    program = torch.export.export(augment, inputs, strict=strict)
    assert_only_torchs_ops(program)
    (first, labels), (second, _) = (program.module()(*inputs) for _ in range(2))
    assert first.isfinite().all()
    assert not torch.equal(first, second)
    torch.testing.assert_close(labels.sum(1), torch.ones(4))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("fake_input", [True, False])
def test_fake_tensors_and_real_ones_take_turns(training, fake_input):
    side = 21 + training + 2 * fake_input  # a size that nothing has cached yet
    augment = Augment(**STEPS, mixup=1.0, cutmix=1.0, num_classes=2, mean=1 / side).train(training)
    inputs = torch.rand(2, 3, side, side), torch.arange(2)
    for _ in range(2):
        with FakeTensorMode(allow_non_fake_inputs=not fake_input) as mode:
            batch, _ = augment(*(map(mode.from_tensor, inputs) if fake_input else inputs))
        assert batch.shape == inputs[0].shape
        batch, labels = augment(*inputs)
        assert type(batch) is type(labels) is torch.Tensor
        assert batch.isfinite().all()
