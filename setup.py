"""Compiles the kernels if the build can see torch. Otherwise the first import compiles them."""

import os
import runpy
import shutil
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildKernels(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        recipe = runpy.run_path(str(Path(__file__).parent / "fastreg" / "_kernels" / "build.py"))
        libraries = recipe["find_or_build"](recipe["ops"](), recipe["cpu"](recipe["isa"]()))
        if self.editable_mode:
            return  # the cache serves a checkout
        folder = Path(self.build_lib, "fastreg", "_lib")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for library in libraries:
            shutil.copy(library, folder)


if find_spec("torch") and find_spec("ninja") and os.environ.get("FASTREG_BACKEND") != "reference":
    setup(ext_modules=[Extension("fastreg._C", [])], cmdclass={"build_ext": BuildKernels})
else:
    setup()
