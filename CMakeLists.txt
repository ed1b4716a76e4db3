cmake_minimum_required(VERSION 3.24)
project(tdmer LANGUAGES CXX)

set(TDMER_CUDA auto CACHE STRING "auto builds CUDA if nvcc is found; on requires it; off drops it")
set(TDMER_CUDA_ARCHS "" CACHE STRING "Compute capabilities, such as 80;90. Empty means all")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include(csrc/cpu.cmake)
pybind11_add_module(_native NO_EXTRAS csrc/module.cpp)
target_link_libraries(_native PRIVATE tdmer_cpu)
include(csrc/cuda.cmake)
