"""An ordinary network on several ranks, with the back end, SyncBatchNorm and SGD.

Usage: torchrun --standalone --nproc-per-node 2 distributed.py [a folder with MNIST]
It takes one GPU for each process if there are enough, and else runs on the CPU.
"""

import os
import sys
from pathlib import Path

import torch
from data import load
from torch import Tensor, distributed, nn

import fastreg


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 32, 6, 4, 1), nn.BatchNorm2d(32), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32))
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 10))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x / 255)
        return self.head((self.branch(x) + x).relu())


gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpus else torch.device("cpu")
if gpus:
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if gpus else "gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()
(x, y), (test_x, test_y) = load(Path(sys.argv[1]) if sys.argv[1:] else None)

torch.manual_seed(rank)  # each rank drops other elements; DDP gives all of them rank 0's weights
network = fastreg.nn.SyncBatchNorm.convert_sync_batchnorm(Network().to(device))
model = torch.compile(nn.parallel.DistributedDataParallel(network), backend="fastreg")
groups = fastreg.optim.param_groups(network, weight_decay=5e-4, max_norm=3)
optimizer = fastreg.optim.SGD(groups, lr=0.02, momentum=0.9)

shuffler = torch.Generator().manual_seed(0)  # the same order on every rank
for _ in range(8):
    for batch in torch.randperm(len(y), generator=shuffler).split(64):
        own = batch[rank::ranks]  # shares may be uneven, or empty
        loss = nn.functional.cross_entropy(
            model(x[own].to(device)), y[own].to(device), reduction="sum"
        )
        optimizer.zero_grad()
        (loss * ranks / len(batch)).backward()  # DDP averages over the ranks
        optimizer.step()

if rank == 0:
    with torch.no_grad():
        guesses = network.eval()(test_x.to(device)).argmax(1).cpu()
    print(f"test accuracy {(guesses == test_y).float().mean():.2%}")
distributed.destroy_process_group()
