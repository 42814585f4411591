"""What takes a process of its own: attention's peak memory, and its bfloat16 products."""

import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT, python

pytestmark = pytest.mark.ci


def test_length_8192_needs_no_array_of_scores():
    script = """
import resource, torch, fastreg
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
def step(length):
    x = torch.randn(1, 1, length, 16, requires_grad=True)
    mask = torch.zeros(1, 1, 1, length, requires_grad=True)
    fastreg.scaled_dot_product_attention(x, x, x, mask, 0.1).sum().backward()
torch.set_num_threads(2)
step(256)
before = peak()
step(8192)
print((peak() - before) / 8192**2)
"""
    result = python("-c", script)
    assert float(result.stdout) < 0.5, result.stderr  # bytes for each score


def test_bfloat16_products_in_pairs(tmp_path):
    """Many processors have no such products, so a stand-in computes them."""
    library = tmp_path / "paired.so"
    source = Path(__file__).with_name("paired_bfloat16.cpp")
    subprocess.run(
        ["c++", "-std=c++20", "-O2", "-shared", "-fPIC", source, "-o", library], check=True
    )
    script = """
import ctypes, sys, pytest, torch, fastreg
from tests import backends
products = ctypes.c_int64.in_dll(ctypes.CDLL(sys.argv[1]), "paired_products")
x = torch.ones(2, 2, dtype=torch.bfloat16)
with torch.backends.mkldnn.flags(enabled=False):
    fastreg.scaled_dot_product_attention(x, x, x)
assert products.value == 0
status = pytest.main(["-q", "tests/ops/test_attention.py", "--backends", backends.CPU[0], "-n0"])
assert (status, products.value > 1000) == (0, True)
"""
    result = python("-c", script, library, cwd=ROOT, LD_PRELOAD=library)
    assert result.returncode == 0, result.stdout + result.stderr
