#!/usr/bin/env bash
# Compiles the CPU kernels for macOS and Windows, with Zig's Clang. Nothing runs them there.
# Usage: cross.sh PYTHON, where that Python has the ziglang package.
set -euo pipefail
python=$1

compile() {  # ZIG_TARGET SYSTEM PROCESSOR
  # Unoptimised, which is quicker. Without -c, the probe of CMake would make Zig build libc++.
  cmake -GNinja -S tests/arm -B "build/tests/$1" --log-level=ERROR -DKERNEL_OPTIMIZATION="-O0;-g0" \
    -DCMAKE_CXX_COMPILER="$python;-m;ziglang;c++;-target;$1" -DCMAKE_CXX_FLAGS="-c -fno-sanitize=undefined" \
    -DCMAKE_SYSTEM_NAME="$2" -DCMAKE_SYSTEM_PROCESSOR="$3" -DCMAKE_CXX_SCAN_FOR_MODULES=OFF \
    -DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY
  cmake --build "build/tests/$1" --target cpu_kernels
}

compile aarch64-macos Darwin arm64
compile x86_64-windows-gnu Windows AMD64
