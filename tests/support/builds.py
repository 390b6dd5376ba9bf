"""Compiles test-only builds of the native code, once for each state of the sources."""

import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import pybind11
from filelock import FileLock

ROOT = Path(__file__).parents[2]
PYTHON_MODULE = [
    "-shared",
    "-fPIC",
    f"-I{pybind11.get_include()}",
    f"-I{sysconfig.get_path('include')}",
]
# Fibers switch stacks behind the sanitizer's back, so it watches the heap alone: that is where
# tensors and emulated shared memory are.
SANITIZE = ["-fsanitize=address", "--param=asan-stack=0"]


def _run(command):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run(command, check=True, env=environment)


def cmake(name, source, target, **settings):
    """The folder in which the target has been built."""
    folder = ROOT / "build" / "tests" / name
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        _run(
            [
                "cmake",
                "-GNinja",
                "-S",
                source,
                "-B",
                folder,
                *(f"-D{k}={v}" for k, v in settings.items()),
            ]
        )
        _run(["cmake", "--build", folder, "--target", target])
    return folder


def build(arguments, watch):
    """The file that the compiler makes of `arguments`, remade when anything in `watch` changes."""
    command = ["g++", "-std=c++20", *map(str, arguments)]
    digest = hashlib.sha256(repr(command).encode())
    for path in sorted(path for folder in watch for path in folder.rglob("*") if path.is_file()):
        digest.update(path.read_bytes())
    output = ROOT / "build" / "tests" / digest.hexdigest()[:16]
    output.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{output}.lock"):
        if not output.exists():
            _run([*command, "-o", f"{output}.new"])
            os.replace(f"{output}.new", output)
    return output


def load(name, path):
    loader = importlib.machinery.ExtensionFileLoader(name, str(path))
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader(name, loader))
    loader.exec_module(module)
    return module


def is_sanitizing():
    return "libasan" in os.environ.get("LD_PRELOAD", "")


def sanitizer_environment():
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }
