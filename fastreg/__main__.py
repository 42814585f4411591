"""`python -m fastreg`: the back end in use, a check of each op against PyTorch, and their speed."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastreg
from fastreg import _workloads
from fastreg._kernels import build, gpu, load, nvcc
from fastreg._workloads import Call

TOLERANCE = 1e-5  # of float32 results, as a share of the largest exact value


def _error(ours: Any, exact: Any) -> float:
    pairs = zip(ours, exact, strict=True)
    return torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max().item()


def _dropout_error(x: Tensor, p: float) -> float:
    x = torch.randn_like(x).requires_grad_()
    grad = torch.randn_like(x)
    y, mask = fastreg.dropout_with_mask(x, p)
    kept = mask.to_bool().double()
    if abs(1 - kept.mean() - p) > 6 * (p * (1 - p) / x.numel()) ** 0.5:
        return float("inf")
    return _error((y, *torch.autograd.grad(y, x, grad)), (t * kept / (1 - p) for t in (x, grad)))


def _batch_norm_error(op: _workloads.Op, activation: str | None) -> float:
    ours: Any = op.with_backward(op.ours)()

    def exact(*inputs: Tensor) -> Tensor:
        x, weight, bias, *residual = (t.double() for t in inputs)
        z = sum(residual, torch.nn.functional.batch_norm(x, None, None, weight, bias, True))
        if activation is None:
            return z
        # Rounding may flip a ReLU next to zero, so there the gate follows ours.
        return z * torch.where(z.abs() < TOLERANCE, ours[0] > 0, z > 0)

    return _error(ours, op.with_backward(exact)())


def _attention_error(op: _workloads.Op) -> float:
    """Against the weights in float64, times the dropout that an identity of values shows."""
    query, key, _ = op.inputs
    with torch.random.fork_rng([]):
        identity = torch.eye(key.size(-2))
        kept = op.ours(query, key, identity) != 0

    def exact(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        inputs = query.double(), key.double(), identity.double()
        weights = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
        return (weights * kept / 0.9) @ value.double()

    return _error(op.with_backward(op.ours)(), op.with_backward(exact)())


def _cases(device: str) -> Iterator[tuple[str, float, Call, Sequence[Call]]]:
    """Each case's name, its error against float64 PyTorch, our call, and the stock calls."""
    batch = 16 if device == "cpu" else 256
    x = torch.empty(batch, 64, 1024, device=device)
    op = _workloads.dropout(x)
    error = _dropout_error(x, 0.1)
    yield (
        f"dropout, {batch}x64x1024",
        error,
        op.with_backward(op.ours),
        [op.with_backward(op.stock)],
    )

    x = torch.empty(batch, 128, 28, 28, device=device)
    for name, activation, residual in (
        ("BatchNorm", None, False),
        ("BatchNorm + ReLU", "relu", False),
        ("BatchNorm + add + ReLU", "relu", True),
    ):
        op = _workloads.batch_norm(x, activation, residual)
        error = _batch_norm_error(op, activation)
        stock = [op.with_backward(op.stock)]
        yield f"{name}, {batch}x128x28x28", error, op.with_backward(op.ours), stock

    if device == "cpu":  # a GPU's attention is torch's own
        op = _workloads.attention(torch.empty(4, 6, 256, 32), causal=True)
        stock = [op.with_backward(op.stock)]
        yield "causal attention, 4x6x256x32", _attention_error(op), op.with_backward(op.ours), stock

    weights = [
        torch.randn(shape, device=device) * 0.05 for shape in [(256, 784), (256,), (10, 256), (10,)]
    ]
    steps: list[tuple[str, str, dict[str, Any]]] = [
        ("SGD", "momentum + L2", {}),
        ("SGD", "L1 + max-norm too", {"l1": 1e-3, "max_norm": 1.0}),
        # Adam's first step hides a gradient's size, unless eps is of that size too.
        ("AdamW", "weight decay", {"eps": 1e-2}),
        ("AdamW", "clipping too", {"eps": 1e-2, "max_grad_norm": 1.0}),
    ]
    for kind, name, extras in steps:
        step = partial(_workloads.optimizer_step, kind, weights, **extras)
        ours = step(ours=True)
        error = _error(ours(), step(ours=False)())
        stock = [step(ours=False, fused=fused) for fused in (None, True)]
        yield f"{kind}, {name}, MLP", error, ours, stock


def _times(calls: Sequence[Call], device: str) -> list[float]:
    counts = [_workloads.repeats_for(call, 0.01, device) for call in calls]
    rounds = [
        [_workloads.seconds(call, count, device) for call, count in zip(calls, counts, strict=True)]
        for _ in range(9)
    ]
    return [min(column) for column in zip(*rounds, strict=True)]


def _report_gpus() -> None:
    torch.zeros(1, device="cuda")  # the kernels are tried on the GPUs that are in use
    load.has_gpu_kernels()
    assert load.gpu_choice
    for index in range(torch.cuda.device_count()):
        choice = gpu.TOO_OLD if index in load.gpu_choice.too_old else load.gpu_choice
        print(f"cuda:{index}, {torch.cuda.get_device_name(index)}: {choice.name} ({choice.reason})")


def _report_backends() -> list[str]:
    """Say what serves each device, and return the devices."""
    print(f"fastreg {fastreg.__version__}, torch {torch.__version__}")
    has_gpu = torch.cuda.is_available() and not load.INTERPRETED
    if load.extension is None:
        print("all devices: plain PyTorch, because FASTREG_BACKEND=reference")
    elif load.INTERPRETED:
        print("cpu: Triton's interpreter, because of FASTREG_BACKEND and TRITON_INTERPRET")
    else:
        print(f"cpu: {build.isa()} kernels, {torch.get_num_threads()} threads")
        if has_gpu:
            _report_gpus()
    return ["cpu", "cuda"] if has_gpu else ["cpu"]


def _check(device: str) -> bool:
    torch.manual_seed(0)
    title = f"{device}, float32, forward and backward"
    print(f"\n{title:40}{'error':>8}{'fastreg':>18}{'PyTorch':>12}")
    passed = True
    for name, error, call, stock in _cases(device):
        verdict = "ok" if error <= TOLERANCE else "WRONG"
        passed &= verdict == "ok"
        line = f"{name:40}{error:8.0e} {verdict:5}"
        if not load.INTERPRETED:
            ours, *peers = _times([call, *stock], device)
            line += f"{ours * 1e6:9.0f} us{min(peers) * 1e6:9.0f} us{min(peers) / ours:7.1f}x"
        print(line)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fastreg", description=__doc__)
    parser.add_argument("command", nargs="?", choices=["build"], help="only compile the kernels")
    command = parser.parse_args().command
    devices = _report_backends()
    if command == "build":
        if "cuda" not in devices and os.environ.get("TORCH_CUDA_ARCH_LIST"):
            print(f"cuda: built {nvcc.find_or_build()}")
        return 0
    results = [_check(device) for device in devices]
    print("\nPyTorch is eager mode, and for an optimizer the faster of its default and fused=True.")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
