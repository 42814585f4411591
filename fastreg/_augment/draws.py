"""Drawing an augmentation's parameters. The distributions are torchvision's."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from fastreg._arguments import has_values
from fastreg.reference._augment_params import (
    COLUMN,
    NEUTRAL,
    AugmentParams,
    centre_offset,
    constant,
    is_intercepted,
    tensor_cache,
)

Range = tuple[float, float]

_ERASED_AREA = (0.02, 0.33)
_ERASED_LOG_RATIO = (math.log(0.3), math.log(3.3))
_ERASE_ATTEMPTS = 10
# Both of Beta(a, a)'s gamma variates underflow with probability exp(-1416 a), and then give 0.5.
_TINY_ALPHA = 0.02


@dataclass(frozen=True)
class Settings:
    """Augment's arguments, checked and spelled out."""

    crop: tuple[int, ...] | None
    padding: tuple[int, ...]  # left, top, right, bottom
    hflip: float
    degrees: Range
    translate: tuple[float, ...]
    scale: Range
    brightness: Range
    contrast: Range
    saturation: Range
    hue: Range
    noise: float
    erase: float
    cutout: int
    mixup: float
    cutmix: float

    def output_size(self, height: int, width: int) -> tuple[int, ...]:
        return self.crop or (height, width)

    def clips(self) -> bool:
        """Whether any step clips to [0, 1]."""
        factors = self.brightness, self.contrast, self.saturation
        return factors != ((1, 1),) * 3 or self.hue != (0, 0) or self.noise != 0


