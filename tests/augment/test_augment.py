"""Augment, against torchvision's functional ops."""

import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fastreg import Augment
from tests.support import DTYPES, assert_close, forms, in_form, unchanged

pytestmark = pytest.mark.usefixtures("backend")


def torchvision():
    """The test extra leaves it out: pip would change a user's torch to match it."""
    v2 = pytest.importorskip("torchvision.transforms.v2")
    return v2, v2.functional


STEPS = {
    "padding": (3, 1, 0, 2),
    "hflip": 0.5,
    "degrees": 180,
    "translate": (0.3, 0.1),
    "scale": (0.7, 1.4),
    "brightness": 0.6,
    "contrast": 0.6,
    "saturation": 0.9,
    "hue": 0.5,
    "erase": 0.7,
    "cutout": 5,
    "mixup": 1.0,
    "cutmix": 1.0,
}


def random_images(shape, dtype=torch.uint8):
    images = torch.randint(256, shape, dtype=torch.uint8)
    return images if dtype == torch.uint8 else (images / 255).to(dtype)


def box(sides):
    top, left, bottom, right = (max(int(side), 0) for side in sides)
    return ..., slice(top, bottom), slice(left, right)


def by_torchvision(images, p, size, mean, std):
    (v2, functional), prepared = torchvision(), []
    for k, image in enumerate(functional.to_dtype(images, torch.float64, scale=True)):
        x = functional.pad(image, 50)
        x = functional.crop(x, int(p.top[k]) + 50, int(p.left[k]) + 50, *size)
        x = functional.horizontal_flip(x) if p.flip[k] else x
        x = functional.affine(
            x, float(p.angle[k]), p.translate[k].tolist(), float(p.scale[k]), [0.0, 0.0],
            v2.InterpolationMode.BILINEAR,
        )  # fmt: skip
        x = torch.cat([functional.adjust_brightness(c[None], float(p.brightness[k])) for c in x])
        if len(x) in (1, 3):
            x = functional.adjust_contrast(x, float(p.contrast[k]))
            x = functional.adjust_saturation(x, float(p.saturation[k]))
            x = functional.adjust_hue(x, float(p.hue[k])).double()
        x = functional.normalize(x, mean, std)
        x[box(p.erase[k])] = x[box(p.cutout[k])] = 0
        prepared.append(x)
    mixed = [prepared[k - 1].lerp(x, float(p.mixup[k])) for k, x in enumerate(prepared)]
    for k, x in enumerate(mixed):
        x[box(p.cutmix[k])] = prepared[k - 1][box(p.cutmix[k])]
    return torch.stack(mixed)


