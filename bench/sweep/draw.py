"""Random choices that describe themselves."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "f64": torch.float64}
WIDTHS = [1, 3, 8, 16, 24, 64, 65, 96, 256, 768, 1001, 2048]
PLANES = [(), (), (5,), (1000,), (1, 1), (2, 2), (7, 7), (14, 14), (27, 31), (56, 56), (4, 9, 9)]


class Race(NamedTuple):
    ours: Callable
    peers: dict[str, Callable]
    compilable: Callable | None = None  # from a wrapper such as torch.compile to one more peer


class Draw:
    def __init__(self, seed, scale):
        self.random, self.scale, self.words = random.Random(seed), scale, []

    def pick(self, options, weights=None):
        """One of a list, or a dict's value. The choice or its key joins the description."""
        (key,) = self.random.choices(list(options), weights)
        self.words.append(str(key or ""))
        return options[key] if isinstance(options, dict) else key

    def flag(self, word, chance=0.3):
        return bool(self.pick([word, ""], [chance, 1 - chance]))

    def dtype(self):
        return self.pick(DTYPES, [5, 3, 1, 1])

    def size(self, least=32, most=2**24):
        """A number of elements, uniform in its logarithm."""
        return round(math.exp(self.random.uniform(math.log(least), math.log(most))))

    def shape(self):
        """(N, C, ...), with at least two values a channel."""
        numel, choose = self.size(), self.random.choice
        while True:
            rest = (choose(WIDTHS), *choose(PLANES))
            if 2 * math.prod(rest) <= numel:
                break
        shape = [numel // math.prod(rest), *rest]
        if self.random.random() < 0.25:  # a batch of one or two, with very long rows
            batch = choose([1, 2]) if len(shape) > 2 else 2
            shape[-1], shape[0] = shape[-1] * shape[0] // batch, batch
        shape[0] *= self.scale
        self.words.append("x".join(map(str, shape)))
        return shape

    def layout(self, prefix="", same=0):
        forms = ["contiguous", "channels_last", "transposed", "sliced"]
        options = {f"{prefix}{form}" if prefix or form != forms[0] else "": form for form in forms}
        return self.pick({None: None} | options, [same, 5, 4, 1, 1])


def tensor(shape, dtype, layout="contiguous"):
    dims = list(range(len(shape)))
    if layout == "sliced":
        return torch.empty(*shape[:-1], 2 * shape[-1], dtype=dtype).normal_()[..., : shape[-1]]
    order = {
        "contiguous": dims,
        "channels_last": [0, *dims[2:], *dims[1:2]],
        "transposed": [*dims[:-2], *dims[:-3:-1]],
    }[layout]
    return torch.empty_permuted(shape, order, dtype=dtype).normal_()
