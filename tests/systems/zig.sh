# Sourced by the scripts beside it, from the repository's root. `python` must have the ziglang package.

# Builds a target of the project, or of the folder after an option -S, for another system, with Zig's Clang.
cross_build() {  # FOLDER TARGET ZIG_TARGET SYSTEM PROCESSOR CMAKE_OPTION...
  cmake -GNinja -B "$1" --log-level=ERROR --no-warn-unused-cli -DCMAKE_SYSTEM_NAME="$4" -DCMAKE_SYSTEM_PROCESSOR="$5" \
    -DCMAKE_CXX_COMPILER="$python;-m;ziglang;c++;-target;$3" -DCMAKE_CXX_FLAGS=-fno-sanitize=undefined \
    -DCMAKE_CXX_CREATE_STATIC_LIBRARY="$python -m ziglang ar rcs <TARGET> <OBJECTS>" \
    -DCMAKE_CXX_SCAN_FOR_MODULES=OFF -DCMAKE_LINK_DEPENDS_USE_LINKER=OFF -DPython_EXECUTABLE="$python" \
    -Dpybind11_DIR="$("$python" -m pybind11 --cmakedir)" "${@:6}"
  cmake --build "$1" --target "$2"
}
