cmake_minimum_required(VERSION 3.24)
project(tdmer_sanitizers LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
add_compile_definitions(TDMER_COMPACT)
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fno-inline-functions-called-once>)
include(../../csrc/cpu.cmake)
add_library(driver_main OBJECT driver.cpp)
target_include_directories(driver_main PRIVATE ${cpu_dir}/..)
add_executable(driver $<TARGET_OBJECTS:driver_main>)
target_link_libraries(driver PRIVATE tdmer_cpu)

# Sixteen lanes in the baseline's place, and std::thread in OpenMP's.
add_library(portable STATIC ${common_sources} ${isa_sources})
target_include_directories(portable PUBLIC ${cpu_dir}/..)
target_compile_definitions(portable PRIVATE TDMER_ISA=baseline TDMER_PORTABLE_LANES=16)
target_compile_options(portable PRIVATE -Wno-psabi)
target_link_options(portable PUBLIC -pthread)
add_executable(portable_driver $<TARGET_OBJECTS:driver_main>)
target_link_libraries(portable_driver PRIVATE portable)

add_executable(convolution_driver convolution_driver.cpp)
target_link_libraries(convolution_driver PRIVATE tdmer_cpu)
add_executable(portable_convolution_driver convolution_driver.cpp)
target_link_libraries(portable_convolution_driver PRIVATE portable)

# AVX-512's branches on AVX2 in the baseline's place, beside the real levels. The build above has
# checked their indexing, and this one is much quicker without the sanitizers.
if(TARGET tdmer_avx2)
  add_library(split_avx512 OBJECT ${isa_sources})
  target_include_directories(split_avx512 PRIVATE ${cpu_dir}/..)
  target_compile_definitions(split_avx512 PRIVATE TDMER_ISA=baseline)
  target_compile_options(split_avx512 PRIVATE -mavx2 -mfma -mbmi2 -fno-sanitize=all -w -Wno-psabi
                         -include ${CMAKE_CURRENT_SOURCE_DIR}/split_avx512.h)
  add_executable(split_driver $<TARGET_OBJECTS:driver_main>)
  target_link_libraries(split_driver PRIVATE split_avx512 tdmer_cpu)
endif()
