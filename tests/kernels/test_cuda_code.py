"""What nvcc makes of csrc/cuda. Needs nvcc and no GPU; run with -m codegen."""

import re
import subprocess

import pytest
import torch

from fastreg._kernels import gpu, nvcc

pytestmark = pytest.mark.codegen

ARCHITECTURES = ["sm_80", "sm_90"]


@pytest.fixture(scope="module")
def library():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0")
        return nvcc.find_or_build()


@pytest.fixture(scope="module", params=ARCHITECTURES)
def kernels_code(library, request):
    """Each kernel's machine code, by name."""
    from triton import knobs  # its package carries the disassembler, which small toolkits lack

    tools = {"NVDISASM_PATH": knobs.nvidia.nvdisasm.path.rpartition("/")[0]}
    command = [knobs.nvidia.cuobjdump.path, "-sass", "-arch", request.param, library]
    text = subprocess.run(command, capture_output=True, text=True, check=True, env=tools).stdout
    pieces = re.split(r"Function : (\S+)", text)[1:]
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


def test_the_library_loads_and_says_whether_it_can_run(library):
    error = gpu.cuda_error(library)
    if not torch.cuda.is_available():
        assert re.search("driver|device", error)
    elif torch.cuda.get_device_capability()[0] in (8, 9):
        assert error is None
    else:
        assert "no kernel image" in error


def test_no_spills_and_no_floating_point_atomics(kernels_code):
    assert len(kernels_code) > 30
    assert [name for name, code in kernels_code.items() if re.search(r"\b(LDL|STL)", code)] == []
    assert not re.search(r"\b(ATOM|RED)\S*\.F(16|32|64)", "".join(kernels_code.values()))


def main_loops(code):
    """The global accesses of each innermost loop that loads packs, as in {"LDG.128", "STG.U8"}."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", code)]
    loops = {}
    for end, text in lines:
        branch = re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)
        if branch and (start := int(branch[1], 16)) < end:
            body = " ".join(text for at, text in lines if start <= at <= end)
            found = re.findall(r"\b(LDG|STG)\.E(?:\.([US]8|[US]16|64|128))?", body)
            accesses = {f"{kind}.{width or 32}" for kind, width in found}
            if "LDG.128" in accesses:
                loops[start, end] = accesses
    return [
        accesses
        for (start, end), accesses in loops.items()
        if sum(start <= first and last <= end for first, last in loops) == 1
    ]


# Beside its packs, a loop has a byte of the mask, and drop path's draw for the sample.
BESIDE_PACKS = {"LDG.U8", "STG.U8", "LDG.32"}
SUMS, MAPS = {"LDG.128"}, {"LDG.128", "STG.128"}


@pytest.mark.parametrize(
    ("kernel", "count", "loops"),
    [
        ("dropout_forward_kernel", 5, [MAPS]),
        ("dropout_backward_kernel", 5, [MAPS]),
        ("batch_norm_forward_kernel", 3, [SUMS, MAPS]),
        ("batch_norm_backward_kernel", 3, [SUMS, MAPS]),
    ],
)
def test_every_loop_over_whole_packs_moves_16_bytes_at_a_time(kernels_code, kernel, count, loops):
    whole = [name for name in kernels_code if kernel in name and "WholeSpan" in name]
    assert len(whole) == count
    for name in whole:
        found = [accesses - BESIDE_PACKS for accesses in main_loops(kernels_code[name])]
        assert sorted(found, key=len) == loops, name


@pytest.mark.parametrize("rule", ["Sgd", "AdamW"])
def test_the_loops_of_a_step_move_16_bytes_at_a_time(kernels_code, rule):
    """For each of three dtypes, one loop steps whole packs and one scales them."""
    without_doubles = [
        name for name in kernels_code if re.search(f"step_kernel.*{rule}.*Lb0", name)
    ]
    assert len(without_doubles) == 2
    for name in without_doubles:
        assert main_loops(kernels_code[name]).count(MAPS) == 6, name


def test_the_norm_reads_16_bytes_at_a_time(kernels_code):
    """There is one loop over whole packs for each of three dtypes."""
    (code,) = (code for name, code in kernels_code.items() if re.search(r"\dsquares_kernel", name))
    assert main_loops(code).count(SUMS) == 3


def test_the_other_loops_move_16_bytes_where_a_pack_is_whole(kernels_code):
    for name, code in kernels_code.items():
        if not re.search("merge|count_kernel|squares_kernel", name):
            assert any(accesses >= MAPS for accesses in main_loops(code)), name
