"""Records as a Triton kernel's parameters. Needs Triton and no GPU; run with -m codegen."""

from typing import NamedTuple

import pytest

pytestmark = pytest.mark.codegen
triton = pytest.importorskip("triton")
tl = triton.language


class Inner(NamedTuple):
    size: int
    rate: float
    KIND: tl.constexpr


class Outer(NamedTuple):
    inner: Inner
    out: tl.tensor


@triton.jit
def check(outer: Outer) -> None:
    tl.static_assert(outer.inner.KIND == 5)
    tl.static_assert(outer.inner.size.dtype == tl.int64)
    tl.static_assert(outer.inner.rate.dtype == tl.float64)


def branches(outer: Outer) -> None:
    if outer.inner.size > 0:
        check(outer)
    check(outer)


def test_a_nested_field_keeps_its_type_and_value_after_a_branch():
    from triton.backends.compiler import GPUTarget

    from fastreg._kernels.triton.launch import kernel

    entry = kernel(branches).entry
    types = {p.name: "constexpr" if p.is_constexpr else p.annotation_type for p in entry.params}
    assert [p.name for p in entry.params if p.do_not_specialize] == ["outer_inner_size"]
    signature = types | {"outer_out": "*fp32"}
    source = triton.compiler.ASTSource(entry, signature, {"outer_inner_KIND": 5})
    triton.compile(source, GPUTarget("cuda", 90, 32))
