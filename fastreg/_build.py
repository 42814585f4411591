"""The build recipe, called by setup.py and by the first import.

The extension uses torch's C++ ABI, so it is always compiled against the torch that will run it. A
library's file name is a hash of all that it depends on: one that does not fit is never found.
This file imports nothing from fastreg, so that setup.py can load it alone.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

PACKAGE = Path(__file__).parent
# Installed, the sources are inside the package; in a checkout they are beside it.
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"

_X86 = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2"]
ISA_FLAGS = {
    "DEFAULT": [],
    "AVX2": _X86,
    "AVX512": [*_X86, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"],
}
_WAY_OUT = "To run without the kernels, in plain PyTorch, set FASTREG_BACKEND=reference."


class BuildError(ImportError):
    """The native kernels could not be compiled."""


def isa() -> str:
    """The instruction set to build for: torch's own choice, which ATEN_CPU_CAPABILITY lowers."""
    capability = torch.backends.cpu.get_cpu_capability()
    return capability if capability in ISA_FLAGS else "DEFAULT"


def _extra_flags() -> list[str]:
    return shlex.split(os.environ.get("FASTREG_CXXFLAGS", ""))


def library_name() -> str:
    """The file name of the library for these sources, this torch, this Python and this CPU."""
    target = (
        torch.__version__,
        torch.version.git_version,
        torch.compiled_with_cxx11_abi(),
        sysconfig.get_config_var("EXT_SUFFIX"),
        _extra_flags(),
    )
    digest = hashlib.sha256(repr(target).encode())
    sources = [*SOURCES.glob("*/*.h"), *SOURCES.glob("*/*.cpp")]
    for path in [Path(__file__), *sorted(sources)]:
        digest.update(path.read_bytes())
    return f"cpu-{isa().lower()}-{digest.hexdigest()[:16]}.so"


def cache_directory() -> Path:
    """Where libraries that are built at import are kept."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("FASTREG_CACHE_DIR") or f"{shared}/fastreg").expanduser().absolute()


def find_or_build() -> Path:
    """The path of a library that fits, compiled into the cache if there is none."""
    name = library_name()
    installed = PACKAGE / "_lib" / name
    return installed if installed.exists() else build(cache_directory() / name)


def build(library: Path) -> Path:
    """Compile `library` unless it exists. Of several processes, one compiles and the rest wait."""
    if library.exists():
        return library
    from filelock import FileLock  # an OS lock, which dies with its process

    compiler = _compiler()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _compile(compiler, library)
    except OSError as error:
        raise BuildError(
            f"fastreg cannot build its kernels in {library.parent}: {error}. "
            f"FASTREG_CACHE_DIR chooses another folder. {_WAY_OUT}"
        ) from error
    return library


def _compiler() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise BuildError(
            f"fastreg needs a C++ compiler to build its kernels, and '{compiler[0]}' was not "
            f"found. Install g++ or clang++, or point CXX at one. {_WAY_OUT}"
        )
    return compiler


def _compile(compiler: list[str], library: Path) -> None:
    import ninja

    print(
        f"fastreg: compiling the {isa()} kernels for torch {torch.__version__} into "
        f"{library.parent}. This happens once, and takes about a minute.",
        file=sys.stderr,
        flush=True,
    )
    # A killed build's compilers may still be writing, so each attempt has a folder of its own.
    for abandoned in library.parent.glob(f"{library.stem}-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{library.stem}-", dir=library.parent) as folder:
        _write_recipe(compiler, Path(folder))
        result = subprocess.run(
            [Path(ninja.BIN_DIR, "ninja"), "--quiet"],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        if result.returncode:
            raise BuildError(
                f"fastreg could not compile its kernels:\n{result.stdout[:6000]}\n"
                f"It needs a C++20 compiler and Python's headers. {_WAY_OUT}"
            )
        Path(folder, "library.so").replace(library)


def _write_recipe(compiler: list[str], folder: Path) -> None:
    from ninja import ninja_syntax

    root = Path(torch.__file__).parent
    system = [
        root / "include",
        root / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    common = [
        "-std=c++20",
        "-fPIC",
        "-fvisibility=hidden",
        "-DNDEBUG",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{SOURCES}",
        *(f"-isystem{path}" for path in system),
    ]
    kernel = [
        "-O2",
        "-fopenmp-simd",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-trapping-math",
        f"-DCPU_CAPABILITY={isa()}",
        f"-DCPU_CAPABILITY_{isa()}",
        *ISA_FLAGS[isa()],
    ]
    link = ["-shared", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    if sys.platform == "darwin":
        link += ["-undefined", "dynamic_lookup"]

    # torch's headers take longer to parse than the ops do, so the ops share one translation unit.
    ops = folder / "ops.cpp"
    ops.write_text("".join(f'#include "ops/{p.name}"\n' for p in sorted(SOURCES.glob("ops/*.cpp"))))
    units = {Path(ops.name): ["-O2"]} | {p: kernel for p in sorted(SOURCES.glob("cpu/*.cpp"))}

    def command(*words: str) -> str:
        return str(ninja_syntax.escape(shlex.join([*compiler, *words, *_extra_flags()])))

    with (folder / "build.ninja").open("w") as file:
        recipe = ninja_syntax.Writer(file, width=sys.maxsize)
        recipe.rule("run", "$line")
        objects = [f"{source.stem}.o" for source in units]
        for target, (source, flags) in zip(objects, units.items(), strict=True):
            line = command(*common, *flags, "-c", str(source), "-o", target)
            recipe.build(target, "run", variables={"line": line})
        line = command(*objects, *link, "-o", "library.so")
        recipe.build("library.so", "run", objects, variables={"line": line})
