"""Building at import. A stand-in compiler hands back the real libraries, so that this is quick."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from fastreg._kernels import build
from tests.support import python

RUN = "import torch, fastreg; assert fastreg.dropout(torch.ones(99)).unique().tolist() == [0, 2]"


@pytest.fixture
def machine(tmp_path):
    """An environment with an empty cache, and a flag that no library was built with."""
    ops, cpu = build.find_or_build(build.ops(), build.cpu(build.isa()))
    compiler = tmp_path / "my compiler"
    compiler.write_text(f"""#!/bin/sh
for target; do :; done
echo "$target" >> "{tmp_path}/calls"
[ -e "{tmp_path}/hang" ] && exec sleep 20
[ -e "{tmp_path}/fail" ] && echo "error: out of coffee" && exit 1
case "$target" in
  ops.so) cp "{ops}" "$target" ;;
  *.so) sleep 1; cp "{cpu}" "$target" ;;
  *) touch "$target" ;;
esac
""")
    compiler.chmod(0o755)
    cache = tmp_path / "a $ca'che"
    return {"CXX": f"'{compiler}'", "FASTREG_CACHE_DIR": str(cache), "FASTREG_CXXFLAGS": "-DNEW"}


def start(machine):
    return subprocess.Popen([sys.executable, "-c", RUN], env=os.environ | machine)


def links(folder):
    return sum(
        line.startswith("cpu") and line.endswith(".so")
        for line in (folder / "calls").read_text().split()
    )


@pytest.mark.ci
def test_eight_processes_build_once(machine, tmp_path):
    processes = [start(machine) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    assert links(tmp_path) == 1


@pytest.mark.ci
def test_a_killed_build_does_not_block_the_next(machine, tmp_path):
    (tmp_path / "hang").touch()
    process = start(machine)
    while not (tmp_path / "calls").exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGKILL)
    process.wait()
    (tmp_path / "hang").unlink()
    assert start(machine).wait(timeout=120) == 0
    assert not [path for path in (tmp_path / "a $ca'che").iterdir() if path.is_dir()]


@pytest.mark.ci
def test_another_torch_rebuilds_and_the_same_one_does_not(machine, tmp_path):
    first, second = (python("-c", RUN, **machine) for _ in range(2))
    assert ("compiling" in first.stderr, second.returncode, second.stderr) == (True, 0, "")
    upgraded = python("-c", f"import torch; torch.__version__ = '9.0'; {RUN}", **machine)
    assert "compiling ops and cpu" in upgraded.stderr
    assert (upgraded.returncode, links(tmp_path)) == (0, 2)


@pytest.mark.ci
@pytest.mark.parametrize("damage", ["truncated", "zeroed", "unloadable"])
def test_a_damaged_library_is_built_again(machine, tmp_path, damage):
    assert python("-c", RUN, **machine).returncode == 0
    for path in (tmp_path / "a $ca'che").glob("*.so"):
        half = path.read_bytes()[: path.stat().st_size // 2]
        whole_but_no_library = b"text" + build._checksum(path.name, b"text")
        contents = {"truncated": half, "zeroed": half + bytes(len(half))}
        path.write_bytes(contents.get(damage, whole_but_no_library))
    result = python("-c", RUN, **machine)
    assert "compiling ops and cpu" in result.stderr
    assert (result.returncode, links(tmp_path)) == (0, 2)


def test_max_jobs_limits_the_compilers_that_run_at_once(monkeypatch, tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text("""#!/bin/sh
for target; do :; done
mkdir busy && sleep 0.1 && rmdir busy && touch "$target"
""")
    compiler.chmod(0o755)
    monkeypatch.setenv("FASTREG_CACHE_DIR", str(tmp_path / "cache"))
    library = build.cpu("DEFAULT")._replace(name="new", compiler=[str(compiler)])
    monkeypatch.setenv("MAX_JOBS", "2")
    with pytest.raises(build.BuildError, match="busy"):
        build.find_or_build(library)
    monkeypatch.setenv("MAX_JOBS", "1")
    assert build.find_or_build(library)[0].exists()


def test_the_file_name_follows_the_sources_and_the_isa(tmp_path):
    (tmp_path / "a.cpp").touch()
    library = build.cpu("DEFAULT")._replace(units=[[tmp_path / "a.cpp"]])
    before = library.file_name()
    (tmp_path / "a.h").write_text("// new")
    assert library.file_name() != before
    assert len({build.cpu(isa).file_name()[-19:] for isa in build.ISA_FLAGS}) == 3


@pytest.mark.ci
def test_errors_name_the_cause_and_the_way_out(machine, tmp_path):
    (tmp_path / "fail").touch()
    for change, cause in (
        ({"CXX": "no-such-compiler"}, "'no-such-compiler' was not found"),
        ({"FASTREG_CACHE_DIR": tmp_path / "fail" / "cache"}, "FASTREG_CACHE_DIR chooses"),
        ({}, "out of coffee"),
    ):
        result = python("-c", RUN, **machine | change)
        assert cause in result.stderr
        assert "FASTREG_BACKEND=reference" in result.stderr.splitlines()[-1]


def test_the_reference_needs_no_compiler(machine):
    machine["CXX"] = "no-such-compiler"
    assert python("-c", RUN, **machine, FASTREG_BACKEND="reference").returncode == 0
    assert "FASTREG_BACKEND=tpu is not" in python("-c", RUN, FASTREG_BACKEND="tpu").stderr


def test_import_stays_light():
    heavy = {"torch._dynamo", "torch.utils.cpp_extension", "triton", "ninja", "filelock", "sympy"}
    script = (
        "import sys, torch; old = set(sys.modules); import fastreg; print(*set(sys.modules) - old)"
    )
    imported = set(python("-c", script).stdout.split())
    assert "fastreg.nn" in imported
    assert not imported & heavy


@pytest.mark.ci
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="nothing lower")
def test_aten_cpu_capability_lowers_the_isa():
    assert (
        "DEFAULT kernels" in python("-m", "fastreg", "build", ATEN_CPU_CAPABILITY="default").stdout
    )
