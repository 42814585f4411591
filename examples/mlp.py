"""Train 784-256-BatchNorm-ReLU-Dropout-10 with weight decay, on fastreg or on stock PyTorch."""

import argparse
import time
from pathlib import Path

import torch
from data import load
from torch import Tensor, nn
from tqdm import tqdm

import fastreg

BATCH = 128


def build(
    stock: bool, device: torch.device | str = "cpu"
) -> tuple[nn.Module, torch.optim.Optimizer]:
    hidden = [nn.BatchNorm1d(256), nn.ReLU(inplace=True), nn.Dropout(0.2)]
    if not stock:
        hidden = [fastreg.nn.NormAct(*hidden)]
    model = nn.Sequential(nn.Linear(784, 256, bias=False), *hidden, nn.Linear(256, 10))
    model.to(device)
    sgd = torch.optim.SGD if stock else fastreg.optim.SGD
    return model, sgd(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4, fused=True)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with MNIST (default: small digits)")
    parser.add_argument("--stock", action="store_true", help="the same recipe in plain PyTorch")
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu or cuda")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")

    (x, y), (test_x, test_y) = (
        (images.to(args.device).flatten(1) / 255, labels.to(args.device))
        for images, labels in load(args.data)
    )
    torch.manual_seed(args.seed)
    model, optimizer = build(args.stock, args.device)
    batches = len(y) // BATCH
    steps = args.epochs * batches
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    seconds = 0.0
    with tqdm(total=steps, unit="step") as progress:
        for epoch in range(args.epochs):
            for batch in torch.randperm(len(y), device=args.device)[: batches * BATCH].split(BATCH):
                inputs, labels = x[batch], y[batch]
                start = time.perf_counter()
                loss = train_step(model, optimizer, inputs, labels)
                if loss.is_cuda:
                    torch.cuda.synchronize(args.device)
                seconds += time.perf_counter() - start
                schedule.step()
                progress.update()
            progress.set_postfix(epoch=epoch + 1, loss=f"{loss.item():.3f}")

    with torch.no_grad():
        accuracy = (model.eval()(test_x).argmax(1) == test_y).float().mean()
    print(f"test accuracy {accuracy:.2%}, {seconds / steps * 1e6:.0f} us a training step")


if __name__ == "__main__":
    main()
