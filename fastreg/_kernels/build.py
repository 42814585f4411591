"""The build recipe, called by setup.py and at run time.

There is one library for the ops and one for each back end's kernels. They use torch's C++ ABI, so
they are always compiled against the torch that will run them. A library's file name is a hash of
all that it depends on: one that does not fit is never found.

This file imports nothing from fastreg, so that setup.py can load it alone.
"""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch

PACKAGE = Path(__file__).parents[1]
# Installed, the sources are inside the package; in a checkout they are beside it.
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"
TORCH = Path(torch.__file__).parent

_X86 = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2"]
ISA_FLAGS = {  # from the least that a CPU can have to the most
    "DEFAULT": [],
    "AVX2": _X86,
    "AVX512": [*_X86, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"],
}
_CHECKSUM_BYTES = 4
_WAY_OUT = "To run without the kernels, in plain PyTorch, set FASTREG_BACKEND=reference."


class BuildError(ImportError):
    """The native kernels could not be compiled or loaded."""


class Library(NamedTuple):
    name: str
    compiler: Sequence[str]
    # Each list is one translation unit. Headers beside them and in common/ are dependencies too.
    units: Sequence[Sequence[Path]]
    flags: Sequence[str]
    link: Sequence[str]

    def file_name(self) -> str:
        target = (torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI"))
        digest = hashlib.sha256(repr((target, self.flags, self.link)).encode())
        sources = {source.parent for unit in self.units for source in unit} | {SOURCES / "common"}
        for folder in sorted(sources, key=lambda folder: folder.name):
            for path in sorted(folder.iterdir()):
                if path.suffix in (".h", ".cpp", ".cuh", ".cu"):
                    digest.update(path.read_bytes())
        return f"{self.name}-{digest.hexdigest()[:16]}.so"


def isa() -> str:
    """The instruction set to build for: torch's own choice, which ATEN_CPU_CAPABILITY lowers."""
    capability = torch.backends.cpu.get_cpu_capability()
    return capability if capability in ISA_FLAGS else "DEFAULT"


def chosen_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", ""))


def cxx_library(
    name: str, units: Sequence[Sequence[Path]], flags: Sequence[str], link: Sequence[str]
) -> Library:
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    common = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", abi]
    compiler = chosen_compiler() or ["c++"]
    return Library(name, compiler, units, [*common, *flags], ["-lc10", "-ltorch_cpu", *link])


def ops() -> Library:
    # torch's headers take longer to parse than the ops do, so the ops share one translation unit.
    python = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    return cxx_library("ops", [sorted(SOURCES.glob("ops/*.cpp"))], [], ["-ltorch_python", *python])


def extra_flags() -> list[str]:
    return shlex.split(os.environ.get("FASTREG_CXXFLAGS", ""))


def cpu(isa: str) -> Library:
    extra = extra_flags()
    flags = ["-fopenmp-simd", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
    flags += [f"-DCPU_CAPABILITY={isa}", f"-DCPU_CAPABILITY_{isa}", *ISA_FLAGS[isa], *extra]
    units = [[source] for source in sorted(SOURCES.glob("cpu/*.cpp"))]
    return cxx_library(f"cpu-{isa.lower()}", units, flags, extra)


def cache_directory() -> Path:
    """Where libraries that are built at run time are kept."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("FASTREG_CACHE_DIR") or f"{shared}/fastreg").expanduser().absolute()


def folders() -> list[Path]:
    """Where libraries are looked for: among those that setup.py built, and then in the cache."""
    return [PACKAGE / "_lib", cache_directory()]


def _checksum(name: str, code: bytes) -> bytes:
    """Ends each library's file. Loading a file that was cut short would kill the process."""
    return zlib.crc32(code, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES, "little")


def _is_whole(path: Path) -> bool:
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return data[-_CHECKSUM_BYTES:] == _checksum(path.name, data[:-_CHECKSUM_BYTES])


def _load_error(path: Path) -> OSError | None:
    try:
        ctypes.CDLL(str(path))
    except OSError as error:
        return error
    return None


def find(library: Library, load: bool = False) -> Path | None:
    """The path of a whole copy of `library`. With `load`, it is one that this process loaded."""
    name = library.file_name()
    for path in (folder / name for folder in folders()):
        if _is_whole(path) and not (load and _load_error(path)):
            return path
    return None


def find_or_build(*libraries: Library, load: bool = False) -> list[Path]:
    """The libraries' paths. Of several processes that miss one, one compiles and the rest wait."""
    paths, missing = [], {}
    for library in libraries:
        path = find(library, load)
        if path is None:
            path = cache_directory() / library.file_name()
            missing[path] = library
        paths.append(path)
    if not missing:
        return paths
    from filelock import FileLock  # an OS lock, which dies with its process

    for library in missing.values():
        if not shutil.which(library.compiler[0]):
            raise BuildError(
                f"fastreg needs a C++ compiler to build its kernels, and '{library.compiler[0]}' "
                f"was not found. Install g++ or clang++, or point CXX at one. {_WAY_OUT}"
            )
    try:
        cache_directory().mkdir(parents=True, exist_ok=True)
        with ExitStack() as locks:
            for path in sorted(missing):
                locks.enter_context(FileLock(path.with_suffix(".lock")))
            if missing := {path: one for path, one in missing.items() if not find(one, load)}:
                _compile(missing)
    except OSError as error:
        raise BuildError(
            f"fastreg cannot build its kernels in {cache_directory()}: {error}. "
            f"FASTREG_CACHE_DIR chooses another folder. {_WAY_OUT}"
        ) from error
    for path in missing:
        if load and (cause := _load_error(path)):
            raise BuildError(f"fastreg built {path}, but cannot load it: {cause}.\n{_WAY_OUT}")
    return paths


def _compile(libraries: dict[Path, Library]) -> None:
    import ninja

    names = " and ".join(library.name for library in libraries.values())
    print(
        f"fastreg: compiling {names} for torch {torch.__version__} into {cache_directory()}. "
        "This happens once, and takes a minute or two.",
        file=sys.stderr,
        flush=True,
    )
    # A killed build's compilers may still be writing, so each attempt has a folder of its own.
    prefix = f"{next(iter(libraries)).stem}-"
    for abandoned in cache_directory().glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=cache_directory()) as folder:
        _write_recipe(list(libraries.values()), Path(folder))
        jobs = os.environ.get("MAX_JOBS", "").strip()
        result = subprocess.run(
            [Path(ninja.BIN_DIR, "ninja"), "--quiet", *(["-j", jobs] if jobs.isdigit() else [])],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        if result.returncode:
            raise BuildError(
                f"fastreg could not compile {names}:\n{result.stdout[:6000]}\n"
                f"It needs a C++20 compiler and Python's headers. {_WAY_OUT}"
            )
        for path, library in libraries.items():
            built = Path(folder, f"{library.name}.so")
            code = built.read_bytes()
            built.write_bytes(code + _checksum(path.name, code))
            built.replace(path)


def _write_recipe(libraries: Sequence[Library], folder: Path) -> None:
    from ninja import ninja_syntax

    headers = [f"-I{SOURCES}"]
    for path in TORCH / "include", TORCH / "include/torch/csrc/api/include":
        headers += ["-isystem", str(path)]
    headers += ["-isystem", sysconfig.get_path("include")]

    with (folder / "build.ninja").open("w") as file:
        recipe = ninja_syntax.Writer(file, width=sys.maxsize)  # type: ignore[arg-type]
        recipe.rule("run", "$line")

        def step(target: str, inputs: list[str], words: list[str]) -> None:
            line = ninja_syntax.escape(shlex.join([*words, "-o", target]))
            recipe.build([target], "run", inputs, variables={"line": line})

        for name, compiler, units, flags, link in libraries:
            objects = []
            for unit in units:
                source = f"{name}-{unit[0].name}"
                (folder / source).write_text("".join(f'#include "{path}"\n' for path in unit))
                objects.append(f"{source}.o")
                step(objects[-1], [], [*compiler, *flags, *headers, "-c", source])
            step(
                f"{name}.so", objects, [*compiler, "-shared", *objects, f"-L{TORCH / 'lib'}", *link]
            )
