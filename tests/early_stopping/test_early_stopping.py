import io
import math

import pytest
import torch
from torch import distributed, nn

from fastreg import EarlyStopping


def run(stopper, metrics, first=1):
    """Sets the weight and a buffer to each epoch's number. Returns what step() said."""
    answers = []
    for epoch, metric in enumerate(metrics, first):
        for tensor in stopper.model.weight.data, stopper.model.running_mean:
            tensor.fill_(epoch)
        answers.append(stopper.step(metric))
    return answers


def restored_epoch(stopper):
    stopper.restore()
    assert stopper.model.weight == stopper.model.running_mean
    return stopper.model.weight.item()


@pytest.fixture(params=["memory", "file"])
def make(request, tmp_path):
    path = tmp_path / "new" / "best.pt" if request.param == "file" else None
    return lambda **options: EarlyStopping(nn.BatchNorm1d(1), **{"path": path} | options)


@pytest.mark.parametrize(
    ("options", "metrics", "stops", "best"),
    [
        ({"patience": 2}, [3, 2, 2, 1, 5, 1], True, 4),
        ({"patience": 2, "mode": "max"}, [1, 3, 2, 2], True, 2),
        ({"patience": 2, "min_delta": 0.5}, [3, 2.6, 2.4, 2.3, 1.9], True, 3),
        ({"patience": 0}, [3, 2, 2], True, 2),
        ({"patience": 5}, [3, torch.tensor([2.0], requires_grad=True), 4], False, 2),
        ({"patience": 2}, [math.nan, 3, math.nan, math.inf], True, 2),
    ],
)
def test_stopping_and_restoring(make, options, metrics, stops, best):
    stopper = make(**options)
    assert run(stopper, metrics) == [False] * (len(metrics) - 1) + [stops]
    assert restored_epoch(stopper) == stopper.best_epoch == best
    stopper.model.weight.data.zero_()
    assert restored_epoch(stopper) == best


def test_nothing_to_restore(make):
    stopper = make(patience=2)
    assert run(stopper, [math.nan] * 2) == [False, True]
    with pytest.raises(RuntimeError, match="no step has had a usable metric"):
        stopper.restore()


def test_resuming(make):
    first, file = make(patience=3), io.BytesIO()
    run(first, [3, 1, 2])
    torch.save(first.state_dict(), file)
    run(first, [0], 4)  # the run went on after its checkpoint
    second = make(patience=3)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert run(second, [2, 2], 4) == [False, True]
    assert (restored_epoch(second), second.best) == (2, 1)
    with pytest.raises(ValueError, match="mode"):
        make(mode="max").load_state_dict(second.state_dict())


def test_the_released_format_loads(make):
    weights = nn.BatchNorm1d(1).state_dict() | {
        "weight": torch.ones(1) * 7,
        "running_mean": torch.ones(1) * 7,
    }
    stopper = make()
    stopper.load_state_dict(
        {"mode": "min", "history": [(2.0, None), (1.0, 0.5)], "best_epoch": 2, "weights": weights}
    )
    assert (restored_epoch(stopper), stopper.best) == (7, 1)


def test_bad_input_changes_nothing(make, tmp_path):
    for options in {"patience": -1}, {"min_delta": math.nan}, {"mode": "low"}:
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            make(**options)
    with pytest.raises(IsADirectoryError):
        make(path=tmp_path)
    stopper = make()
    with pytest.raises(ValueError, match=r"train_loss must be one number, got shape \[2\]"):
        stopper.step(1, torch.ones(2))
    assert (stopper.history, stopper.best) == ([], None)


def rank(number, folder):
    distributed.init_process_group("gloo", f"file://{folder}/meet", rank=number, world_size=2)
    stopper = EarlyStopping(
        nn.BatchNorm1d(1), 1, path=f"{folder}/best.pt", process_group=distributed.group.WORLD
    )
    # Alone, rank 1 would stop at the second epoch and rank 0 never.
    assert run(stopper, [[4, 1, 0.5], [4, 5, 7]][number]) == [False, False, True]
    assert (restored_epoch(stopper), stopper.best) == (2, 3)
    distributed.destroy_process_group()


def test_ranks_decide_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank, (tmp_path,), nprocs=2)


def test_plot(make, tmp_path):
    stopper = make()
    for metrics in (3, 2.5), (2, 1.25), (2.5, None), (4, 0.5):
        stopper.step(*metrics)
    (axes,) = stopper.plot(tmp_path / "curves.png").axes
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert {
        line.get_label(): (list(line.get_xdata()), list(line.get_ydata())) for line in axes.lines
    } == {
        "validation": ([1, 2, 3, 4], [3, 2, 2.5, 4]),
        "training": ([1, 2, 4], [2.5, 1.25, 0.5]),
        "best: 2 at epoch 2": ([2, 2], [0, 1]),
        "gap: 0.75": ([2, 2], [2, 1.25]),
    }
