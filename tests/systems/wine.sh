#!/usr/bin/env bash
# Builds the CPU module for Windows, and tests it under Wine with Python and torch for Windows.
# Usage: wine.sh PYTHON PYTEST_ARGUMENT..., where that Python has the ziglang package.
set -euo pipefail
python=$1
. tests/systems/zig.sh

windows=$PWD/build/tests/windows-python
packages=$windows/Lib/site-packages
# Torch needs Microsoft's own C runtime, and its OpenMP cannot bind threads under Wine.
export WINEPREFIX=$windows/wine WINEDEBUG=-all KMP_AFFINITY=disabled
export WINEDLLOVERRIDES="winedbg.exe=d;ucrtbase,vcruntime140,vcruntime140_1,msvcp140,vcomp140=n,b"

if [[ ! -e $windows/ready ]]; then
  rm -rf "$windows"
  micromamba create --quiet --yes --prefix "$windows" --platform win-64 --override-channels -c conda-forge python=3.14
  # pip would resolve dependencies for this system, so all of them are named.
  "$python" -m pip install --quiet --no-compile --no-deps --only-binary=:all: --target "$packages" \
    --platform win_amd64 --python-version 3.14 torch==2.11.0 numpy safetensors tqdm filelock colorama \
    typing-extensions sympy "mpmath<1.4" networkx jinja2 markupsafe fsspec \
    pytest iniconfig pluggy packaging pygments hypothesis sortedcontainers pybind11
  "$python" -m ziglang c++ -target x86_64-windows-gnu -shared tests/systems/bcryptprimitives.cpp \
    -o "$windows/bcryptprimitives.dll"
  wine winecfg -v win10
  touch "$windows/ready"
fi

cross_build build/tests/wine _cpu x86_64-windows-gnu Windows AMD64 -DPYTHON_MODULE_EXTENSION=.pyd \
  -DPython_INCLUDE_DIR="$windows/include" -DPython_LIBRARY="$windows/libs/python314.lib"
rm -rf "$packages/lateops"
cp -r python/lateops tests/systems/sitecustomize.py "$packages"
cp build/tests/wine/_cpu.pyd "$packages/lateops"

# Python under Wine can only write to a pipe.
wine "$windows/python.exe" -m lateops check < /dev/null 2>&1 | cat
wine "$windows/python.exe" -m pytest -q -p no:cacheprovider "${@:2}" < /dev/null 2>&1 | cat
