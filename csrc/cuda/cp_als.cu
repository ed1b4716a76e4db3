// cp_als and encode: one kernel runs all of an image's sweeps, then writes factors or a code.
#include "cuda/als_factors.cuh"
#include "cuda/als_pixels.cuh"
#include "cuda/als_products.cuh"
#include "cuda/als_solve.cuh"
#include "cuda/launch.cuh"
#include "cuda/ops.h"

namespace tdmer::cuda {
namespace {

struct AlsArguments {
  Images images;
  Recipe recipe;
  float* factors;  // for cp_als, or null
  uint8_t* codes;  // for encode, or null
  float* errors;
  void* workspace;
  AlsLayout layout;
};

// One pass over the three modes. The first keeps a as it is. The one that follows the last sweep
// of encode rounds a and then b, so that each later mode absorbs the rounding.
template <typename Variant>
__device__ __forceinline__ void fit_modes(const AlsState& s, float ridge, bool fits_a,
                                          bool rounds) {
  constexpr int kQuads = Variant::kProductQuads, kRows = Variant::kGramRows;
  project<kModeB, kQuads>(s);
  write_gram_c<kRows>(s);
  __syncthreads();  // the image times c is written

  if (fits_a) {
    write_system<kModeA, kRows>(s, ridge);
    write_channel_target(s);
    solve(s, kModeA);
  }
  if (rounds) snap(s, kModeA);

  write_system<kModeB, kRows>(s, ridge);
  write_side_target<kModeB>(s);
  solve(s, kModeB);
  if (rounds) snap(s, kModeB);

  project<kModeC, kQuads>(s);
  __syncthreads();  // the image times b is written
  write_system<kModeC, kRows>(s, ridge);
  write_side_target<kModeC>(s);
  solve(s, kModeC);
}

template <typename Variant>
__device__ __forceinline__ AlsState block_state(const AlsArguments& arguments) {
  if constexpr (Variant::kTuned) {
    constexpr AlsLayout layout = Variant::kLayout;
    return AlsState(layout, Variant::kThreads, arguments.workspace);
  } else {
    return AlsState(arguments.layout, blockDim.x, arguments.workspace);
  }
}

template <typename Variant>
__global__ void __launch_bounds__(Variant::kThreads, Variant::kResident)
    als_kernel(const __grid_constant__ AlsArguments arguments) {
  const AlsState s = block_state<Variant>(arguments);
  const Recipe& recipe = arguments.recipe;
  const bool encodes = arguments.codes != nullptr;

  for (int64_t image = blockIdx.x; image < arguments.images.count; image += gridDim.x) {
    const float energy = fmaxf(static_cast<float>(stage_image(s, arguments.images, image)), 1.0f);
    const float root = cbrtf(energy), ridge_unit = root * root;
    start_factors(s, recipe.start, sqrtf(root));

#pragma unroll 1
    for (int64_t pass = 0; pass < recipe.sweeps + encodes; ++pass) {
      const bool rounds = pass == recipe.sweeps;
      const Sweep& sweep = recipe.schedule[pass - rounds];
      fit_modes<Variant>(s, sweep.ridge * ridge_unit, pass > 0 && !rounds, rounds);
      if (!rounds) balance_and_extrapolate(s, sweep.momentum);
    }

    if (!encodes) {
      write_factors(s, arguments.factors + image * s.rank * s.entries());
      continue;  // stage_image() has a barrier before the factors change
    }
    write_code(s, arguments.codes + image * s.rank * (kWeightBytes + s.entries()));
    const float error = static_cast<float>(squared_error(s));
    if (threadIdx.x == 0) arguments.errors[image] = sqrtf(error / energy);
    __syncthreads();  // the warps' sums have been read before the next image's replace them
  }
}

void launch_als(const char* name, const Shape& shape, AlsArguments arguments,
                const Launch& launch) {
  arguments.workspace = launch.workspace;
  choose_als(
      shape, arguments.images.count, current_device(), [&](auto variant, const AlsPlan& plan) {
        arguments.layout = plan.layout;
        launch_kernel(name, als_kernel<decltype(variant)>, plan.grid, launch.stream, arguments);
      });
}

}  // namespace

int64_t als_workspace_bytes(const Shape& shape, int64_t count) {
  int64_t bytes = 0;
  choose_als(shape, count, current_device(), [&](auto, const AlsPlan& plan) {
    bytes = int64_t{plan.grid.blocks} * plan.layout.workspace_bytes;
  });
  return bytes;
}

void cp_als(const CpAlsParams& params, const Launch& launch) {
  launch_als("cp_als", params.shape,
             {params.images, params.recipe, params.factors, nullptr, nullptr, nullptr, {}}, launch);
}

void encode(const EncodeParams& params, const Launch& launch) {
  launch_als("encode", params.shape,
             {params.images, params.recipe, nullptr, params.codes, params.errors, nullptr, {}},
             launch);
}

}  // namespace tdmer::cuda
