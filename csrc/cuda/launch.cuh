// Every call into the CUDA runtime. tests/cuda_emu/shim replaces this header.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/device.h"

namespace tdmer::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this error again
  throw std::runtime_error(std::string("CUDA failed in ") + action + ": " +
                           cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int ordinal = 0, value = 0;
  check(cudaGetDevice(&ordinal), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&value, attribute, ordinal), "cudaDeviceGetAttribute");
  return value;
}

inline Device current_device() {
  return {device_attribute(cudaDevAttrMultiProcessorCount),
          device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          device_attribute(cudaDevAttrMaxGridDimX)};
}

template <typename Arguments>
void launch_kernel(const char* name, void (*kernel)(Arguments), const Grid& grid, void* stream,
                   const Arguments& arguments) {
  constexpr int kSharedBytesWithoutOptIn = 48 * 1024;
  if (grid.shared_bytes > kSharedBytesWithoutOptIn) {
    // Always the device's limit, so that host threads with different shapes cannot undo each other.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)),
          "cudaFuncSetAttribute");
  }
  kernel<<<grid.blocks, grid.threads, grid.shared_bytes, static_cast<cudaStream_t>(stream)>>>(
      arguments);
  check(cudaGetLastError(), name);
}

}  // namespace tdmer::cuda
