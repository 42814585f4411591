"""Augment, beside torchvision v2 on each image."""

import torch
from torchvision.transforms import v2

import fastreg
from bench.sweep.draw import Race


def augment(draw):
    channels, numel = draw.pick({"grey": 1, "rgb": 3}, [1, 4]), draw.size(3000)
    side = draw.random.choice([s for s in (7, 28, 32, 65, 224, 1001) if 3 * s * s <= numel])
    count = draw.random.choice([1, 2, *[min(numel // (3 * side * side), 512)] * 4]) * draw.scale
    draw.words.append(f"{count}x{side}x{side}")
    floats, last = draw.flag("float"), draw.flag("channels_last")
    dtype = draw.pick({"": torch.float32, "to_bf16": torch.bfloat16}, [4, 1])
    crop, bilinear = side * 7 // 8, v2.InterpolationMode.BILINEAR
    square = {"scale": (0.25, 0.25), "ratio": (1, 1)}
    # Ours, and torchvision's before and after the cast to float.
    steps = {
        "crop": ({"crop": crop, "padding": 2}, [v2.RandomCrop(crop, 2)], []),
        "flip": ({"hflip": 0.5}, [v2.RandomHorizontalFlip()], []),
        "affine": ({"degrees": 15}, [], [v2.RandomAffine(15, interpolation=bilinear)]),
        "jitter": ({"brightness": 0.3, "contrast": 0.3}, [v2.ColorJitter(0.3, 0.3)], []),
        "hue": ({"hue": 0.1}, [], [v2.ColorJitter(hue=0.1)]),
        "noise": ({"noise": 0.1}, [], [v2.GaussianNoise()]),
        "erase": ({"erase": 0.5}, [], [v2.RandomErasing()]),
        "cutout": ({"cutout": side // 2}, [], [v2.RandomErasing(1, **square)]),
    }
    training = not draw.flag("eval", 0.1)
    chosen = [step for word, step in steps.items() if training and draw.flag(word, 0.25)]
    mixing = training and draw.pick([None, "mixup", "cutmix"], [4, 1, 1])

    def build():
        images = torch.randint(256, (count, channels, side, side), dtype=torch.uint8)
        images = images / 255 if floats else images
        images = images.to(memory_format=torch.channels_last) if last else images
        labels = [torch.randint(10, (count,))] if mixing else []
        options = {key: value for step in chosen for key, value in step[0].items()}
        options |= {mixing: 1.0, "num_classes": 10} if mixing else {}
        ours = fastreg.Augment(**options, mean=0.4, std=0.2, dtype=dtype).train(training)

        early, late = ([t for step in chosen for t in step[k]] for k in (1, 2))
        cast, normalize = v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4], [0.2])
        each = v2.Compose([*early, cast, *late] if late else early) if chosen else None
        mix = mixing and (v2.MixUp if mixing == "mixup" else v2.CutMix)(num_classes=10)

        def stock():  # whatever draws nothing for an image is done for the whole batch
            x = normalize(cast(torch.stack([each(image) for image in images]) if each else images))
            return (mix(x, *labels)[0] if mix else x).to(dtype)

        return Race(lambda: ours(images, *labels), {"torchvision": stock})

    return build
