// What the plans need to know about a GPU, and what they tell a launch.
#pragma once

#include <cstdint>

namespace tdmer::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr int kNamedBarriers = 16;          // per block
constexpr int kReservedSharedBytes = 1024;  // per block, from compute capability 8.0 on
constexpr int64_t kMaxWorkspaceBytes = int64_t{512} << 20;

struct Device {
  int multiprocessors;
  int shared_bytes;  // the most that one block may opt in to
  int max_blocks;    // of one launch
};

// How many blocks of this size a multiprocessor's shared memory holds.
inline int blocks_in_shared(int shared_bytes, const Device& device) {
  return (device.shared_bytes + kReservedSharedBytes) / (shared_bytes + kReservedSharedBytes);
}

// Grids and blocks are one-dimensional, and all shared memory is dynamic.
struct Grid {
  int blocks, threads, shared_bytes;
};

}  // namespace tdmer::cuda