@given(
    shape=st.tuples(
        st.integers(1, 5), st.sampled_from([1, 3, 3, 3, 2, 5]), *[st.integers(1, 40)] * 2
    )
    | st.just((9, 3, 70, 67)),
    trim=st.tuples(*[st.integers(0, 9)] * 2),
    steps=st.sets(st.sampled_from(list(STEPS))) | st.just(set(STEPS)),
    source=st.sampled_from([torch.uint8, torch.uint8, *DTYPES]),
    dtype=st.sampled_from(DTYPES),
    form=forms | st.just("channels_last"),
)
def test_matches_torchvision(shape, trim, steps, source, dtype, form):
    channels, size = (
        shape[1],
        [max(side - less, 1) for side, less in zip(shape[2:], trim, strict=True)],
    )
    if channels not in (1, 3):
        steps = steps - {"contrast", "saturation", "hue"}
    mean, std = torch.rand(channels).tolist(), (torch.rand(channels) + 0.5).tolist()
    augment = Augment(
        crop=size, **{name: STEPS[name] for name in steps}, mean=mean, std=std, dtype=dtype
    )
    images = in_form(random_images(shape, source), form)
    params = augment.sample(images)
    with unchanged(images, params.table):
        batch = augment(images, params=params)
    assert batch.dtype == dtype
    # A warp's coordinates are rounded in float32, and neighbouring pixels differ by up to 1.
    scale = 8 * (max(size) if steps & {"degrees", "translate", "scale"} else 2)
    assert_close(batch, by_torchvision(images, params, size, mean, std), scale, torch.float32)


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["contiguous", "channels_last"])
@pytest.mark.parametrize("shape", [(4, 3, 251, 203), (3, 1, 1500, 77), (3, 5, 17, 1001)], ids=str)
def test_bands_of_a_large_image_join_up(shape, form, dtype):
    """A CPU takes such images some rows at a time, unless one of the batch is warped."""
    names = ["hflip", "brightness", "erase", "mixup", "cutmix", *["hue"] * (shape[1] == 3)]
    steps = {name: STEPS[name] for name in names}
    augment = Augment(**steps, padding=(3, shape[2] // 3), cutout=60, noise=0.1, dtype=dtype)
    images = in_form(random_images(shape), form)
    params = augment.sample(images)
    banded = augment(images, params=params)
    params.angle[0] = 10
    assert torch.equal(banded[2:], augment(images, params=params)[2:])


def test_the_layout_is_kept():
    images = random_images((4, 3, 8, 8))
    assert Augment(hflip=0.5)(images).is_contiguous()
    last = Augment(hflip=0.5)(in_form(images, "channels_last"))
    assert last.is_contiguous(memory_format=torch.channels_last)
    assert Augment(hflip=0.5, erase=1)(images[:0]).shape == (0, 3, 8, 8)
    batch, labels = Augment(**STEPS)(images[:0], torch.ones(0, 2))
    assert (batch.shape, labels.shape) == ((0, 3, 8, 8), (0, 2))


@pytest.mark.parametrize("name", [*list(STEPS)[2:], "noise"])
def test_each_image_has_its_own_draw(name):
    images = random_images((1, 3, 32, 32)).repeat(16, 1, 1, 1)
    if name in ("mixup", "cutmix"):
        images[::2] //= 2
    augment = Augment(**{name: (STEPS | {"noise": 0.1, "erase": 1})[name]}, num_classes=2)
    batch, _ = augment(images, torch.zeros(16, dtype=torch.long))
    assert len(batch.unique(dim=0)) > 10


@pytest.mark.parametrize("crop", [8, (7, 9), (13, 14)], ids=str)
def test_eval_mode_only_crops_and_normalises(crop):
    images, labels = random_images((3, 3, 12, 11)), torch.tensor([2, 0, 1])
    augment = Augment(crop=crop, **STEPS, noise=0.1, num_classes=3, mean=0.5, std=0.25).eval()
    with unchanged():
        batch, soft = augment(images, labels)
    assert_close(batch, (torchvision()[1].center_crop(images, crop).double() / 255 - 0.5) * 4)
    assert torch.equal(soft, torch.eye(3)[labels])


def test_replay_and_edit():
    images, augment = random_images((6, 3, 9, 9)), Augment(padding=2, hue=0.2, noise=0.1)
    torch.manual_seed(1)
    batch = augment(images)
    torch.manual_seed(1)
    file = io.BytesIO()
    torch.save(augment.sample(images), file)
    params = torch.load(io.BytesIO(file.getvalue()))
    assert torch.equal(augment(images, params=params), batch)
    params = Augment().sample(images)
    params.flip[2] = 1
    images_after = images.clone()
    images_after[2] = images[2].flip(2)
    assert torch.equal(Augment()(images, params=params), Augment()(images_after))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30, -1e9, 0.0])
def test_no_draw_leads_out_of_bounds(value):
    images, augment = random_images((26, 3, 6, 7)), Augment(degrees=9)
    params = augment.sample(images)
    expected = augment(images, params=params)
    params.table[1:].fill_diagonal_(value)
    assert torch.equal(augment(images, params=params)[0], expected[0])


def test_noise_is_independent_and_normal():
    noise = (Augment(noise=0.05)(torch.full((4, 6, 50, 50), 0.5)) - 0.5) / 0.05
    assert stats.kstest(noise.flatten().cpu(), "norm").pvalue > 1e-6
    planes = torch.cat([noise.view(24, -1), noise.view(24, -1).roll(1, 1)])
    assert planes.corrcoef().triu(1).abs().max() < 6 / 50
    clipped = Augment(noise=2)(torch.full((2, 1, 9, 9), 0.5))
    assert (clipped.min(), clipped.max()) == (0, 1)


@pytest.mark.parametrize(
    "mixing", [{"mixup": 0.4}, {"cutmix": 1}, {"mixup": 0.8, "cutmix": 1}], ids=str
)
@pytest.mark.parametrize("soft", [False, True])
def test_labels_get_the_share_that_was_mixed(mixing, soft):
    labels = torch.arange(40) % 3
    images = torch.eye(3)[labels].view(40, 3, 1, 1).expand(40, 3, 13, 10)
    batch, weights = Augment(**mixing, num_classes=3)(
        images, torch.eye(3)[labels] if soft else labels
    )
    assert_close(weights, batch.double().mean((2, 3)))
    assert_close(weights.sum(1), torch.ones(40))
    assert (weights.amax(1) < 1).sum() > 20


