"""The regularizers of Table 9 in Srivastava et al., "Dropout" (JMLR 2014), on a short schedule.

784-1024-1024-2048-10 with ReLU is trained on 50,000 MNIST images. Each row's settings are chosen on
the other 10,000, and only the chosen network sees the test set.
"""

import argparse
import time
from pathlib import Path

import torch
from data import Split, load
from torch import nn

import fastreg

BATCH, PEAK_LR, MOMENTUM = 200, 0.15, 0.9
Settings = dict[str, float]

# Each row's test error in the paper, whether it has dropout, and the settings to choose from.
ROWS: dict[str, tuple[float, bool, list[Settings]]] = {
    "L2": (1.62, False, [{"weight_decay": 1e-4}, {"weight_decay": 5e-4}]),
    "L2 + L1": (1.60, False, [{"weight_decay": 1e-4, "l1": l1} for l1 in (1e-6, 1e-5)]),
    "max-norm": (1.35, False, [{"max_norm": 0.7}, {"max_norm": 2.0}]),
    "dropout + L2": (1.25, True, [{"weight_decay": 2e-5}, {"weight_decay": 1e-4}]),
    "dropout + max-norm": (1.05, True, [{"max_norm": 1.0}, {"max_norm": 3.0}]),
}


class Network(nn.Module):
    def __init__(self, drops: bool, stock: bool) -> None:
        super().__init__()
        widths = [784, 1024, 1024, 2048, 10]
        self.layers = nn.ModuleList(map(nn.Linear, widths, widths[1:]))
        self.drops, self.stock = drops, stock

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        active = self.drops and self.training
        for k, layer in enumerate(self.layers):
            p = 0.5 if k else 0.2
            if self.stock:
                x = nn.functional.dropout(x.relu_() if k else x, p, active)
            else:
                x = fastreg.dropout(x, p, active, activation="relu" if k else None)
            x = layer(x)
        return x


def train(
    data: Split, drops: bool, settings: Settings, stock: bool, args: argparse.Namespace
) -> tuple[Network, float]:
    """The trained network, and the seconds that it took."""
    torch.manual_seed(args.seed)
    (x, y), model = data, Network(drops, stock)
    if stock:  # for the last row only
        optimizer = torch.optim.SGD(model.parameters(), momentum=MOMENTUM, fused=True)
    else:
        optimizer = fastreg.optim.SGD(
            fastreg.optim.param_groups(model, **settings), momentum=MOMENTUM
        )
    steps = args.epochs * -(-len(y) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LR, steps, cycle_momentum=False)
    start = time.perf_counter()
    for _ in range(args.epochs):
        for batch in torch.randperm(len(y)).split(BATCH):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=args.bfloat16):
                loss = nn.functional.cross_entropy(model(x[batch]), y[batch])
            loss.backward()
            optimizer.step()
            schedule.step()
            if stock:
                for layer in model.layers:
                    layer.weight.data.renorm_(2, 0, settings["max_norm"])
    return model.eval(), time.perf_counter() - start


@torch.no_grad()
def error(model: Network, data: Split) -> float:
    return 100 * (model(data[0]).argmax(1) != data[1]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with MNIST")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bfloat16", action="store_true", help="autocast; quicker on some CPUs")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="by default all")
    args = parser.parse_args()
    torch.set_flush_denormal(True)  # decayed weights and momenta would otherwise be slow

    (x, y), test = ((images.flatten(1) / 255, labels) for images, labels in load(args.data))
    cut = len(y) * 5 // 6
    training, validation = (x[:cut], y[:cut]), (x[cut:], y[cut:])

    def report(name: str, paper: float, settings: Settings, model: Network, seconds: float) -> None:
        result = f"test error {error(model, test):.2f}% (paper {paper:.2f}%)"
        print(f"{name}: {result}, {settings}, {seconds:.0f} s", flush=True)

    for name in args.rows:
        paper, drops, candidates = ROWS[name]
        runs = []
        for settings in candidates:
            model, seconds = train(training, drops, settings, False, args)
            runs.append((error(model, validation), settings, model, seconds))
            print(f"  {settings}: validation error {runs[-1][0]:.2f}%", flush=True)
        _, settings, model, seconds = min(runs, key=lambda run: run[0])
        report(name, paper, settings, model, seconds)
        if name == "dropout + max-norm":
            report(
                "the same in stock PyTorch",
                paper,
                settings,
                *train(training, drops, settings, True, args),
            )


if __name__ == "__main__":
    main()
