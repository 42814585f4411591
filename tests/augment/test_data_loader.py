from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from fastreg import Augment


def collate(augment, samples):
    return augment(default_collate(samples))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_draw_differently_and_reproducibly(start):
    augment, images = Augment(brightness=0.5, padding=2), [torch.full((3, 96, 96), 0.5)] * 8
    augment(torch.stack(images))  # so that the parent's threads are running when it forks

    def two_epochs():
        torch.manual_seed(1)
        loader = DataLoader(
            images, 4, num_workers=2, collate_fn=partial(collate, augment),
            multiprocessing_context=start, persistent_workers=start == "spawn", timeout=120,
        )  # fmt: skip
        return torch.cat([batch for _ in range(2) for batch in loader])

    first = two_epochs()
    assert len(first.unique(dim=0)) == 16
    assert torch.equal(two_epochs(), first)
