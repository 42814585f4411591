"""Ordinary input that Augment could misread."""

import math

import pytest
import torch
from scipy import stats

from fastreg import Augment
from tests.support import assert_close, in_form, unchanged


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("training", [True, False])
def test_a_batch_with_its_channels_last_is_refused(channels, training, backend):
    images = torch.zeros(2, 32, 32, channels, dtype=torch.uint8)
    augment = Augment(hflip=0.5, hue=0.1, mean=[0.5] * channels).train(training)
    for call in augment, augment.sample:
        with unchanged(), pytest.raises(ValueError, match=r"looks like \(N, H, W, C\)"):
            call(images)
    assert Augment(mean=[0.5] * 32)(images).shape == images.shape
    assert Augment()(images[:, :4]).shape == (2, 4, 32, channels)


@pytest.mark.parametrize("step", ["brightness", "contrast", "saturation", "hue", "noise"])
@pytest.mark.parametrize("value", [255, 2.1, -0.6])
def test_floats_far_outside_the_range_are_refused_by_a_step_that_clips(step, value, backend):
    images = in_form(torch.rand(2, 3, 5, 6), "channels_last")
    images[1, 2, 4, 5] = value
    augment = Augment(**{step: 0.2})
    params = augment.sample(images)
    refused = pytest.raises(ValueError, match=r"must be in the range \[0, 1\]")
    with unchanged(), refused:
        augment(images)
    with refused:
        Augment()(images, params=params)
    assert torch.equal(augment.eval()(images), images)
    assert torch.equal(Augment(hflip=1)(images), images.flip(3))


def test_a_small_overshoot_is_clipped(backend):
    images = torch.tensor([-0.5, 0.25, 2]).view(1, 1, 1, 3)
    assert Augment(brightness=(2, 2))(images).flatten().tolist() == [0, 0.5, 1]


def test_every_batch_is_checked_on_a_cpu():
    augment = Augment(brightness=0.2)
    augment(torch.rand(2, 3, 5, 5))
    with pytest.raises(ValueError, match="range"):
        augment(torch.full((2, 3, 5, 5), 255.0))


def test_only_the_first_batch_waits_for_a_gpu(gpu):
    augment = Augment(brightness=0.2, mixup=1.0)
    images, labels = torch.rand(2, 3, 5, 5), torch.tensor([[0], [1]])
    augment(images, labels)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch, _ = augment(images * 255, labels)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batch.max() <= 1


def one_hot_images(classes):
    return torch.eye(3)[classes].view(-1, 3, 1, 1).expand(-1, 3, 6, 6)


@pytest.mark.parametrize("mixing", ["mixup", "cutmix"])
def test_a_column_of_classes(mixing, backend):
    classes = torch.arange(12) % 3
    images, column = one_hot_images(classes), classes[:, None]
    batch, labels = Augment(**{mixing: 1.0}, num_classes=3)(images, column)
    assert_close(labels, batch.double().mean((2, 3)))
    with unchanged(), pytest.raises(ValueError, match="needs num_classes"):
        Augment(**{mixing: 1.0})(images, column)


@pytest.mark.parametrize(
    ("dtype", "high"), [(torch.float32, 7), (torch.int64, 1), (torch.bool, 1)], ids=str
)
def test_a_column_of_amounts_is_mixed(dtype, high, backend):
    classes = torch.arange(12) % 2
    batch, labels = Augment(mixup=1.0)(one_hot_images(classes), (classes * high)[:, None].to(dtype))
    assert_close(labels, high * batch[:, 1:2, 0, 0].double())


@pytest.mark.parametrize(("field", "value"), [("mixup", 0.25), ("cutmix", [0, 0, 3, 6])])
@pytest.mark.parametrize("shape", [(3,), (3, 1)], ids=str)
def test_mixing_that_was_set_by_hand_reaches_the_labels(field, value, shape, backend):
    classes = torch.arange(3)
    images, classes = one_hot_images(classes), classes.view(shape)
    params = Augment().sample(images)
    assert (Augment()(images, classes, params=params)[1] == classes).all()
    getattr(params, field)[1] = torch.tensor(value)
    batch, labels = Augment(num_classes=3)(images, classes, params=params)
    assert_close(labels, batch.double().mean((2, 3)))
    with pytest.raises(ValueError, match="needs num_classes"):
        Augment()(images, classes, params=params)


def test_labels_stay_on_their_device():
    images, labels = torch.zeros(2, 1, 5, 5), torch.tensor([0, 1])
    with torch.device("meta"):
        _, soft = Augment(mixup=1.0, degrees=9, num_classes=2, mean=0.5)(images, labels)
    assert soft.is_cpu


def test_a_mask_is_no_image():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    pixels = torch.full((2, 1, 5, 5), 255, dtype=torch.uint8)
    with pytest.raises(TypeError, match=r"tv_tensors\.Mask"):
        Augment()(tv_tensors.Mask(pixels))
    assert (Augment()(tv_tensors.Image(pixels)) == 1).all()


@pytest.mark.parametrize("alpha", [1e-6, 1e-3, 0.015, 0.02])
@pytest.mark.parametrize("cutmix", [0, 1.0])
def test_a_tiny_alpha_draws_from_beta(alpha, cutmix, backend):
    count = 40_000
    shares = Augment(mixup=alpha, cutmix=cutmix).sample(torch.empty(count, 1, 1, 1)).mixup
    beta, used = stats.beta(alpha, alpha), 0.5 if cutmix else 1
    for low, high in (-math.inf, 1e-20), (1e-20, 0.1), (0.1, 0.9), (0.9, 0.9999):
        found = int(((shares > low) & (shares <= high)).sum())
        chance = used * (beta.cdf(high) - beta.cdf(low))
        assert stats.binomtest(found, count, chance).pvalue > 1e-6


def test_a_tiny_alpha_cuts_out_all_or_nothing(backend):
    boxes = Augment(cutmix=1e-4).sample(torch.empty(2000, 1, 20, 20)).cutmix
    heights = boxes[:, 2] - boxes[:, 0]
    assert ((heights > 0) & (heights < 18)).sum() < 10


@pytest.mark.parametrize("size", [(5, 6), (6, 20), (15, 8), (16, 9)], ids=str)
def test_eval_mode_pads_a_small_image(size, backend):
    functional = pytest.importorskip("torchvision.transforms.v2.functional")
    images = torch.rand(2, 3, *size)
    augment = Augment(crop=9, mean=0.5).eval()
    expected = functional.center_crop(images, 9).double() - 0.5
    assert_close(augment(images), expected)
    assert_close(augment(images, params=augment.sample(images)), expected)


def test_none_turns_a_step_off():
    steps = "padding hflip degrees translate scale brightness contrast saturation hue noise"
    options = dict.fromkeys([*steps.split(), "erase", "cutout", "mixup", "cutmix"])
    assert Augment(**options).settings == Augment().settings
