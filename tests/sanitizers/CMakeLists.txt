cmake_minimum_required(VERSION 3.24)
project(tdmer_sanitizers LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
include(../../csrc/cpu.cmake)
add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE tdmer_cpu)

# Sixteen lanes in the baseline's place, and std::thread in OpenMP's.
add_executable(portable_driver driver.cpp ${cpu_dir}/dispatch.cpp ${isa_sources})
target_include_directories(portable_driver PRIVATE ${cpu_dir}/..)
target_compile_definitions(portable_driver PRIVATE TDMER_ISA=baseline TDMER_PORTABLE_LANES=16)
target_compile_options(portable_driver PRIVATE -Wno-psabi)
target_link_options(portable_driver PRIVATE -pthread)
