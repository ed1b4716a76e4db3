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
  int size = 0;  // of a code that varies in size
};

// CP's codes are addressed by stride, and SparseTucker's through a list of their ends.
enum class Codes { kFixed, kVarying };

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
template <typename Params>
__device__ __forceinline__ const uint8_t* arena_item(const Params& params, int64_t offset,
                                                     int64_t slot, int64_t bytes) {
  if (slot < 0 || offset < 0 || offset > params.arena_bytes || bytes == 0) return nullptr;
  const uint64_t items = static_cast<uint64_t>(slot) + 1;
  const bool fits = __umul64hi(items, bytes) == 0 &&
                    items * bytes <= static_cast<uint64_t>(params.arena_bytes - offset);
  return fits ? params.arena + offset + slot * bytes : nullptr;
}

__device__ __forceinline__ int32_t load_unaligned(const uint8_t* bytes) {
  return static_cast<int32_t>(bytes[0] | bytes[1] << 8 | bytes[2] << 16 | uint32_t{bytes[3]} << 24);
}

// A class's code of varying size. It has no data if it or its end leaves the arena.
__device__ __forceinline__ Source find_varying(const BatchParams& params, const ClassRow& row,
                                               int64_t slot) {
  const uint8_t* end = arena_item(params, row.ends_offset, slot, sizeof(int32_t));
  if (!end || row.coded_offset < 0) return {};
  const int32_t start = slot ? load_unaligned(end - sizeof(int32_t)) : 0,
                stop = load_unaligned(end);
  if (start < 0 || stop < start || stop > params.arena_bytes - row.coded_offset) return {};
  return {Kind::kCoded, row.label, params.arena + row.coded_offset + start, stop - start};
}

// Every lane of the warp must call it, with the same position.
template <Codes kCodes>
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
  if (kCodes == Codes::kVarying && !is_raw) {
    const Source code = find_varying(params, row, wrapping_difference(slot, row.raw_count));
    return code.data ? code : kInvalid;
  }
  const uint8_t* data =
      is_raw
          ? arena_item(params, row.raw_offset, slot, shape.channels * shape.height * shape.width)
          : arena_item(params, row.coded_offset, wrapping_difference(slot, row.raw_count),
                       shape.rank * (kWeightBytes + shape.channels + shape.height + shape.width));
  if (!data) return kInvalid;
  return {is_raw ? Kind::kRaw : Kind::kCoded, row.label, data};
}

// The pixels of a source that is not coded.
__device__ __forceinline__ Images image_of(const BatchParams& params, const Source& source) {
  const int height = static_cast<int>(params.shape.height);
  const int width = static_cast<int>(params.shape.width);
  Images image =
      source.kind == Kind::kNew ? params.new_images : Images{{}, 1, 0, height * width, width, 1};
  image.data = source.data;
  return image;
}

}  // namespace tdmer::cuda
