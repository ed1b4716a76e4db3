// The emulated kernels' table, for ctypes.
#include <cstring>

#include "params.h"

namespace {

using tdmer::Launch;
using tdmer::Op;
using tdmer::cuda::kernels;

// Like shared memory, the workspace starts as NaN.
template <typename Params>
void poison_workspace(Op op, const Params& params, const Launch& launch) {
  const int64_t bytes =
      kernels().workspace_bytes(op, params.shape, params.images.count, launch.threads);
  if (bytes > 0) std::memset(launch.workspace, 0xff, bytes);
}

tdmer::KernelTable poisoning_table() {
  tdmer::KernelTable table = kernels();
  table.cp_als = [](const tdmer::CpAlsParams& params, const Launch& launch) {
    poison_workspace(Op::kCpAls, params, launch);
    kernels().cp_als(params, launch);
  };
  table.encode = [](const tdmer::EncodeParams& params, const Launch& launch) {
    poison_workspace(Op::kEncode, params, launch);
    kernels().encode(params, launch);
  };
  return table;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const tdmer::KernelTable* emu_table() {
  static const tdmer::KernelTable table = poisoning_table();
  return &table;
}

}  // extern "C"
#pragma GCC visibility pop
