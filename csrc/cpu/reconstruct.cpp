// Codes to pixels. The product runs in 16-bit fixed point, two components to a lane:
//   gain = weight * a / 127^3 * 2^(7 + shift)      left = gain * b / 2^7
//   pixel = (sum of left * c) / 2^shift
// Rounding gain and left moves a pixel by hundredths of a grey level.
#include "cpu/half.h"
#include "cpu/kernels.h"
#include "cpu/simd_pairs.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

constexpr int kTileRows = kLanes == 16 ? 8 : 2;
constexpr float kUnitWeight = 1 / (kLevels * kLevels * kLevels);
constexpr int kMaxShift = 24;
constexpr int kMinShift = 12;  // weights over about 1,000 leave too few bits, and go to floats

struct Buffers {
  int pairs, row_blocks, runs;
  float* gains;         // [C][2][pairs, padded]: even components, then odd ones
  int32_t* gain_pairs;  // [C][pairs, padded]
  Ints* rows;           // [row_blocks][pairs], b * 2^8
  Ints* columns;        // [runs][pairs][kRunVectors]
  int32_t* left;        // [pairs][kLanes], for one block of rows

  Buffers(const Shape& shape, Scratch& scratch)
      : pairs((shape.rank + 1) / 2),
        row_blocks(round_up(shape.height, kLanes) / kLanes),
        runs(round_up(shape.width, kRunPixels) / kRunPixels),
        gains(scratch.take<float>(shape.channels * 2 * padded_pairs())),
        gain_pairs(scratch.take<int32_t>(shape.channels * padded_pairs())),
        rows(scratch.take<Ints>(row_blocks * pairs)),
        columns(scratch.take<Ints>(runs * pairs * kRunVectors)),
        left(scratch.take<int32_t>(pairs * kLanes)) {}

  int padded_pairs() const { return round_up(pairs, kLanes); }
  float& gain(int channel, int component) const {
    return gains[(channel * 2 + component % 2) * padded_pairs() + component / 2];
  }
};

TDMER_INLINE Ints load_levels(const uint8_t* column, int first, int count) {
  return first < count ? widen(load_some<Bytes>(column + first, count - first)) - kZeroPoint
                       : Ints{};
}

// Returns the largest weight's magnitude, as the bits of a half.
int read_gains(const Shape& shape, const uint8_t* code, const Buffers& buffers) {
  const int channels = shape.channels, rank = shape.rank;
  const int64_t stride = component_bytes(shape);
  for (int i = 0; i < channels * 2 * buffers.padded_pairs(); i += kLanes) {
    store(buffers.gains + i, Floats{});
  }
  int largest = 0;
  for (int r = 0; r < rank; ++r, code += stride) {
    const int half = code[0] | code[1] << 8;
    largest = max(largest, half & 0x7fff);
    const float weight = from_half(half) * kUnitWeight;
    for (int c = 0; c < channels; ++c) {
      buffers.gain(c, r) = weight * (code[kWeightBytes + c] - kZeroPoint);
    }
  }
  return largest;
}

// The most fraction bits at which every gain fits in an int16.
int shift_for(int largest_half) {
  const float room = 32767 / (from_half(largest_half) * kUnitWeight * kZeroPoint * 0x1p7f);
  if (!(room >= 1)) return 0;
  return min(kMaxShift, static_cast<int>(load<uint32_t>(&room) >> 23) - 127);
}

void pair_up(const Shape& shape, const uint8_t* code, int shift, const Buffers& buffers) {
  const int height = shape.height, width = shape.width, pairs = buffers.pairs;
  const int padded = buffers.padded_pairs();
  const float scale = static_cast<float>(1 << shift) * 0x1p7f;
  for (int c = 0; c < shape.channels; ++c) {
    for (int p = 0; p < padded; p += kLanes) {
      const float* const even = buffers.gains + c * 2 * padded + p;
      store(buffers.gain_pairs + c * padded + p,
            make_pairs(round_to_ints(load<Floats>(even) * scale),
                       round_to_ints(load<Floats>(even + padded) * scale)));
    }
  }
  const int64_t stride = component_bytes(shape);
  for (int p = 0; p < pairs; ++p) {
    // An odd rank's last component pairs with itself, at a gain of zero.
    const uint8_t* const even = code + 2 * p * stride + kWeightBytes + shape.channels;
    const uint8_t* const odd = 2 * p + 1 < shape.rank ? even + stride : even;
    for (int block = 0; block < buffers.row_blocks; ++block) {
      buffers.rows[block * pairs + p] = make_pairs(load_levels(even, block * kLanes, height) * 256,
                                                   load_levels(odd, block * kLanes, height) * 256);
    }
    for (int v = 0; v < buffers.runs * kRunVectors; ++v) {
      buffers.columns[(v / kRunVectors * pairs + p) * kRunVectors + v % kRunVectors] =
          make_pairs(load_levels(even + height, v * kLanes, width),
                     load_levels(odd + height, v * kLanes, width));
    }
  }
}

