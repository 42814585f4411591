"""The optimizers, the compile back end and early stopping."""

import copy
import itertools
from functools import partial

import torch
from torch import nn

import fastreg
from bench.sweep.draw import Race, tensor
from fastreg._compile import backend


def _parameter_shapes(draw):
    numel, choose = draw.size(1000), draw.random.choice
    kind = draw.pick(["convs", "matrices", "tiny", "long_rows", "short_rows"])
    shapes = {
        "convs": lambda: choose(
            [(64, 3, 7, 7), (65, 65, 3, 3), (96, 1, 3, 3), (256, 64, 1, 1), (64,)]
        ),
        "matrices": lambda: choose([(1001, 65), (256, 256), (10, 300), (768, 768), (256,)]),
        "tiny": lambda: choose([(), (3,), (16,), (4, 5), (8, 1, 3, 3)]),
        "long_rows": lambda: (choose([1, 2, 3]), numel // 3),
        "short_rows": lambda: (numel // 4, choose([1, 3, 9])),
    }[kind]
    found, total = [], 0
    while total < numel and len(found) < 5000:
        found.append(shapes())
        total += torch.Size(found[-1]).numel()
    draw.words.append(f"{len(found) * draw.scale}x{total // len(found)}")
    return found * draw.scale  # drawing more would change the choices that follow


def sgd(draw):
    options = {"momentum": 0.9 * draw.flag("momentum", 0.7)}
    options["weight_decay"] = 1e-4 * draw.flag("l2", 0.6)
    if options["momentum"]:
        options |= draw.pick({"": {}, "nesterov": {"nesterov": True}, "damped": {"dampening": 0.1}})
    decoupled = bool(options["weight_decay"]) and draw.flag("decoupled", 0.2)
    return _optimizer(draw, "SGD", options, decoupled)


def adamw(draw):
    options = {"weight_decay": 1e-2 * draw.flag("decay", 0.8), "amsgrad": draw.flag("amsgrad", 0.2)}
    return _optimizer(draw, "AdamW", options)


def _optimizer(draw, kind, options, decoupled=False):
    """`decoupled` is SGD's option, which stock lacks."""
    shapes, dtype = _parameter_shapes(draw), draw.dtype()
    layouts = [
        draw.pick({"": "contiguous", word: "channels_last"}, [4, 1])
        for word in ("nhwc", "grad_nhwc")
    ]
    options |= {"lr": 1e-3, "maximize": draw.flag("maximize", 0.1)}
    clips = draw.flag("clip")
    l1_mode, limit = draw.pick([None, "penalty", "proximal"], [4, 1, 1]), draw.flag("max_norm")
    kahan = dtype.itemsize != 2 or not draw.flag("no_kahan")
    own = {"l1": 1e-5 * bool(l1_mode), "l1_mode": l1_mode or "penalty", "kahan": kahan}
    own |= {"max_norm": 1.0 if limit else None, "max_grad_norm": 1.0 if clips else None}
    if decoupled:
        own["decoupled_weight_decay"] = True

    def parameters():
        torch.manual_seed(0)
        for shape in shapes:
            weight, grad = (
                tensor(shape, dtype, f if len(shape) == 4 else "contiguous") for f in layouts
            )
            param = nn.Parameter(weight.mul_(0.05))
            param.grad = grad.mul_(0.01)
            yield param

    def stock(**how):
        params = list(parameters())
        grads, matrices = [p.grad for p in params], [p for p in params if p.dim() > 1]
        optimizer = getattr(torch.optim, kind)(
            params, **options | ({"weight_decay": 0} if decoupled else {}), **how
        )

        @torch.no_grad()
        def step():
            if clips:
                nn.utils.clip_grad_norm_(params, 1.0)
            if l1_mode == "penalty":
                torch._foreach_add_(grads, torch._foreach_sign(params), alpha=1e-5)
            if decoupled:
                torch._foreach_mul_(params, 1 - 1e-7)
            optimizer.step()
            for param in params if l1_mode == "proximal" else []:
                param.sub_(param.clamp(-1e-8, 1e-8))
            for param in matrices if limit else []:
                param.renorm_(2, 0, 1.0)

        return step

    def build():
        peers = {"eager": stock()}
        # torch's fused step is wrong in 16 bits, and for a gradient in another layout.
        if dtype.itemsize > 2 and layouts[0] == layouts[1]:
            peers["fused"] = stock(fused=True)
        return Race(getattr(fastreg.optim, kind)(parameters(), **options, **own).step, peers)

    return build


class _Block(nn.Module):
    def __init__(self, width, planar, activation, p):
        super().__init__()
        mix = (
            nn.Conv2d(width, width, 3, padding=1, groups=width)
            if planar
            else nn.Linear(width, width)
        )
        self.mix, self.norm = mix, (nn.BatchNorm2d if planar else nn.BatchNorm1d)(width)
        self.activation, self.dropout = activation(), nn.Dropout(p)

    def forward(self, x):
        return self.dropout(self.activation(self.norm(self.mix(x)) + x))


def compiled(draw):
    """A small residual network."""
    width, side = draw.pick([3, 16, 65, 256]), draw.pick({"mlp": 0, "7x7": 7, "28x28": 28})
    plane = [side, side] if side else []
    batch = max(2, draw.size(1000, 2**21) // (width * max(side, 1) ** 2)) * draw.scale
    depth, training = draw.pick([4, 8, 16]), not draw.flag("eval")
    activation = draw.pick({"relu": nn.ReLU, "silu": nn.SiLU, "hardswish": nn.Hardswish})
    p, last = 0.1 * draw.flag("dropout"), bool(side) and draw.flag("channels_last", 0.5)
    draw.words.append(f"batch{batch}")

    def build():
        model = nn.Sequential(*(_Block(width, bool(side), activation, p) for _ in range(depth)))
        x = tensor([batch, width, *plane], torch.float32, "channels_last" if last else "contiguous")
        params = list(model.train(training).parameters())

        def timed(model):
            if not training:
                return torch.no_grad()(partial(model, x))
            return lambda: torch.autograd.grad(model(x), params, x)

        ours = timed(torch.compile(model, backend=backend))
        return Race(ours, {"eager": timed(model)}, lambda wrap: timed(wrap(model)))

    return build


def early_stopping(draw):
    """Every step improves, and so keeps the weights."""
    shapes = _parameter_shapes(draw)

    def build():
        model = nn.ParameterList(torch.ones(shape) for shape in shapes)
        stopper, losses, kept = fastreg.EarlyStopping(model), itertools.count(0, -1), {}
        stock = {"eager": lambda: kept.update(best=copy.deepcopy(model.state_dict()))}
        return Race(lambda: stopper.step(next(losses)), stock)

    return build
