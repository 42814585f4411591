"""Early stopping, and the learning curves that go with it."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed

from fastreg._early_stopping.weights import Weights, host_copy, keyed_for, without_wrappers
from fastreg._early_stopping.weights_file import WeightsFile

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FileName = str | os.PathLike[str]


class EarlyStopping:
    """Says when to stop training, and keeps the best weights and buffers.

    Args:
        model: The module to keep.
        patience: Stop after this many steps in a row without an improvement.
        min_delta: An improvement beats the best so far by more than this.
        mode: "min" for a loss, "max" for a score.
        path: Keep the best `state_dict` in this file instead of in host memory. Other weights that
            a new run finds there are moved to a file beside it.
        process_group: Average the metric over these ranks, so that all decide alike.

    Attributes:
        best: The best metric so far, or None.
        best_epoch: Its step, counted from 1, or None.
        history: Each step's validation and training metric.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        patience: int = 5,
        min_delta: float = 0.0,
        mode: str = "min",
        path: FileName | None = None,
        process_group: "distributed.ProcessGroup | None" = None,
    ) -> None:
        name = "fastreg.EarlyStopping"
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"{name}: model must be a module, got {type(model).__name__}")
        for option, value in ("patience", patience), ("min_delta", min_delta):
            if not value >= 0:
                raise ValueError(f"{name}: {option} must be >= 0, got {value}")
        if mode not in ("min", "max"):
            raise ValueError(f"{name}: mode must be 'min' or 'max', got {mode!r}")
        self.path = None if path is None else Path(path).expanduser().absolute()
        if self.path is not None and self.path.is_dir():
            raise IsADirectoryError(f"{name}: path must name a file, got the folder {self.path}")
        self.model, self.process_group = model, process_group
        self.patience, self.min_delta, self.mode = patience, min_delta, mode
        self.history: list[tuple[float, float | None]] = []
        self.best_epoch: int | None = None
        self._weights: Weights | None = None
        self._file = WeightsFile()

    @property
    def best(self) -> float | None:
        return None if self.best_epoch is None else self.history[self.best_epoch - 1][0]

    def step(self, val_loss: float | Tensor, train_loss: float | Tensor | None = None) -> bool:
        """Record an epoch, and return True if training should stop. `train_loss` is only drawn."""
        metric = _number("val_loss", val_loss)
        train = None if train_loss is None else _number("train_loss", train_loss)
        if self.process_group is not None:
            metric = _mean_over_ranks(metric, self.process_group)
        # NaN improves on nothing, and neither does the worst infinity.
        sign = 1 if self.mode == "min" else -1
        bar = math.inf if self.best is None else sign * self.best - self.min_delta
        improved = sign * metric < bar
        if improved:
            self._keep(self.model.state_dict(), new_run=self.best_epoch is None)
            self.best_epoch = len(self.history) + 1
        self.history.append((metric, train))
        return not improved and len(self.history) - (self.best_epoch or 0) >= self.patience

    def restore(self) -> None:
        """Load the best weights and buffers into the model."""
        if self.best_epoch is None:
            raise RuntimeError("fastreg.EarlyStopping: no step has had a usable metric to restore")
        self.model.load_state_dict(keyed_for(self.model, self._best_weights()))

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs. It has the best weights too, also when they are kept in a file."""
        return {
            "mode": self.mode,
            "history": list(self.history),
            "best_epoch": self.best_epoch,
            "weights": None if self.best_epoch is None else self._best_weights(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume. `patience`, `min_delta` and `path` stay as they were given."""
        mode, history, best_epoch, weights = (
            state[key] for key in ("mode", "history", "best_epoch", "weights")
        )
        if mode != self.mode:
            raise ValueError(
                f"fastreg.EarlyStopping: the state has mode {mode!r}, not {self.mode!r}"
            )
        if weights is not None:
            self._keep(weights, new_run=False)
        self.history, self.best_epoch = list(history), best_epoch

    def plot(self, path: FileName | None = None, *, axes: "Axes | None" = None) -> "Figure":
        """Draw the curves, with the best epoch and the gap there. Needs the `plot` extra."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        if not self.history:
            raise RuntimeError("fastreg.EarlyStopping: there is nothing to plot before step()")
        if axes is None:
            axes = Figure(figsize=(6.4, 4), layout="constrained").subplots()
        figure = axes.get_figure(root=True)
        assert figure
        style = ".-" if len(self.history) <= 60 else "-"
        axes.plot(
            range(1, len(self.history) + 1), [v for v, _ in self.history], style, label="validation"
        )
        if trained := [(k, t) for k, (_, t) in enumerate(self.history, 1) if t is not None]:
            axes.plot(*zip(*trained, strict=True), style, label="training")
        if self.best_epoch is not None:
            best, train = self.history[self.best_epoch - 1]
            label = f"best: {best:.4g} at epoch {self.best_epoch}"
            axes.axvline(self.best_epoch, color="grey", linestyle="--", linewidth=1, label=label)
            if train is not None:
                label = f"gap: {abs(best - train):.3g}"
                axes.plot(
                    [self.best_epoch] * 2, [best, train], "_-", c="tab:red", lw=2, label=label
                )
        axes.set(xlabel="epoch", ylabel="loss" if self.mode == "min" else "score")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
        if path is not None:
            figure.savefig(Path(path).expanduser(), dpi=120)
        return figure

    def _best_weights(self) -> Weights:
        weights = self._weights if self.path is None else self._file.load(self.path)
        assert weights is not None
        return without_wrappers(weights)  # what was kept up to 0.2.2 has them

    def _keep(self, weights: Weights, *, new_run: bool) -> None:
        """`weights` aliases the live tensors."""
        weights = without_wrappers(weights)
        if self.path is None:
            self._weights = host_copy(weights)
        else:
            self._file.save(self.path, weights, keep_previous=new_run)


def _number(name: str, value: float | Tensor) -> float:
    if not isinstance(value, Tensor):
        return float(value)
    if value.numel() != 1:
        raise ValueError(
            f"fastreg.EarlyStopping: {name} must be one number, got shape {list(value.shape)}"
        )
    return float(value.item())


def _mean_over_ranks(value: float, group: "distributed.ProcessGroup") -> float:
    values: list[Any] = [None] * group.size()
    distributed.all_gather_object(values, value, group)
    return float(sum(values)) / len(values)
