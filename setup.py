"""Drives CMake for the compiled modules. Everything else is in pyproject.toml."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NVCC = shutil.which(os.environ.get("CUDACXX", "nvcc"))
# The kernels need GCC or Clang. On Windows, CMake would pick Microsoft's compiler.
COMPILER = os.environ.get("CXX", "clang++" if sys.platform == "win32" else "c++")


def left_out(reason: str, kept: list[str]) -> list[str]:
    backends = "the cuda backend" if kept else "the cpu and cuda backends"
    print(f"lateops: {reason}; leaving out {backends}", file=sys.stderr)
    return kept


def compiled_modules() -> list[str]:
    if not (shutil.which(COMPILER) or shutil.which(COMPILER.split()[0])):
        return left_out(f"no C++ compiler ({COMPILER})", [])
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return left_out("no Python headers", [])
    if sys.platform != "linux":
        return left_out("this is not Linux", ["_cpu"])
    if not NVCC:
        return left_out("no nvcc", ["_cpu"])
    version = subprocess.run([NVCC, "--version"], capture_output=True, text=True, check=True).stdout
    if int(re.findall(r"release (\d+)", version)[0]) < 12:
        return left_out("nvcc is older than 12", ["_cpu"])
    return ["_cpu", "_cuda"]


class BuildWithCMake(build_ext):
    def build_extensions(self) -> None:
        import pybind11

        folder = Path("build", f"cmake-{sys.implementation.cache_tag}").resolve()
        targets = [extension.name.removeprefix("lateops.") for extension in self.extensions]
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CUDA_COMPILER": NVCC if "_cuda" in targets else "",
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        # Afresh, as the cache would name the tools of an earlier, deleted build environment.
        configure = ["cmake", "--fresh", "-GNinja", "-B", str(folder), *definitions]
        subprocess.run(configure, check=True, env=os.environ | {"CXX": COMPILER})
        subprocess.run(["cmake", "--build", folder, "--target", *targets], check=True)
        for extension in self.extensions:
            destination = Path(self.get_ext_fullpath(extension.name))
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / destination.name, destination)


setup(
    ext_modules=[Extension(f"lateops.{name}", sources=[]) for name in compiled_modules()],
    cmdclass={"build_ext": BuildWithCMake},
)
