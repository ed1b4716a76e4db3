// An augmentation policy and normalisation in one launch. A block takes one image at a time, and
// each transform passes it between two canvases, in shared memory or else in the workspace.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/numeric.cuh"
#include "cuda/ops.h"
#include "cuda/policy_pixels.cuh"

namespace tdmer::cuda {
namespace {

constexpr int kSmallThreads = 256, kLargeThreads = 1024;
constexpr int kMaxSharedBytes = 48 * 1024;  // what every device gives without opting in
constexpr int kLaneLevels = kLevelCount / kWarpSize;

// The start of shared memory.
struct Tables {
  int counts[kPolicyChannels][kLevelCount];
  uint8_t results[kPolicyChannels][kLevelCount];
};

struct PolicyArguments {
  PolicyParams params;
  uint32_t* workspace;  // null if the canvases follow the tables
};

struct PolicyPlan {
  Grid grid;
  int64_t workspace_bytes;
};

PolicyPlan plan_policy(const Shape& shape, int64_t count, const Device& device) {
  constexpr int kTableBytes = sizeof(Tables);
  const int canvas_bytes = static_cast<int>(2 * sizeof(uint32_t) * shape.height * shape.width);
  const int64_t wanted = std::min<int64_t>(count, device.max_blocks);
  if (kTableBytes + canvas_bytes <= kMaxSharedBytes) {
    return {{static_cast<int>(wanted), kSmallThreads, kTableBytes + canvas_bytes}, 0};
  }
  const int64_t blocks =
      std::min<int64_t>({wanted, 2 * device.multiprocessors, kMaxWorkspaceBytes / canvas_bytes});
  return {{static_cast<int>(blocks), kLargeThreads, kTableBytes}, blocks * canvas_bytes};
}

// Fills `to` with pixel_at(x, y). Threads take adjacent pixels.
template <typename PixelAt>
__device__ __forceinline__ void fill(const Canvas& to, PixelAt pixel_at) {
  const int threads = blockDim.x, down = threads / to.width, across = threads % to.width;
  int y = threadIdx.x / to.width, x = threadIdx.x % to.width;
  for (int i = threadIdx.x; i < to.count(); i += threads) {
    to.pixels[i] = pixel_at(x, y);
    x += across, y += down;
    if (x >= to.width) x -= to.width, ++y;
  }
}

__device__ __forceinline__ bool needs_counts(TransformKind kind) {
  return kind == TransformKind::kContrast || kind == TransformKind::kAutoContrast ||
         kind == TransformKind::kEqualize;
}

// The sum of one channel's values, in every lane.
__device__ __forceinline__ int sum_levels(const int* counts) {
  int sum = 0;
  for (int level = lane_index(); level < kLevelCount; level += kWarpSize) {
    sum += level * counts[level];
  }
  return warp_sum(sum);
}

// A warp fills one channel's results from the counts. Each lane takes a run of levels.
__device__ __forceinline__ void tabulate(const Transform& transform, int pixels, int channel,
                                         Tables& tables) {
  const int* const counts = tables.counts[channel];
  uint8_t* const results = tables.results[channel];
  const int first = lane_index() * kLaneLevels, end = first + kLaneLevels;
  if (transform.kind == TransformKind::kContrast) {
    const int red = sum_levels(tables.counts[0]), green = sum_levels(tables.counts[1]);
    const int grey = mean_grey(red, green, sum_levels(tables.counts[2]), pixels);
    for (int level = first; level < end; ++level) {
      results[level] = blend_level(level, grey, transform.a);
    }
    return;
  }
  int low = kLevelCount - 1, high = 0, own_count = 0;
  for (int level = first; level < end; ++level) {
    own_count += counts[level];
    if (counts[level]) low = min(low, level), high = level;
  }
  high = warp_reduce(high, [](int a, int b) { return max(a, b); });
  if (transform.kind == TransformKind::kAutoContrast) {
    low = warp_reduce(low, [](int a, int b) { return min(a, b); });
    const Stretch stretch = stretch_of(low, high);
    for (int level = first; level < end; ++level) {
      results[level] = (level - stretch.low) * stretch.gain >> 8;
    }
    return;
  }
  const int step = equalize_step(pixels, counts[high]);
  int darker = warp_prefix_sum(own_count) - own_count;
  for (int level = first; level < end; ++level) {
    results[level] = step ? min((darker + step / 2) / step, 255) : level;
    darker += counts[level];
  }
}

// The counts start as zeros. They are integers, so the order of the additions cannot matter.
__device__ __forceinline__ void look_up(const Transform& transform, const Canvas& from,
                                        const Canvas& to, Tables& tables) {
  for (int i = threadIdx.x; i < from.count(); i += blockDim.x) {
    const uint32_t pixel = from.pixels[i];
#pragma unroll
    for (int c = 0; c < kPolicyChannels; ++c) atomicAdd(&tables.counts[c][level_of(pixel, c)], 1);
  }
  __syncthreads();  // the counts are complete
  if (const int warp = warp_index(); warp < kPolicyChannels) {
    tabulate(transform, from.count(), warp, tables);
  }
  __syncthreads();  // the results are written, and the counts may be cleared
  fill(to, [&](int x, int y) {
    const uint32_t pixel = from.at(x, y);
    return make_pixel([&](int c) { return tables.results[c][level_of(pixel, c)]; });
  });
}

__device__ __forceinline__ void apply(const Transform& transform, const Canvas& from,
                                      const Canvas& to, Tables& tables) {
  const int a = transform.a, b = transform.b, c = transform.c;
  switch (transform.kind) {
    case TransformKind::kShear:
    case TransformKind::kRotate: {
      const Affine affine = affine_of(transform, from.height, from.width);
      return fill(to, [&](int x, int y) { return resampled_pixel(from, affine, x, y); });
    }
    case TransformKind::kTranslate:
      return fill(to, [&](int x, int y) {
        const bool inside = is_in_box(x - a, y - b, from.height, from.width);
        return inside ? from.at(x - a, y - b) : kFill * kEachChannel;
      });
    case TransformKind::kBrightness:
      return fill(to, [&](int x, int y) { return blend_pixel(from.at(x, y), 0, a); });
    case TransformKind::kColor:
      return fill(to, [&](int x, int y) {
        return blend_pixel(from.at(x, y), grey_pixel(from.at(x, y)), a);
      });
    case TransformKind::kSharpness:
      return fill(to, [&](int x, int y) {
        return blend_pixel(from.at(x, y), smoothed_pixel(from, x, y), a);
      });
    case TransformKind::kPosterize:
      return fill(to, [&](int x, int y) { return from.at(x, y) & (a & 255) * kEachChannel; });
    case TransformKind::kSolarize:
      return fill(to, [&](int x, int y) {
        const uint32_t pixel = from.at(x, y);
        return pixel ^ make_pixel([&](int i) { return level_of(pixel, i) >= a ? 255 : 0; });
      });
    case TransformKind::kCutout:
      return fill(to,
                  [&](int x, int y) { return is_in_box(x - a, y - b, c, c) ? 0 : from.at(x, y); });
    default:
      return look_up(transform, from, to, tables);
  }
}

// Threads take adjacent values, so that stores coalesce.
__device__ __forceinline__ void normalise(const PolicyParams& params, const Canvas& from,
                                          float* out) {
  for (int i = threadIdx.x; i < kPolicyChannels * from.count(); i += blockDim.x) {
    const int channel = i % kPolicyChannels;
    const float level = byte_to_float(from.pixels[i / kPolicyChannels], channel);
    out[i] = fmaf(level, params.scale[channel], params.bias[channel]);
  }
}

// Every phase reads `current` and writes `spare`, which then change places.
__global__ void __launch_bounds__(kLargeThreads, 1)
    policy_kernel(const __grid_constant__ PolicyArguments arguments) {
  const PolicyParams& params = arguments.params;
  const Images& images = params.images;
  const int height = static_cast<int>(params.shape.height);
  const int width = static_cast<int>(params.shape.width);
  const int64_t pixels = height * width;
  Tables& tables = *reinterpret_cast<Tables*>(shared_memory());
  uint32_t* const memory = arguments.workspace ? arguments.workspace + 2 * pixels * blockIdx.x
                                               : reinterpret_cast<uint32_t*>(&tables + 1);
  Canvas current{memory, height, width}, spare{memory + pixels, height, width};
  const auto swap = [&] {
    uint32_t* const written = spare.pixels;
    spare.pixels = current.pixels, current.pixels = written;
  };

  for (int64_t image = blockIdx.x; image < images.count; image += gridDim.x) {
    const uint8_t* const source = images.data + image * images.image_stride;
    fill(spare, [&](int x, int y) {
      const uint8_t* const pixel = source + y * images.row_stride + x * images.column_stride;
      return make_pixel([&](int c) { return pixel[c * images.channel_stride]; });
    });
    swap();
    for (int64_t i = 0; i < params.depth; ++i) {
      const Transform transform = checked(params.transforms[image * params.depth + i]);
      if (transform.kind == TransformKind::kNone) continue;
      if (needs_counts(transform.kind) && threadIdx.x < kLevelCount) {
        static_assert(kSmallThreads >= kLevelCount);
        for (auto& counts : tables.counts) counts[threadIdx.x] = 0;
      }
      __syncthreads();  // `current` is written, `spare` is no longer read, and the counts are clear
      apply(transform, current, spare, tables);
      swap();
    }
    __syncthreads();  // `current` is written, and `spare` is free for the next image
    normalise(params, current, params.out + image * pixels * kPolicyChannels);
  }
}

}  // namespace

int64_t policy_workspace_bytes(const Shape& shape, int64_t count) {
  return plan_policy(shape, count, current_device()).workspace_bytes;
}

void policy(const PolicyParams& params, const Launch& launch) {
  const PolicyPlan plan = plan_policy(params.shape, params.images.count, current_device());
  uint32_t* const workspace =
      plan.workspace_bytes ? static_cast<uint32_t*>(launch.workspace) : nullptr;
  launch_kernel("policy", policy_kernel, plan.grid, launch.stream,
                PolicyArguments{params, workspace});
}

}  // namespace tdmer::cuda
