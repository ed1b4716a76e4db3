# Adds the CUDA kernels to _native, if nvcc is found and TDMER_CUDA allows.
string(TOLOWER "${TDMER_CUDA}" cuda_choice)
if(NOT cuda_choice STREQUAL "auto" AND NOT TDMER_CUDA)
  return()
endif()

find_program(nvcc NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda
             PATH_SUFFIXES bin NO_CACHE)
if(NOT nvcc)
  if(NOT cuda_choice STREQUAL "auto")
    message(FATAL_ERROR "TDMER_CUDA is ${TDMER_CUDA}, but nvcc is not on the PATH or in CUDA_HOME.")
  endif()
  message(STATUS "nvcc was not found, so tdmer is built without CUDA")
  return()
endif()

# A driver rejects PTX that is newer than itself, so each architecture gets machine code.
string(REPLACE "." "" undotted "${TDMER_CUDA_ARCHS}")
string(REGEX MATCHALL "[0-9]+" architectures "${undotted}")
if(NOT architectures)
  execute_process(COMMAND ${nvcc} --list-gpu-arch OUTPUT_VARIABLE supported)
  foreach(architecture 75 80 86 90 100 120)
    if(supported MATCHES "compute_${architecture}[\r\n]")
      list(APPEND architectures ${architecture})
    endif()
  endforeach()
endif()
list(SORT architectures COMPARE NATURAL)
list(GET architectures -1 newest)
list(TRANSFORM architectures APPEND -real)
set(CMAKE_CUDA_ARCHITECTURES ${architectures} ${newest}-virtual)

# NVIDIA's pip wheels keep their libraries in lib/, where nvcc does not look.
file(REAL_PATH ${nvcc} real_nvcc)
cmake_path(GET real_nvcc PARENT_PATH nvcc_folder)
if(EXISTS ${nvcc_folder}/../lib/libcudart_static.a)
  string(APPEND CMAKE_CUDA_FLAGS " -L${nvcc_folder}/../lib")
endif()

set(CMAKE_CUDA_COMPILER ${nvcc})
enable_language(CUDA)
file(GLOB cuda_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/cuda/*.cu)
target_sources(_native PRIVATE ${cuda_sources})
target_compile_definitions(_native PRIVATE TDMER_WITH_CUDA)
set_target_properties(_native PROPERTIES
  CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_RUNTIME_LIBRARY Static CUDA_STANDARD 17)
