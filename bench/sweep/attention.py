"""Attention, in training and in inference."""

from functools import partial

import torch
from torch.nn import functional

import fastreg
from bench.sweep.draw import Race


def attention(draw):
    dtype = draw.dtype()
    mode = draw.pick(["train", "no_dropout", "eval", "decode"], [6, 2, 2, 1])
    kind = draw.pick(["", "causal", "padded", "bias"], [3, 3 * (mode != "decode"), 3, 1])
    keys = draw.size(least=2, most=1500)
    queries = 1 if mode == "decode" else draw.size(2, 1500) if draw.flag("cross", 0.2) else keys
    size = draw.random.choice([8, 32, 40, 64, 64, 80, 128])
    heads = draw.random.choice([1, 4, 6, 12])
    shared = 2 if heads > 1 and draw.flag("gqa", 0.15) else 1
    batch = max(draw.size(2**10, 2**24) // (heads * (queries + 16) * keys * 8), 1) * draw.scale
    interleaved = draw.flag("interleaved", 0.7)
    draw.words.append(f"{batch}x{heads}x{queries}x{keys}x{size}")
    backward = mode in ("train", "no_dropout")

    def matrices(count, length):
        order = (0, 2, 1, 3) if interleaved else (0, 1, 2, 3)
        return torch.empty_permuted((batch, count, length, size), order, dtype=dtype).normal_()

    def build():
        inputs = [matrices(heads, queries), *(matrices(heads // shared, keys) for _ in range(2))]
        mask = None
        if kind == "padded":
            mask = torch.arange(keys) < torch.linspace(keys, keys / 2, batch).view(-1, 1, 1, 1)
        elif kind == "bias":
            inputs.append(torch.randn(1, heads, queries, keys, dtype=dtype))
        options = {
            "dropout_p": 0.1 * (mode == "train"),
            "is_causal": kind == "causal",
            "enable_gqa": shared > 1,
        }
        if mask is not None:
            options["attn_mask"] = mask
        for tensor in inputs:
            tensor.requires_grad_(backward)
        grad = matrices(heads, queries)

        def timed(op):
            call = partial(op, *inputs, **options)
            return (lambda: torch.autograd.grad(call(), inputs, grad)) if backward else call

        def stock(*inputs, **options):
            return functional.scaled_dot_product_attention(*inputs, **options)

        ours = timed(fastreg.scaled_dot_product_attention)
        peers = {"eager": timed(functional.scaled_dot_product_attention)}
        return Race(ours, peers, lambda wrap: timed(wrap(stock)))

    return build
