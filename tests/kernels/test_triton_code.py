"""What Triton makes of fastreg/_kernels/triton. Needs Triton and no GPU; run with -m codegen."""

import json
from pathlib import Path

import pytest

from tests.support import python

pytestmark = pytest.mark.codegen

# Whether the kernel that passes over a whole tensor also writes one.
MAIN_LOOPS = {
    "dropout._forward_kernel": True,
    "dropout._backward_kernel": True,
    "dropout._bias_backward_kernel": True,
    "batch_norm._moments_kernel": False,
    "batch_norm._apply_kernel": True,
    "batch_norm._gradient_sums_kernel": False,
    "batch_norm._input_gradient_kernel": True,
    "optimizer._update_kernel": True,
    "grad_norm._squares_kernel": False,
}


@pytest.fixture(scope="module", params=["cuda 80", "cuda 90", "hip gfx942"])
def report(request):
    result = python(Path(__file__).with_name("triton_ahead_of_time.py"), *request.param.split())
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


def test_every_kernel_compiles(report):
    assert {name for name, *_ in report["main"]} == set(report["defined"]) > set(MAIN_LOOPS)


def test_main_loops_move_16_bytes_at_a_time(report):
    narrow = [
        name
        for name, loads, stores in report["main"]
        if name in MAIN_LOOPS and not (loads and stores >= MAIN_LOOPS[name])
    ]
    assert narrow == []


def test_new_shapes_and_rates_compile_nothing(report):
    assert report["recompiled"] == []


def test_the_interpreter_serves_cpu_tensors():
    result = python("-m", "fastreg", "build", FASTREG_BACKEND="triton", TRITON_INTERPRET=1)
    assert "cpu: Triton's interpreter" in result.stdout
    script = (
        "import sys, torch, fastreg; from triton.runtime import interpreter;"
        "interpreter.GridExecutor.__call__ = lambda *_, **__: sys.exit(7);"
        "fastreg.dropout(torch.ones(9))"
    )
    assert python("-c", script, FASTREG_BACKEND="triton", TRITON_INTERPRET=1).returncode == 7
