#pragma once

#include <string>

#include "params.h"

namespace tdmer::cpu {

// `level` is baseline, avx2 or avx512. Throws std::runtime_error with the reason if it cannot run.
const KernelTable& kernels(const std::string& level);

}  // namespace tdmer::cpu