@tensor_cache
def _uniform_columns(
    s: Settings, height: int, width: int, device: torch.device
) -> tuple[int, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Most columns are `low + span * u`, some of them rounded down, and few of them vary.

    Returns how many u there are, and each column's u, low, span, rounding and upper limit.
    """
    out_height, out_width = s.output_size(height, width)
    left, top, right, bottom = s.padding
    padded = (height + top + bottom, width + left + right)
    if out_height > padded[0] or out_width > padded[1]:
        raise ValueError(f"fastreg.Augment: crop {s.crop} is larger than the padded image {padded}")
    reach_x = s.translate[0] * out_width
    reach_y = s.translate[1] * out_height
    ranges = {
        COLUMN["top"]: (-top, height + bottom - out_height + 1, True),
        COLUMN["left"]: (-left, width + right - out_width + 1, True),
        COLUMN["flip"]: (s.hflip, s.hflip + 1, True),
        COLUMN["angle"]: (*s.degrees, False),
        COLUMN["translate"]: (0.5 - reach_x, 0.5 + reach_x, True),
        COLUMN["translate"] + 1: (0.5 - reach_y, 0.5 + reach_y, True),
        COLUMN["noise"]: (s.noise, s.noise, False),
    }
    for name in "scale", "brightness", "contrast", "saturation", "hue":
        least, greatest = getattr(s, name)
        ranges[COLUMN[name]] = (least, greatest, False)
    columns = [ranges.get(k, (value, value, False)) for k, value in enumerate(NEUTRAL)]
    # The last row is the largest whole number below the range's end, which rounding could reach.
    rows = [
        (low, high - low, whole, math.ceil(high) - 1 if whole else math.inf)
        for low, high, whole in columns
    ]
    low, span, whole, most = constant(tuple(zip(*rows, strict=True)), device)
    varies = [high > (math.floor(low) + 1 if whole else low) for low, high, whole in columns]
    source = constant(tuple(max(n - 1, 0) for n in accumulate(varies)), device).long()
    if not any(varies):
        low = torch.where(whole.bool(), low.floor(), low)
    return sum(varies), source, low, span, whole, most


def _rows(row: Tensor, count: int) -> Tensor:
    return torch.expand_copy(row, (count, -1))  # in a quarter of the time of repeat()


def centred(
    s: Settings, count: int, height: int, width: int, device: torch.device
) -> AugmentParams:
    """Only the crop of torchvision's `center_crop`."""
    out_height, out_width = s.output_size(height, width)
    row = list(NEUTRAL)
    row[COLUMN["top"]] = centre_offset(height, out_height)
    row[COLUMN["left"]] = centre_offset(width, out_width)
    key = torch.zeros(2, dtype=torch.int64, device=device)
    return AugmentParams(_rows(constant(tuple(row), device), count), key)


def _erase(s: Settings, u: Tensor, size: tuple[int, ...], boxes: Tensor) -> None:
    """Takes each image's first attempt that fits. Heights and widths are two rows."""
    low, span, sign, limit = _erase_constants(size, u.device)
    area, log_ratio, rest = torch.addcmul(low, u, span).unbind()
    sides = (log_ratio * sign).exp_().mul_(area).sqrt_().round_()
    low_enough, narrow_enough = (sides < limit).unbind()
    found, first = (low_enough & narrow_enough).max(1, keepdim=True)
    chance, shares = rest.T[:3].unsqueeze(2).split_with_sizes((1, 2))
    sides = sides.gather(2, first.expand(2, -1, -1)).where(found & (chance < s.erase), 0)
    corner = (limit - sides).add_(1).mul_(shares).floor_()
    boxes.copy_(torch.cat([corner, corner + sides]).squeeze(2).T)


@tensor_cache
def _erase_constants(size: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
    ranges = [[share * math.prod(size) for share in _ERASED_AREA], _ERASED_LOG_RATIO, (0, 1)]
    rows = tuple(low for low, _ in ranges), tuple(high - low for low, high in ranges), (1, -1), size
    return tuple(constant(row, device).view(-1, 1, 1) for row in rows)


def _uniform(device: torch.device, *shape: int) -> Tensor:
    return torch.rand(*shape, dtype=torch.float32, device=device)


def _place(boxes: Tensor, size: Tensor, reach: Tensor) -> None:
    """Each box is a pixel drawn anywhere in the image, plus `reach` for each of its two corners."""
    pixel = _uniform(size.device, boxes.shape[0], 1, 2).mul_(size).floor_()
    boxes.view(-1, 2, 2).copy_(pixel + reach)


def _beta_by_logs(alpha: Tensor) -> Tensor:
    """Each row's two shares, from the logarithms of their gamma variates.

    Gamma(a) is Gamma(a + 1) * U^(1 / a), and -log U is exponential.
    """
    log_gamma = torch._standard_gamma(alpha + 1).log()
    exponential = torch.empty_like(log_gamma).exponential_()
    return (log_gamma - log_gamma.flip(1) - (exponential - exponential.flip(1)) / alpha).sigmoid()


def _mix(s: Settings, size: tuple[int, ...], params: AugmentParams) -> None:
    count = params.table.shape[0]
    device = params.table.device
    alpha = constant((s.cutmix or s.mixup,), device, torch.float64)
    cuts = None
    if s.mixup and s.cutmix:  # each image gets one of them
        cuts = _uniform(device, count) < 0.5
        alpha = alpha.where(cuts.unsqueeze(1), constant((s.mixup,), device, torch.float64))
    tiny = 0 < s.mixup < _TINY_ALPHA or 0 < s.cutmix < _TINY_ALPHA
    # torch's own sampler is quicker, but it underflows, and takes no fake tensors.
    beta = _beta_by_logs if tiny or not has_values(alpha) else torch._sample_dirichlet
    share, rest = beta(alpha.expand(count, 2)).float().unbind(1)
    if cuts is not None:
        share = share.masked_fill(cuts, 1)
        rest = rest * cuts
    if s.mixup:
        params.mixup.copy_(share)
    if s.cutmix:
        halves = constant(tuple((k * size[0], k * size[1]) for k in (-0.5, 0.5)), device)
        reach = (rest.sqrt().view(-1, 1, 1) * halves).trunc_()
        _place(params.cutmix, constant(size, device), reach)


def draw(s: Settings, count: int, height: int, width: int, device: torch.device) -> AugmentParams:
    varying, source, low, span, whole, most = _uniform_columns(s, height, width, device)
    if varying:
        table = torch.addcmul(low, _uniform(device, count, varying).index_select(1, source), span)
        # Exact for weights of 0 and 1, and quicker than where().
        table.lerp_(table.floor(), whole).clamp_(max=most)
    else:
        table = _rows(low, count)
    params = AugmentParams(table, torch.randint(2**62, (2,), device=device))
    if not (s.erase or s.cutout or s.mixup or s.cutmix):
        return params

    size = s.output_size(height, width)
    with nullcontext() if is_intercepted() else torch.inference_mode():  # small ops are quicker
        if s.erase:
            _erase(s, _uniform(device, 3, count, _ERASE_ATTEMPTS), size, params.erase)
        if s.cutout:
            reach = (-(s.cutout // 2),), (s.cutout - s.cutout // 2,)
            _place(params.cutout, constant(size, device), constant(reach, device))
        if s.mixup or s.cutmix:
            _mix(s, size, params)
    return params
