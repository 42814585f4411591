"""Underfitting, overfitting and the cure, and what weight decay does to bias and variance."""

import argparse
from pathlib import Path

import torch
from data import Split, load
from matplotlib.figure import Figure
from torch import Tensor, nn

import fastreg

SAMPLES, WRONG_LABELS = 200, 0.2  # a small and noisy training set, which is easy to overfit
DECAYS = [1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1, 1]


def resample(pool: Split) -> Split:
    chosen = torch.randperm(len(pool[1]))[:SAMPLES]
    wrong = torch.rand(SAMPLES) < WRONG_LABELS
    return pool[0][chosen], torch.where(wrong, torch.randint(10, (SAMPLES,)), pool[1][chosen])


def train(
    data: Split,
    epochs: int,
    width: int = 256,
    decay: float = 0,
    dropout: float = 0,
    watch: Split | None = None,
) -> fastreg.EarlyStopping:
    """Full-batch training. The stopper has the model, and with `watch` the learning curves."""
    model = nn.Sequential(
        nn.Linear(data[0].size(1), width),
        nn.ReLU(),
        fastreg.nn.Dropout(dropout),
        nn.Linear(width, 10),
    )
    optimizer = fastreg.optim.SGD(fastreg.optim.param_groups(model, decay), lr=0.1, momentum=0.9)
    stopper = fastreg.EarlyStopping(model, patience=epochs)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(x), y)

    for _ in range(epochs):
        model.train()
        optimizer.zero_grad()
        loss(*data).backward()
        optimizer.step()
        model.eval()
        if watch:
            with torch.no_grad():
                stopper.step(loss(*watch), loss(*data))
    return stopper


def bias_and_variance(sets: list[Split], held_out: Split, decay: float) -> tuple[float, float]:
    """The two parts of the squared error of the class probabilities, over the training sets."""
    models = [train(data, 250, decay=decay).model for data in sets]
    with torch.no_grad():
        predictions = torch.stack([model(held_out[0]).softmax(1) for model in models])
    variance = predictions.var(0).sum(1).mean()
    distance = (predictions.mean(0) - torch.eye(10)[held_out[1]]).square().sum(1).mean()
    return (distance - variance / len(sets)).item(), variance.item()  # a mean of few still varies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("overfitting.png"))
    parser.add_argument("--sets", type=int, default=10, help="training sets to resample")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    pool, held_out = (
        (nn.functional.adaptive_avg_pool2d(x / 128 - 0.6, 8).flatten(1), y) for x, y in load(None)
    )
    sets = [resample(pool) for _ in range(args.sets)]

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    *curves, last = figure.subplots(2, 2).flat
    runs = {
        "Underfit: one hidden unit": {"width": 1},
        "Overfit: 256 units": {},
        "Regularised: 256 units, dropout and weight decay": {"dropout": 0.5, "decay": 0.01},
    }
    for axes, (title, options) in zip(curves, runs.items(), strict=True):
        stopper = train(sets[0], 500, watch=held_out, **options)
        stopper.plot(axes=axes)
        axes.set(title=title, ylim=(-0.05, 2.5))
        print(f"{title}: validation loss {stopper.history[-1][0]:.2f}, at best {stopper.best:.2f}")

    bias, variance = torch.tensor([bias_and_variance(sets, held_out, decay) for decay in DECAYS]).T
    for name, values in ("bias²", bias), ("variance", variance), ("their sum", bias + variance):
        last.semilogx(DECAYS, values, ".-", label=name)
    last.set(title=f"Over {args.sets} training sets", xlabel="weight decay", ylabel="squared error")
    last.legend()
    figure.savefig(args.out, dpi=90)
    print(f"least error at weight decay {DECAYS[(bias + variance).argmin()]}; drew {args.out}")


if __name__ == "__main__":
    main()
