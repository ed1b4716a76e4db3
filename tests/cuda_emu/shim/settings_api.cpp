// The settings and the record, for ctypes.
#include "scheduler.h"

#pragma GCC visibility push(default)
extern "C" {

void emu_configure(int order, uint64_t seed, int multiprocessors, int shared_bytes, int max_blocks,
                   const char* skipped_barrier) {
  cuda_emu::settings() = {static_cast<cuda_emu::Order>(order),
                          seed,
                          {multiprocessors, shared_bytes, max_blocks},
                          skipped_barrier};
}

// "launches blocks threads shared_bytes barrier=passes..." since the previous call.
const char* emu_take_record() {
  static std::string text;
  const cuda_emu::Record& record = cuda_emu::record();
  const tdmer::cuda::Grid& grid = record.last_grid;
  text = std::to_string(record.launches);
  for (int size : {grid.blocks, grid.threads, grid.shared_bytes}) {
    text += " " + std::to_string(size);
  }
  for (const auto& [site, passes] : record.barriers) {
    text += " " + site + "=" + std::to_string(passes);
  }
  cuda_emu::record() = {};
  return text.c_str();
}

}  // extern "C"
#pragma GCC visibility pop
