"""Dropout and BatchNorm, as functions and as modules."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

import fastreg
from bench.sweep.draw import Race, tensor

ACTIVATIONS = {
    "": None,
    "relu": nn.ReLU(),
    "relu6": nn.ReLU6(),
    "leaky": nn.LeakyReLU(0.1),
    "silu": nn.SiLU(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "hardswish": nn.Hardswish(),
}
ACTIVATION_WEIGHTS = [5, 4, 1, 1, 1, 1, 1, 1]


class Setting:
    """An input, and how an op is run on it: with a backward pass or not, training or not."""

    def __init__(self, draw, modes=("train", "forward", "eval", "frozen")):
        self.shape, self.dtype, self.layout = draw.shape(), draw.dtype(), draw.layout()
        mode = draw.pick(modes, [8, 2, 2, 1][: len(modes)])
        self.training, self.backward = mode in ("train", "forward"), mode in ("train", "frozen")
        self.grad_layout = self.backward and draw.layout("grad_", same=40)

    def input(self, shape=None):
        x = tensor(shape or self.shape, self.dtype, "contiguous" if shape else self.layout)
        return x.requires_grad_(self.backward)

    def race(self, ours, stock, inputs, parameters=()):
        """Unless another layout was drawn, each contender's gradient has that of its output."""

        def timed(op):
            if not self.backward:
                return torch.no_grad()(partial(op, *inputs))
            grad = torch.empty_like(op(*inputs)).normal_()
            grad = tensor(self.shape, grad.dtype, self.grad_layout) if self.grad_layout else grad
            leaves = [t for t in (*inputs, *parameters) if t is not None]
            return lambda: torch.autograd.grad(op(*inputs), leaves, grad)

        return Race(timed(ours), {"eager": timed(stock)}, lambda wrap: timed(wrap(stock)))


def stock_drop_path(x, p):
    keep = x.new_empty([len(x)] + [1] * (x.dim() - 1)).bernoulli_(1 - p)
    return x * keep.div_(1 - p)


def stock_activation(activation):
    """Its function, in place where that is how models write it."""
    if isinstance(activation, nn.GELU):
        return partial(functional.gelu, approximate=activation.approximate)
    if isinstance(activation, nn.LeakyReLU):
        return partial(functional.leaky_relu, negative_slope=0.1, inplace=True)
    return activation and partial(
        getattr(functional, type(activation).__name__.lower()), inplace=True
    )


def dropout(draw):
    s, p = Setting(draw, ("train", "forward", "eval")), draw.random.choice([0.1, 0.5])
    module = draw.flag("module")
    activation = None if module else draw.pick(ACTIVATIONS, ACTIVATION_WEIGHTS)
    biased, adds = (not module and draw.flag(word) for word in ("bias", "add"))
    inplace = not (s.backward or activation or biased or adds) and draw.flag("inplace")
    act = stock_activation(activation)

    def ours(x, bias, residual):
        return fastreg.dropout(
            x, p, s.training, inplace, bias=bias, activation=activation, residual=residual
        )

    def stock(x, bias, residual):
        if bias is not None:
            x = x + bias
        if act:
            x = act(x) if bias is not None else activation.forward(x)
        x = functional.dropout(x, p, s.training, inplace)
        return x if residual is None else residual + x

    def build():
        x = s.input().zero_() if inplace else s.input()  # else it would grow without limit
        if module:
            modules = (space.Dropout(p, inplace).train(s.training) for space in (fastreg.nn, nn))
            return s.race(*modules, [x])
        others = [s.input(s.shape[-1:]) if biased else None, s.input() if adds else None]
        return s.race(ours, stock, [x, *others])

    return build


def masks(draw):
    s, again = Setting(draw, ("train", "forward")), draw.flag("apply", 0.5)

    def build():
        x = s.input()
        if not again:
            ours, stock = fastreg.dropout_with_mask, torch.native_dropout
            return s.race(lambda x: ours(x, 0.2)[0], lambda x: stock(x, 0.2, True)[0], [x])
        mask = fastreg.dropout_with_mask(x, 0.2)[1]
        factors = mask.to_bool().to(x.dtype) / 0.8  # the quickest form for torch, and the largest
        return s.race(lambda x: fastreg.apply_mask(x, mask), lambda x: x * factors, [x])

    return build


def drop_path(draw):
    s, adds = Setting(draw, ("train", "forward")), draw.flag("add", 0.5)
    module = fastreg.nn.DropPath(0.2)

    def build():
        if not adds:
            return s.race(module, partial(stock_drop_path, p=0.2), [s.input()])
        return s.race(
            lambda x, r: fastreg.drop_path(x, 0.2, residual=r),
            lambda x, r: stock_drop_path(x, 0.2).add_(r),
            [s.input(), s.input()],
        )

    return build


def batch_norm(draw):
    s, interface = Setting(draw), draw.pick(["function", "NormAct", "module", "Sync"], [4, 4, 2, 1])
    fuses = interface in ("function", "NormAct")
    activation = draw.pick(ACTIVATIONS, ACTIVATION_WEIGHTS) if fuses else None
    adds = fuses and draw.flag("add")
    p, path_p = (0.1 * (fuses and s.training and draw.flag(w, 0.15)) for w in ("dropout", "path"))
    act = stock_activation(activation)

    def build():
        name, dtype = (
            f"BatchNorm{max(len(s.shape) - 2, 1)}d",
            torch.promote_types(s.dtype, torch.float32),
        )
        norm = getattr(nn, name)(s.shape[1], dtype=dtype).train(s.training)
        state = (norm.running_mean, norm.running_var, norm.weight, norm.bias, s.training)

        def function(x, residual=None):
            options = {"activation": activation, "dropout": p, "drop_path": path_p}
            return fastreg.batch_norm(x, *state, residual=residual, **options)

        def stock(x, residual=None):
            y = functional.batch_norm(x, *state) if interface == "function" else norm(x)
            y = stock_drop_path(y, path_p) if path_p else y
            y = y if residual is None else y.add_(residual)
            y = act(y) if act else y
            return functional.dropout(y, p) if p else y

        if fuses:
            block = fastreg.nn.NormAct(norm, activation, p or None, path_p or None)
            ours = function if interface == "function" else block.train(s.training)
        else:
            kind = getattr(fastreg.nn, name if interface == "module" else "SyncBatchNorm")
            ours, stock = kind(s.shape[1], dtype=dtype).train(s.training), norm
            ours.weight, ours.bias = norm.weight, norm.bias
        return s.race(ours, stock, [s.input() for _ in range(1 + adds)], list(norm.parameters()))

    return build
