// What the plans need to know about a GPU, and what they tell a launch.
#pragma once

#include <cstdint>

namespace tdmer::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;

struct Device {
  int multiprocessors;
  int shared_bytes;  // the most that one block may opt in to
  int max_blocks;    // of one launch
};

// Grids and blocks are one-dimensional, and all shared memory is dynamic.
struct Grid {
  int blocks, threads, shared_bytes;
};

}  // namespace tdmer::cuda
