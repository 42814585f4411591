"""Attention with a dropout of 0.1, forward plus backward."""

import itertools
import math

import pytest
import torch

from bench.cases import dtypes
from fastreg import _workloads

# Each length meets each head size and each kind of mask once.
MASKS = ["full", "causal", "padded"]
CASES = [
    (length, size, MASKS[(row + column) % 3])
    for (row, length), (column, size) in itertools.product(
        enumerate([64, 128, 512, 1024, 2048]), enumerate([32, 64, 128])
    )
]


def plain(mask, causal):
    """As models spell attention that do not call torch's function."""

    def run(query, key, value):
        scores = (query / math.sqrt(query.size(-1))) @ key.mT
        if causal:
            shown = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
            scores = scores.masked_fill(~shown, -math.inf)
        elif mask is not None:
            scores = scores.masked_fill(~mask, -math.inf)
        return torch.nn.functional.dropout(scores.softmax(-1), 0.1) @ value

    return run


@dtypes
@pytest.mark.parametrize(("length", "size", "kind"), CASES)
def test_attention(race, pytestconfig, length, size, kind, dtype):
    # A batch of 2,048 tokens, or two sequences, in a model of width 384.
    batch = max(2048 // length, 2)
    x = torch.empty(batch, length, 384 // size, size, dtype=dtype).transpose(1, 2)
    # Sequences fill from a half to all of the length.
    lengths = torch.linspace(length, length / 2, batch).view(-1, 1, 1, 1)
    mask = torch.arange(length) < lengths if kind == "padded" else None
    op = _workloads.attention(x, mask=mask, causal=kind == "causal")
    peers = {"eager": op.with_backward(op.stock)}
    # Without bfloat16 instructions, torch's own products of bfloat16 are ten times slower.
    if dtype == torch.float32 or torch.cpu._is_avx512_bf16_supported():
        peers["plain"] = op.with_backward(plain(mask, kind == "causal"))
    if not pytestconfig.option.no_compile:
        torch.compiler.reset()
        peers["compile"] = op.with_backward(torch.compile(op.stock, fullgraph=True))
    race("attention", op.with_backward(op.ours), peers, rounds=3)
