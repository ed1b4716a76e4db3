// Stands in for csrc/cuda/launch.cuh.
#pragma once

#include "cuda/device.h"
#include "scheduler.h"

namespace tdmer::cuda {

inline Device current_device() { return cuda_emu::settings().device; }

template <typename Arguments>
void launch_kernel(const char* name, void (*kernel)(Arguments), const Grid& grid, void* /*stream*/,
                   const Arguments& arguments) {
  cuda_emu::run_grid(name, grid, [&] { kernel(arguments); });
}

}  // namespace tdmer::cuda
