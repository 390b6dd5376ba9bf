# Builds lateops._cpu, and lateops._cuda when nvcc is found. Neither links torch.
cmake_minimum_required(VERSION 3.24)
project(lateops LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(csrc/cpu/kernels.cmake)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 REQUIRED CONFIG)
pybind11_add_module(_cpu NO_EXTRAS csrc/cpu/module.cpp)
target_link_libraries(_cpu PRIVATE cpu_kernels)
if(MINGW)  # Python does not look for MinGW's DLLs. Zig's Clang would take -static for an archive.
  target_link_options(_cpu PRIVATE -static-libstdc++ -static-libgcc $<$<CXX_COMPILER_ID:GNU>:-static>)
endif()

if(CMAKE_CUDA_COMPILER)
  # Machine code for Ampere and Hopper, and PTX that newer chips compile when they load it.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  pybind11_add_module(_cuda NO_EXTRAS csrc/cuda/module.cpp csrc/cuda/launch.cu)
  target_include_directories(_cuda PRIVATE csrc/cuda/platform)
  target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=2>)
endif()
