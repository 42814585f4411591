"""What nvcc makes of csrc/cuda. Needs nvcc and no GPU; run with -m codegen."""

import re
import subprocess

import pytest

from fastreg import _backend, _gpu

pytestmark = pytest.mark.codegen

ARCHITECTURES = ["sm_80", "sm_90"]


@pytest.fixture(scope="module")
def library():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0")
        return _gpu.build_cuda()


@pytest.fixture(scope="module", params=ARCHITECTURES)
def kernels_code(library, request):
    """Each kernel's machine code, by name."""
    from triton import knobs  # its package carries the disassembler, which small toolkits lack

    tools = {"NVDISASM_PATH": knobs.nvidia.nvdisasm.path.rpartition("/")[0]}
    command = [knobs.nvidia.cuobjdump.path, "-sass", "-arch", request.param, library]
    text = subprocess.run(command, capture_output=True, text=True, check=True, env=tools).stdout
    pieces = re.split(r"Function : (\S+)", text)[1:]
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


def test_the_library_loads(library):
    _backend.extension.load_backend("cuda", library)


def test_no_spills_and_no_floating_point_atomics(kernels_code):
    assert len(kernels_code) > 30
    assert [name for name, code in kernels_code.items() if re.search(r"\b(LDL|STL)", code)] == []
    assert not re.search(r"\b(ATOM|RED)\S*\.F(16|32|64)", "".join(kernels_code.values()))


def loop_bodies(code):
    """The instructions between each backward branch and its target."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", code)]
    for end, text in lines:
        if (branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) and int(branch[1], 16) < end:
            yield " ".join(text for at, text in lines if int(branch[1], 16) <= at <= end)


def test_main_loops_move_16_bytes_at_a_time(kernels_code):
    wide_load, wide_store = (re.compile(rf"\b{op}\.E\S*\.128") for op in ("LDG", "STG"))
    for name, code in kernels_code.items():
        if "merge" not in name:
            # The flat dropout kernels have no loop: the whole kernel is one pass of it.
            bodies = (
                [code] if re.search("dropout_(for|back)ward_kernel", name) else loop_bodies(code)
            )
            assert any(wide_load.search(body) and wide_store.search(body) for body in bodies), name
