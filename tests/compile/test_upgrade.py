"""torch.compile's caches on disk outlive an upgrade of fastreg."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from torch._inductor import config

import fastreg
from fastreg._compile import backend as fuser
from fastreg._kernels import build
from tests.support import python

# It prints how many graphs came from AOTAutograd's cache.
PROGRAM = """
import sys, torch, fastreg
from fastreg._compile import backend
from torch._dynamo.utils import counters

torch.compiler.config.cache_key_tag = "the user's own"
if sys.argv[1] == "module":
    model = torch.compile(fastreg.nn.BatchNorm1d(3))
else:
    model = torch.compile(torch.nn.BatchNorm1d(3), backend=backend, options={"inductor": True})
x = torch.randn(9, 3, requires_grad=True)
y = model(x)
y.sum().backward()
torch.testing.assert_close(y, torch.nn.BatchNorm1d(3)(x))
assert torch.compiler.config.cache_key_tag == "the user's own"
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


def another_release(folder):
    """A copy of fastreg in which a kernel op has another name, made without compiling."""
    package = folder / "fastreg"
    shutil.copytree(Path(fastreg.__file__).parent, package, ignore=shutil.ignore_patterns("_lib"))
    shutil.copytree(build.SOURCES, package / "csrc", dirs_exist_ok=True)
    (package / "csrc/ops/another_release.h").write_text("// changes the hash")
    name = runpy.run_path(str(package / "_kernels/build.py"))["ops"]().file_name()
    ops, cpu = build.find_or_build(build.ops(), build.cpu(build.isa()))
    code = ops.read_bytes()[: -build._CHECKSUM_BYTES]
    assert b"_batch_norm_forward\0" in code
    code = code.replace(b"_batch_norm_forward\0", b"_batch_norm_earlier\0")
    (package / "_lib").mkdir()
    (package / "_lib" / name).write_bytes(code + build._checksum(name, code))
    shutil.copy(cpu, package / "_lib")
    return folder


@pytest.mark.ci
@pytest.mark.parametrize("way", ["module", "back end"])
def test_a_program_compiled_under_one_release_runs_under_the_next(way, tmp_path):
    def cache_hits(**environment):
        cache = tmp_path / "cache"
        result = python(
            "-c", PROGRAM, way, cwd=tmp_path, TORCHINDUCTOR_CACHE_DIR=cache, **environment
        )
        assert result.returncode == 0, result.stderr
        return int(result.stdout)

    assert cache_hits(PYTHONPATH=another_release(tmp_path / "earlier")) == 0
    compiled = [path.read_text() for path in tmp_path.glob("cache/*/*.py")]
    assert any("_batch_norm_earlier" in code for code in compiled)
    assert cache_hits() == 0
    assert cache_hits() == 1


@pytest.mark.parametrize("way", ["module", "back end"])
def test_the_release_joins_the_users_own_cache_keys(way, monkeypatch):
    seen = []

    def compiler(graph, *_):
        seen.append(config.save_config_portable()["unsafe_marked_cacheable_functions"])
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch._inductor, "compile", compiler)
    if way == "module":
        model = torch.compile(fastreg.nn.BatchNorm1d(3), backend=compiler, fullgraph=True)
    else:
        model = torch.compile(torch.nn.BatchNorm1d(3), backend=fuser, options={"inductor": True})
    with config.patch(unsafe_marked_cacheable_functions={"mine": "1"}):
        model(torch.randn(9, 3))
    assert seen == [{"mine": "1", "fastreg": build.ops().file_name().removesuffix(".so")}]
