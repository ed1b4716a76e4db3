#include "cuda/ops.h"

namespace tdmer::cuda {
namespace {

int64_t workspace_bytes(Op op, const Shape& shape, int64_t count, int /*threads*/) {
  return op == Op::kCpAls || op == Op::kEncode ? als_workspace_bytes(shape, count) : 0;
}

}  // namespace

const KernelTable& kernels() {
  static const KernelTable table = {workspace_bytes, cp_als, encode, quantize, reconstruct, batch};
  return table;
}

}  // namespace tdmer::cuda
