"""Gives a stock model the draws that its fused twin made, so that the two can be compared."""

import contextlib
from collections import defaultdict
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

import fastreg
from fastreg._arguments import dense_order
from fastreg._ops._spec import Op
from fastreg._ops.attention import ATTENTION


class Replay(TorchDispatchMode):
    """Compile and run the fused model under `recording()`, and then the stock one under this.

    The fused ops use generators of their own, so what is not fused draws the same in both runs.
    """

    def __init__(self):
        super().__init__()
        self.calls = []  # the arguments of each fused op but attention
        self.attentions = []
        self.draws = defaultdict(list)

    @contextlib.contextmanager
    def recording(self):
        with mock.patch.object(Op, "run", self._spy(Op.run)):
            yield

    def _spy(self, real):
        def spy(op, *arguments):
            a = op.defaults() | dict(zip(op.defaults(), arguments, strict=False))
            if op is ATTENTION:
                return real(op, *(a | {"generator": self._attend(a)}).values())
            self.calls.append(a | {"op": op.name})
            if type(a["x"]) is FakeTensor:  # DDP tries each of its pieces out
                return real(op, *arguments)
            x, source = a["x"], torch.Generator().manual_seed(len(self.calls))
            if a["path_p"]:
                kept = torch.rand(len(x), generator=source, dtype=torch.float32) >= a["path_p"]
                self._keep(kept.view(-1, *[1] * (x.dim() - 1)), a["path_p"])
            if 0 < a["p"] < 1:
                ones = torch.empty_permuted(x.shape, a["dim_order"] or dense_order(x)).fill_(1)
                self._keep(fastreg.dropout(ones, a["p"], generator=source) != 0, a["p"])
            y = real(op, *(a | {"generator": source.manual_seed(len(self.calls))}).values())
            assert y.grad_fn is None or "fastreg" in y.grad_fn.name()
            return y

        return spy

    def _attend(self, a):
        """Keeps the mask that attention is about to draw, and returns its generator."""
        self.attentions.append(a)
        seed, p, keys = 10**6 + len(self.attentions), a["dropout_p"], a["key"].size(-2)
        source = torch.Generator().manual_seed(seed)
        if p:
            ones = torch.ones(*a["query"].shape[:-1], keys + -keys % 8)
            self._keep(fastreg.dropout(ones, p, generator=source)[..., :keys] != 0, p)
        return source.manual_seed(seed)

    def _keep(self, kept, p):
        self.draws[kept.shape, round(1 - p, 9)].append(kept)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.bernoulli_.float:
            waiting = self.draws[args[0].shape, round(args[1] if args[1:] else 0.5, 9)]
            if waiting:
                return args[0].copy_(waiting.pop(0))
        return op(*args, **kwargs or {})

    def assert_all_used(self):
        assert not any(self.draws.values())
