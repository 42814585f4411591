"""Compiles the Triton kernels for a GPU that is not there, and prints what came of it as JSON.

The launches come from the public API, on CPU tensors, and go through Triton's own specialisation.
They are compiled and not run. Usage: triton_ahead_of_time.py cuda 90, or hip gfx942.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import fastreg
from fastreg._kernels import load
from fastreg._kernels import triton as launchers
from fastreg._kernels.triton import (
    augment,
    batch_norm,
    channels,
    dropout,
    grad_norm,
    optimizer,
    tensor_table,
)
from fastreg.optim._clipping import total_norm
from tests.support import split_batch_norm

kind, architecture = sys.argv[1:]
target = GPUTarget(kind, *((int(architecture), 32) if kind == "cuda" else (architecture, 64)))
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
)
for module in augment, batch_norm, channels, grad_norm, tensor_table:
    module.DEVICE = "cpu"
load.extension.use_python_backend("cpu", launchers)

if kind == "cuda":
    ASSEMBLY, WIDE = "ptx", [rf"{op}\.global\S*\.(v4\.[bfu]32|v2\.[bfu]64)" for op in ("ld", "st")]
else:
    ASSEMBLY, WIDE = "amdgcn", [rf"(global|buffer)_{op}_dwordx4" for op in ("load", "store")]
# No kernel runs, so the norm is unset, and the host must not skip a step for it.
fastreg.optim._base.total_norm = lambda grads: total_norm(grads).fill_(1)
compiled = {}
real_run = triton.JITFunction.run


def compile_only(kernel, *arguments, grid, warmup, **options):
    binary = real_run(kernel, *arguments, grid=grid, warmup=True, **options)
    wide = [bool(re.search(pattern, binary.asm[ASSEMBLY])) for pattern in WIDE]
    compiled[binary.hash] = [f"{kernel.fn.__module__.split('.')[-1]}.{kernel.fn.__name__}", *wide]


triton.JITFunction.run = compile_only


def train(batch, width, side, p):
    """Shapes as models have them."""
    for dtype, form in (
        (torch.bfloat16, torch.channels_last),
        (torch.float32, torch.contiguous_format),
    ):
        x = (
            torch.ones(batch, width, side, side, dtype=dtype)
            .to(memory_format=form)
            .requires_grad_()
        )
        block = fastreg.nn.NormAct(torch.nn.BatchNorm2d(width, momentum=p), "relu")
        flat = fastreg.dropout(block(x, x).view_as(x).flatten(2).transpose(1, 2).contiguous(), p)
        bias = torch.nn.Parameter(torch.ones(width))
        fastreg.dropout(flat, p, bias=bias, activation="gelu", residual=flat).sum().backward()
        weight = torch.nn.Parameter(x.detach())
        weight.grad = x.grad
        fastreg.optim.SGD([weight, bias], p, p, weight_decay=p, l1=p, max_norm=p).step()
        fastreg.optim.AdamW([weight, bias], p, (p, p), p, max_grad_norm=p).step()
    fastreg.Augment(crop=side, hflip=p)(torch.ones(batch, 3, side, 2 * side, dtype=torch.uint8))


def corners():
    """The other dtypes, activations and ways to lie in memory."""
    activations = ["relu6", "leaky_relu", "silu", torch.nn.GELU("tanh"), "hardswish"]
    for k, activation in enumerate(activations):
        dtype = [torch.float16, torch.float64][k % 2]
        x = torch.ones([(3, 5, 7), (2, 3, 999)][k % 2], dtype=dtype, requires_grad=True)
        norm = torch.nn.BatchNorm1d(x.size(1), momentum=None, dtype=dtype).train(k != 2)
        y = (
            fastreg.nn.NormAct(norm, None, 0.5, 0.5)(x)
            if k < 2
            else fastreg.nn.NormAct(norm, activation)(x, x)
        )
        y = fastreg.dropout(y, 0, activation=activation)
        fastreg.drop_path(y, 0.5).sum().backward()
        for kind in fastreg.optim.SGD, fastreg.optim.AdamW:
            scaled = kind([x], max_norm=1, max_grad_norm=1)
            scaled.grad_scale, scaled.found_inf = torch.ones(()), torch.zeros(())
            scaled.step()
    split_batch_norm([x.detach(), x.detach()], [x.detach(), x.detach()])
    fastreg.Augment(dtype=torch.bfloat16)(torch.ones(2, 5, 4, 6, dtype=torch.float16))


train(16, 64, 8, 0.1)
main = list(compiled.values())
train(9, 24, 12, 0.25)
train(33, 1000, 16, 0.5)
recompiled = list(compiled.values())[len(main) :]
corners()
defined = [
    f"{module.__name__.split('.')[-1]}.{name}"
    for module in (augment, batch_norm, dropout, grad_norm, optimizer)
    for name in vars(module)
    if name.endswith("_kernel")
]
print(json.dumps({"main": main, "recompiled": recompiled, "defined": defined}))
