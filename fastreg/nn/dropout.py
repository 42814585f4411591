"""Dropout and drop path as modules."""

import torch
from torch import Tensor

from fastreg._arguments import probability
from fastreg._ops import dropout as _dropout
from fastreg._ops import fx


class Dropout(torch.nn.Dropout):
    """`torch.nn.Dropout` on `fastreg.dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        if fx.is_leaf(self, input):
            return fx.record_module(self, input)
        return _dropout.dropout(input, self.p, self.training, self.inplace)


class _PlainDropPath(torch.nn.Module):
    """`DropPath` in torch's own ops, which TorchScript takes."""

    def __init__(self, p: float, scale_by_keep: bool = True) -> None:
        super().__init__()
        self.p = probability("nn.DropPath", "p", p)
        self.scale_by_keep = scale_by_keep

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        kept = torch.rand([input.size(0)], dtype=torch.float32, device=input.device) >= self.p
        y = (input.transpose(0, -1) * kept).transpose(0, -1)
        return y * (1 / (1 - self.p)) if self.scale_by_keep and self.p < 1 else y

    def extra_repr(self) -> str:
        return f"p={self.p}, scale_by_keep={self.scale_by_keep}"


class DropPath(_PlainDropPath):
    """Stochastic depth: in training, drops each sample whole with probability `p`."""

    def forward(self, input: Tensor) -> Tensor:
        if fx.is_leaf(self, input):
            return fx.record_module(self, input)
        return _dropout.drop_path(input, self.p, self.training, scale_by_keep=self.scale_by_keep)