def test_labels_pass_through_when_nothing_is_mixed():
    labels = torch.tensor([7, 9])
    assert Augment(hflip=1)(random_images((2, 1, 3, 3)), labels)[1] is labels


def test_the_draws_have_torchvisions_distributions():
    v2, _ = torchvision()
    count, image = 2000, torch.empty(3, 20, 30, device="cpu")
    geometry = {"degrees": 30, "translate": (0.2, 0.1), "scale": (0.5, 2)}
    colours = {"brightness": 1.5, "contrast": (0.2, 0.4), "saturation": 0.3, "hue": 0.2}
    augment = Augment(padding=(1, 2), hflip=0.3, **geometry, **colours, erase=1, mixup=0.3)
    p = augment.sample(torch.empty(count, 3, 20, 30))

    def same(ours, transform, pick):
        with torch.device("cpu"):
            theirs = [pick(transform.make_params([image])) for _ in range(count)]
        assert stats.ks_2samp(ours.cpu(), theirs, method="asymp").pvalue > 1e-6

    for name in "angle", "scale":
        same(getattr(p, name), v2.RandomAffine(**geometry), lambda d, name=name: d[name])
    for k in 0, 1:
        same(p.translate[:, k], v2.RandomAffine(**geometry), lambda d, k=k: d["translate"][k])
        for ours, key in (p.erase[:, k], "ij"[k]), (p.erase[:, k + 2] - p.erase[:, k], "hw"[k]):
            same(ours, v2.RandomErasing(), lambda d, key=key: d[key])
    for name in colours:
        same(getattr(p, name), v2.ColorJitter(**colours), lambda d, name=name: d[f"{name}_factor"])
    assert (p.top.unique().tolist(), p.left.unique().tolist()) == ([-2, -1, 0, 1, 2], [-1, 0, 1])
    assert stats.binomtest(int(p.flip.sum()), count, 0.3).pvalue > 1e-6
    assert stats.kstest(p.mixup.cpu(), stats.beta(0.3, 0.3).cdf).pvalue > 1e-6


@pytest.mark.parametrize(
    ("options", "shape", "labels", "message"),
    [
        (
            {"crop": 12, "padding": 1},
            (2, 3, 8, 8),
            None,
            r"larger than the padded image \(10, 10\)",
        ),
        ({"hue": 0.1}, (2, 2, 8, 8), None, "hue needs 1 or 3 channels, got 2"),
        ({"num_classes": 3}, (2, 3, 8, 8), [0, 3], r"labels must be in \[0, 3\), got 0 to 3"),
        ({"num_classes": 3}, (2, 3, 8, 8), [-1, 2], r"labels must be in \[0, 3\), got -1 to 2"),
        ({"num_classes": 3}, (2, 3, 8, 8), [0], "labels must be of shape"),
        ({"mixup": 1}, (2, 3, 8, 8), [0, 1], "needs num_classes"),
        ({"mixup": 1, "num_classes": 2}, (2, 3, 8, 8), None, "need the labels"),
        ({"mean": (0, 0, 0)}, (2, 1, 8, 8), None, "mean must be"),
        ({}, (3, 8, 8), None, r"shape \(N, C, H, W\)"),
        ({"hue": 0.6}, None, None, "hue must be"),
        ({"std": 0}, None, None, "std must be"),
        ({"scale": 0.5}, None, None, "scale must be 2 numbers"),
        ({"degrees": (9, -9)}, None, None, r"degrees must be \(min, max\)"),
        ({"noise": math.nan}, None, None, "noise must be"),
        ({"padding": 1.5}, None, None, "padding must be whole pixels"),
        ({"dtype": torch.uint8}, None, None, "dtype must be"),
    ],
)
def test_bad_input(options, shape, labels, message):
    with unchanged(), pytest.raises(ValueError, match=message):
        Augment(**options)(torch.ones(shape), labels and torch.tensor(labels, device="cpu"))


def test_gradient_and_compiled_caller():
    images = torch.full((2, 3, 4, 4), 0.5, requires_grad=True)
    Augment(hflip=0.5, std=0.5)(images).sum().backward()
    assert (images.grad == 2).all()
    compiled = torch.compile(Augment(std=0.5), backend="aot_eager")
    assert (compiled(images.detach()) == 1).all()
