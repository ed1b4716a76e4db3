// The entry points behind kernels(), one .cu file for each group.
#pragma once

#include "params.h"

namespace tdmer::cuda {

int64_t als_workspace_bytes(const Shape& shape, int64_t count);
void cp_als(const CpAlsParams& params, const Launch& launch);
void encode(const EncodeParams& params, const Launch& launch);

void quantize(const QuantizeParams& params, const Launch& launch);

void reconstruct(const ReconstructParams& params, const Launch& launch);

void batch(const BatchParams& params, const Launch& launch);

}  // namespace tdmer::cuda
