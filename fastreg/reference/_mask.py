"""The dropout mask that users hold."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils import _pytree


@dataclass(frozen=True, eq=False)
class Mask:
    """Which elements a dropout kept, at one bit each.

    Attributes:
        bits: uint8, in `dim_order`, least significant bit first, padded with zeros.
        shape: The shape of the tensor that it was drawn for.
        dim_order: That tensor's dimensions, from outermost in memory to innermost.
        p: The probability of dropping.
    """

    bits: Tensor
    shape: Sequence[int]
    dim_order: Sequence[int]
    p: float

    def to_bool(self) -> Tensor:
        """A tensor of the mask's shape that is True where an element is kept."""
        weights = _bit_weights(self.bits.device)
        sizes = [self.shape[dim] for dim in self.dim_order]
        count = 1
        for size in sizes:
            count *= size
        kept = (self.bits.unsqueeze(1) & weights).flatten()[:count] != 0
        return kept.view(sizes).permute([self.dim_order.index(d) for d in range(len(sizes))])

    @classmethod
    def from_bool(cls, kept: Tensor, dim_order: Sequence[int], p: float) -> "Mask":
        """Pack a boolean tensor."""
        flat = kept.permute(tuple(dim_order)).flatten().to(torch.uint8)
        flat = torch.nn.functional.pad(flat, (0, -flat.numel() % 8))
        bits = (flat.view(-1, 8) * _bit_weights(kept.device)).sum(1, dtype=torch.uint8)
        return cls(bits, kept.shape, tuple(dim_order), p)


def _bit_weights(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


_pytree.register_pytree_node(
    Mask,
    lambda mask: ([mask.bits], (tuple(mask.shape), tuple(mask.dim_order), mask.p)),
    lambda leaves, fields: Mask(next(iter(leaves)), torch.Size(fields[0]), *fields[1:]),
    serialized_type_name="fastreg.Mask",
    flatten_with_keys_fn=lambda mask: (
        [(_pytree.GetAttrKey("bits"), mask.bits)],
        (tuple(mask.shape), tuple(mask.dim_order), mask.p),
    ),
)
