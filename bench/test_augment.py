"""Augment beside torchvision v2, called on each image, and kornia, which draws for each itself."""

import kornia.augmentation as kornia
import pytest
import torch
from torchvision.transforms import v2

from bench.cases import MEAN, STD, TRAINING_RECIPE
from fastreg import Augment

SIZES = {"256x32x32": (256, 32), "32x224x224": (32, 224)}


def transforms(name, side):
    """Augment's arguments, torchvision's steps before and after the cast to float, and kornia's."""
    if name == "recipe":
        return (
            TRAINING_RECIPE,
            [v2.RandomCrop(side, 4), v2.RandomHorizontalFlip(), v2.ColorJitter(0.4, 0.4, 0.4)],
            [],
            [
                kornia.RandomCrop((side, side), 4),
                kornia.RandomHorizontalFlip(),
                kornia.ColorJitter(0.4, 0.4, 0.4),
            ],
        )
    affine = {"degrees": 15, "translate": (0.1, 0.1), "scale": (0.8, 1.2)}
    warp = v2.RandomAffine(**affine, interpolation=v2.InterpolationMode.BILINEAR)
    square = {"scale": (0.25, 0.25), "ratio": (1, 1)}
    return {
        "affine": (affine, [], [warp], [kornia.RandomAffine(**affine, p=1)]),
        "hue": ({"hue": 0.1}, [], [v2.ColorJitter(hue=0.1)], [kornia.RandomHue((-0.1, 0.1), p=1)]),
        "noise": (
            {"noise": 0.1},
            [],
            [v2.GaussianNoise()],
            [kornia.RandomGaussianNoise(0, 0.1, p=1)],
        ),
        "erase": ({"erase": 1}, [], [v2.RandomErasing(1)], [kornia.RandomErasing(p=1)]),
        "cutout": (
            {"cutout": side // 2},
            [],
            [v2.RandomErasing(1, **square)],
            [kornia.RandomErasing(**square, p=1)],
        ),
    }[name]


def batch(size):
    count, side = SIZES[size]
    return torch.randint(256, (count, 3, side, side), dtype=torch.uint8)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["recipe", "affine", "hue", "noise", "erase", "cutout"])
def test_augment(race, name, size):
    images = batch(size)
    options, early, late, batched = transforms(name, images.size(2))
    ours = Augment(**options, mean=MEAN, std=STD)
    each = v2.Compose(
        [*early, v2.ToDtype(torch.float32, scale=True), *late, v2.Normalize(MEAN, STD)]
    )
    whole = torch.nn.Sequential(*batched, kornia.Normalize(MEAN, STD))
    peers = {
        "torchvision": lambda: torch.stack([each(image) for image in images]),
        "kornia": lambda: whole(images / 255),
    }
    family = "crop + flip + jitter" if name == "recipe" else "other augmentations"
    race(family, lambda: ours(images), peers, 5 * images.numel())


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["mixup", "cutmix"])
def test_mixing(race, name, size):
    """torchvision mixes whole batches only, with one draw for all images."""
    images = batch(size)
    labels = torch.randint(10, (len(images),))
    ours = Augment(**{name: 1.0}, num_classes=10, mean=MEAN, std=STD)
    mix = (v2.MixUp if name == "mixup" else v2.CutMix)(num_classes=10)
    stock = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, True), mix])
    each = kornia.RandomMixUpV2 if name == "mixup" else kornia.RandomCutMixV2
    each, normalize = each(data_keys=["input", "class"]), kornia.Normalize(MEAN, STD)
    peers = {
        "torchvision": lambda: stock(images, labels),
        "kornia": lambda: each(normalize(images / 255), labels),
    }
    race("other augmentations", lambda: ours(images, labels), peers, 5 * images.numel())
