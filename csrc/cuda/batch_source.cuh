// Finding the image behind a position of a batch, trusting neither the position nor the table.
#pragma once

#include "cuda/device.h"
#include "cuda/intrinsics.cuh"
#include "params.h"

namespace tdmer::cuda {

struct Source {
  Kind kind;
  int64_t label;
  const uint8_t* data;
};

// The last row with first <= position, or -1. A warp probes 32 rows at once, so that up to 1,024
// classes cost two dependent loads where a binary search would cost ten.
__device__ __forceinline__ int64_t find_class(const ClassRow* classes, int64_t class_count,
                                              int64_t position) {
  const int lane = threadIdx.x % kWarpSize;
  int64_t found = -1;
  int64_t candidates = class_count;  // the rows after `found` that may still be the answer
  while (candidates > 0) {
    const int64_t step = (candidates + kWarpSize - 1) / kWarpSize;
    const int64_t probe = (lane + 1) * step;
    const bool starts_before = probe <= candidates && classes[found + probe].first <= position;
    const int64_t skipped = __popc(__ballot_sync(kWholeWarp, starts_before)) * step;
    found += skipped;
    candidates = min(step - 1, candidates - skipped);
  }
  return found;
}

__device__ __forceinline__ int64_t wrapping_difference(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) - static_cast<uint64_t>(b));
}

// Item `slot` of the items of `bytes` that begin at `offset`, or null if it leaves the arena.
__device__ __forceinline__ const uint8_t* arena_item(const BatchParams& params, int64_t offset,
                                                     int64_t slot, int64_t bytes) {
  if (slot < 0 || offset < 0 || offset > params.arena_bytes || bytes == 0) return nullptr;
  const uint64_t items = static_cast<uint64_t>(slot) + 1;
  const bool fits = __umul64hi(items, bytes) == 0 &&
                    items * bytes <= static_cast<uint64_t>(params.arena_bytes - offset);
  return fits ? params.arena + offset + slot * bytes : nullptr;
}

// Every lane of the warp must call it, with the same position.
__device__ __forceinline__ Source find_source(const BatchParams& params, int64_t position) {
  constexpr Source kInvalid = {Kind::kInvalid, -1, nullptr};
  if (position < 0) return kInvalid;
  if (position >= params.stored) {
    const int64_t slot = position - params.stored;
    const Images& images = params.new_images;
    if (slot >= images.count) return kInvalid;
    return {Kind::kNew, params.new_labels[slot], images.data + slot * images.image_stride};
  }

  const int64_t found = find_class(params.classes, params.class_count, position);
  if (found < 0) return kInvalid;
  const ClassRow row = params.classes[found];

  const Shape& shape = params.shape;
  const int64_t slot = wrapping_difference(position, row.first);
  const bool is_raw = slot < row.raw_count;
  const uint8_t* data =
      is_raw
          ? arena_item(params, row.raw_offset, slot, shape.channels * shape.height * shape.width)
          : arena_item(params, row.coded_offset, wrapping_difference(slot, row.raw_count),
                       shape.rank * (kWeightBytes + shape.channels + shape.height + shape.width));
  if (!data) return kInvalid;
  return {is_raw ? Kind::kRaw : Kind::kCoded, row.label, data};
}

}  // namespace tdmer::cuda
