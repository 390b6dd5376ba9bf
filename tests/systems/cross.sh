#!/usr/bin/env bash
# Compiles and links the CPU module for macOS, and compiles its kernels for Windows.
# Usage: cross.sh PYTHON, where that Python has the ziglang package.
set -euo pipefail
python=$1
. tests/systems/zig.sh

unoptimised=-DKERNEL_OPTIMIZATION="-O0;-g0"  # since nothing runs these builds
headers=$("$python" -c "import sysconfig; print(sysconfig.get_path('include'))")

# Zig does not know -bundle, so the module is linked as a shared library.
cross_build build/tests/macos _cpu aarch64-macos Darwin arm64 "$unoptimised" \
  -DPython_INCLUDE_DIR="$headers" -DCMAKE_MODULE_LINKER_FLAGS=-shared
# The module needs a Python for Windows: see wine.sh. With -c, CMake's probes do not make Zig build libc++.
cross_build build/tests/windows cpu_kernels x86_64-windows-gnu Windows AMD64 "$unoptimised" -S tests/arm \
  -DCMAKE_CXX_FLAGS="-c -fno-sanitize=undefined" -DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY
