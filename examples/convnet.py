"""A small residual network with every regularizer. Usage: convnet.py [a folder with MNIST]"""

import sys
from pathlib import Path

import torch
from data import load
from torch import Tensor, nn

import fastreg
from fastreg.nn import NormAct


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        first, second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.branch = nn.Sequential(first, NormAct(nn.BatchNorm2d(width), "relu"), second)
        self.join = NormAct(nn.BatchNorm2d(width), "relu", drop_path=0.1)

    def forward(self, x: Tensor) -> Tensor:
        return self.join(self.branch(x), residual=x)


(x, y), (test_x, test_y) = load(Path(sys.argv[1]) if sys.argv[1:] else None)
cut, epochs = len(y) * 9 // 10, 15
torch.manual_seed(0)
stem = [nn.Conv2d(1, 32, 6, 4, 1, bias=False), NormAct(nn.BatchNorm2d(32), "relu")]
head = [nn.Flatten(), fastreg.nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 10)]
model = nn.Sequential(*stem, Block(32), Block(32), *head)
augment = fastreg.Augment(
    padding=1, degrees=10, cutout=6, mixup=0.2, num_classes=10, mean=0.2, std=0.3
)
groups = fastreg.optim.param_groups(model, weight_decay=5e-4, l1=1e-6, max_norm=3)
optimizer = fastreg.optim.SGD(groups, lr=0.02, momentum=0.9)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
stopper = fastreg.EarlyStopping(model, patience=5)

for _ in range(epochs):
    model.train(), augment.train()
    for batch in torch.randperm(cut).split(64):
        images, labels = augment(x[batch], y[batch])
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    schedule.step()
    model.eval(), augment.eval()
    with torch.no_grad():
        if stopper.step(nn.functional.cross_entropy(model(augment(x[cut:])), y[cut:])):
            break

stopper.restore()
with torch.no_grad():
    print(f"test accuracy {(model(augment(test_x)).argmax(1) == test_y).float().mean():.2%}")