// kTileRows rows of one run, of which `rows` by `count` pixels are inside the image.
TDMER_INLINE void multiply_tile(const int32_t* left, const Ints* columns, int pairs, int shift,
                                uint8_t* pixels, int width, int rows, int count) {
  Ints sums[kTileRows][kRunVectors];
  TDMER_UNROLL
  for (int i = 0; i < kTileRows * kRunVectors; ++i) {
    sums[i / kRunVectors][i % kRunVectors] = Ints{} + (1 << (shift - 1));
  }
  _Pragma("GCC unroll 2") for (int p = 0; p < pairs; ++p, left += kLanes, columns += kRunVectors) {
    TDMER_UNROLL
    for (int i = 0; i < kTileRows; ++i) {
      const Ints row = Ints{} + left[i];
      TDMER_UNROLL
      for (int v = 0; v < kRunVectors; ++v) sums[i][v] += dot_pairs(row, columns[v]);
    }
  }
  TDMER_UNROLL
  for (int i = 0; i < kTileRows; ++i) {
    if (i == rows) break;
    TDMER_UNROLL
    for (int v = 0; v < kRunVectors; ++v) sums[i][v] >>= shift;
    uint8_t ragged[kRunPixels];
    store_run(count >= kRunPixels ? pixels + i * width : ragged, sums[i]);
    if (count < kRunPixels) memcpy(pixels + i * width, ragged, count);
  }
}

void multiply_fixed(const Shape& shape, const Buffers buffers, int shift, uint8_t* pixels) {
  const int channels = shape.channels, height = shape.height, width = shape.width;
  const int pairs = buffers.pairs;
  for (int c = 0; c < channels; ++c) {
    const int32_t* const gains = buffers.gain_pairs + c * buffers.padded_pairs();
    for (int block = 0; block < buffers.row_blocks; ++block) {
      for (int p = 0; p < pairs; ++p) {
        store(buffers.left + p * kLanes,
              scale_pairs(buffers.rows[block * pairs + p], Ints{} + gains[p]));
      }
      const int top = block * kLanes, rows = min(kLanes, height - top);
      for (int run = 0; run < buffers.runs; ++run) {
        const int x = run * kRunPixels;
        for (int i = 0; i < rows; i += kTileRows) {
          multiply_tile(buffers.left + i, buffers.columns + run * pairs * kRunVectors, pairs, shift,
                        pixels + (c * height + top + i) * width + x, width, rows - i, width - x);
        }
      }
    }
  }
}

void multiply_floats(const Shape& shape, const uint8_t* code, const Buffers& buffers,
                     uint8_t* pixels) {
  const int height = shape.height, width = shape.width, rank = shape.rank;
  const int64_t stride = component_bytes(shape);
  const uint8_t* const b = code + kWeightBytes + shape.channels;
  float left[kMaxRank];
  for (int c = 0; c < shape.channels; ++c) {
    for (int y = 0; y < height; ++y, pixels += width) {
      for (int r = 0; r < rank; ++r)
        left[r] = buffers.gain(c, r) * (b[r * stride + y] - kZeroPoint);
      for (int x = 0; x < width; x += kLanes) {
        Floats sum{};
        for (int r = 0; r < rank; ++r) {
          sum += left[r] * to_floats(load_levels(b + r * stride + height, x, width));
        }
        store_some(pixels + x, narrow(round_to_ints(clamp_pixels(sum))), width - x);
      }
    }
  }
}

}  // namespace

int64_t decode_scratch_bytes(const Shape& shape) {
  Scratch scratch;
  Buffers(shape, scratch);
  return scratch.used();
}

void decode(const Shape& shape, const uint8_t* code, uint8_t* pixels, void* memory) {
  Scratch scratch(memory);
  const Buffers buffers(shape, scratch);
  const int shift = shift_for(max(1, read_gains(shape, code, buffers)));
  if (shift < kMinShift) return multiply_floats(shape, code, buffers, pixels);
  pair_up(shape, code, shift, buffers);
  multiply_fixed(shape, buffers, shift, pixels);
}

void reconstruct(const ReconstructParams& params, int64_t image, void* scratch) {
  const Shape& shape = params.shape;
  uint8_t* const pixels = params.images + image * image_bytes(shape);
  const int64_t position = params.index ? params.index[image] : image;
  if (position < 0 || position >= params.code_count) {
    memset(pixels, 0, image_bytes(shape));
  } else {
    decode(shape, params.codes + position * code_bytes(shape), pixels, scratch);
  }
}

}  // namespace tdmer::cpu::TDMER_ISA
