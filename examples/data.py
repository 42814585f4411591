"""The examples' data: MNIST from a folder, or the small digits set that ships with scikit-learn."""

import gzip
import math
import struct
from pathlib import Path

import torch
from torch import Tensor

Split = tuple[Tensor, Tensor]  # uint8 images of shape (N, 1, 28, 28), and int64 labels


def load(folder: Path | None) -> tuple[Split, Split]:
    """The training and test sets: MNIST if `folder` is given, else the digits."""
    if folder is None:
        return _digits()
    train, test = (
        (_idx(folder, f"{part}-images", 3).unsqueeze(1), _idx(folder, f"{part}-labels", 1).long())
        for part in ("train", "t10k")
    )
    return train, test


def _digits() -> tuple[Split, Split]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    small = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) * (255 / 16)
    images = torch.nn.functional.interpolate(small, 28, mode="bilinear").round().byte()
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    train, test = order[:1400], order[1400:]
    return (images[train], labels[train]), (images[test], labels[test])


def _idx(folder: Path, name: str, rank: int) -> Tensor:
    """An IDX file anywhere under `folder`, gzipped or not."""
    paths = sorted(p for p in folder.expanduser().rglob(f"{name}?idx{rank}-ubyte*") if p.is_file())
    if not paths:
        raise SystemExit(f"no {name}-idx{rank}-ubyte[.gz] under {folder}")
    data = paths[0].read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    start = 4 + 4 * rank
    shape = struct.unpack(f">{rank}I", data[4:start].ljust(4 * rank))
    if data[:4] != bytes([0, 0, 8, rank]) or len(data) != start + math.prod(shape):
        raise SystemExit(f"{paths[0]} is not a whole IDX file of bytes with {rank} dimensions")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=start).view(shape)
