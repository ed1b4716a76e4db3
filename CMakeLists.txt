cmake_minimum_required(VERSION 3.24)
project(tdmer LANGUAGES CXX)

# setup.py sets these from the environment, through build_support/compilers.py.
set(TDMER_NVCC "" CACHE STRING "The CUDA compiler. Empty builds only the CPU kernels")
set(TDMER_ARCHITECTURES 90 CACHE STRING "Compute capabilities in rising order, such as 80;90")
set(TDMER_WHY_NO_CUDA "TDMER_NVCC was empty" CACHE STRING "For tdmer doctor to show")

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
