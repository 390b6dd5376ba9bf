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
