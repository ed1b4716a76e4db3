// One axis of a crop: which outputs a source tile owns, and where each of them samples.
#pragma once

#include "cuda/intrinsics.cuh"
#include "cuda/plan.h"

namespace tdmer::cuda {

// Two positions within the tile, -1 where the image is black, and the share of the second.
struct Taps {
  int first, second;
  float share;
};

// Output o samples the box at ((2o + 1) * box - out) / (2 * out). Taps are found in integers, so
// that all tiles agree on who owns an output: the tile that holds its first tap, or the nearest
// tile if that tap is outside the image. The products stay below 2^28.
class Axis {
 public:
  // The whole image as one tile.
  __device__ __forceinline__ Axis(int start, int box, int side, int out)
      : start_(max(-kMaxCropExtent, min(start, kMaxCropExtent))),
        box_(max(1, min(box, kMaxCropExtent))),
        side_(side),
        out_(out),
        origin_(0),
        begin_(0),
        end_(out) {}

  __device__ __forceinline__ Axis(int start, int box, int side, int out, int tile)
      : Axis(start, box, side, out) {
    const int stride = resized() ? kResizeStride : kTileSide;
    origin_ = tile * stride;
    const bool is_last = origin_ + kTileSide >= side;
    const bool is_past_last = tile > 0 && origin_ - stride + kTileSide >= side;
    begin_ = is_past_last ? out : tile == 0 ? 0 : first_output_from(origin_);
    end_ = is_last ? out : first_output_from(origin_ + stride);
  }

  __device__ __forceinline__ bool resized() const { return box_ != out_; }
  // The tile's first pixel in the image.
  __device__ __forceinline__ int origin() const { return origin_; }
  // The tile owns outputs [begin, end), counted before any flip.
  __device__ __forceinline__ int begin() const { return begin_; }
  __device__ __forceinline__ int end() const { return end_; }

  // The pixels of the image that the box covers.
  __device__ __forceinline__ int first_pixel() const { return max(start_, 0); }
  __device__ __forceinline__ int end_pixel() const { return min(start_ + box_, side_); }
  __device__ __forceinline__ bool meets_image() const { return first_pixel() < end_pixel(); }

  // The position within the tile of a pixel of the box, or -1 if it is outside the image.
  __device__ __forceinline__ int locate(int in_box) const {
    const int in_image = start_ + in_box;
    return static_cast<unsigned>(in_image) < static_cast<unsigned>(side_) ? in_image - origin_ : -1;
  }

  __device__ __forceinline__ Taps taps(int output) const {
    const unsigned numerator = max((2 * output + 1) * box_ - out_, 0), denominator = 2 * out_;
    const int first = static_cast<int>(numerator / denominator);
    const unsigned remainder = numerator % denominator;
    // A tap with no share is never needed, and without overlap it may lie beyond the tile.
    const int second = remainder > 0 ? min(first + 1, box_ - 1) : first;
    return {locate(first), locate(second),
            static_cast<float>(remainder) / static_cast<float>(denominator)};
  }

 private:
  // The first output whose first tap is at or after a pixel of the image.
  __device__ __forceinline__ int first_output_from(int in_image) const {
    const int in_box = in_image - start_;
    if (in_box <= 0) return 0;
    if (in_box >= box_) return out_;
    return ((2 * in_box + 1) * out_ + box_ - 1) / (2 * box_);
  }

  int start_, box_, side_, out_, origin_, begin_, end_;
};

}  // namespace tdmer::cuda
