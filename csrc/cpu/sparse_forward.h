// A tile's pixels to its core, in integers. Every operand fits in 16 bits, so they go in pairs.
#pragma once

#include "cpu/simd_pairs.h"
#include "cpu/sparse_blocks.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

constexpr int kPairs = kTile / 2;

struct Block {
  alignas(64) int32_t at[kTile][kTile];
};

// Channels 0 and 1 less 128, then channels 2 and 3.
struct TilePixels {
  Block pairs[kGroupChannels / 2];
};

template <class T>
TDMER_INLINE T round_off(T value, int bits) {
  return (value + (1 << (bits - 1))) >> bits;
}

// Past the image, its last row and column repeat. So does the last channel, whose share is zero.
void read_tile(const Images& images, const Shape& shape, int64_t image, const Strip& strip,
               Corner corner, TilePixels& tile) {
  const int last_row = min<int>(kTile, shape.height - corner.top) - 1;
  const int last_column = min<int>(kTile, shape.width - corner.left) - 1;
  const int64_t row_stride = images.row_stride, column_stride = images.column_stride;
  uint8_t bytes[kGroupChannels][kTile][kTile];
  for (int c = 0; c < strip.channels; ++c) {
    const uint8_t* const first = images.data + image * images.image_stride +
                                 (strip.first_channel + c) * images.channel_stride +
                                 corner.top * row_stride + corner.left * column_stride;
    for (int y = 0; y < kTile; ++y) {
      const uint8_t* const row = first + min(y, last_row) * row_stride;
      if (column_stride == 1 && last_column == kTile - 1) {
        memcpy(bytes[c][y], row, kTile);
      } else {
        for (int x = 0; x < kTile; ++x) bytes[c][y][x] = row[min(x, last_column) * column_stride];
      }
    }
  }
  for (int c = 0; c < strip.channels; c += 2) {
    for (int y = 0; y < kTile; ++y) {
      for (int x = 0; x < kTile; x += kLanes) {
        const auto centred = [&](int k) { return widen(load<Bytes>(bytes[k][y] + x)) - 128; };
        store(tile.pairs[c / 2].at[y] + x,
              make_pairs(centred(c), centred(min(c + 1, strip.channels - 1))));
      }
    }
  }
}

// Calls write(row, column, values) for the rounded product of left(row, pair) and `right`.
template <class Left, class Write>
TDMER_INLINE void multiply_pairs(Left left, const int32_t (&right)[kPairs][kTile], Write write) {
  for (int x = 0; x < kTile; x += kLanes) {
    Ints rows[kPairs];
    TDMER_UNROLL
    for (int k = 0; k < kPairs; ++k) rows[k] = load<Ints>(right[k] + x);
#pragma GCC unroll 1
    for (int y = 0; y < kTile; ++y) {
      Ints sum{};
      TDMER_UNROLL
      for (int k = 0; k < kPairs; ++k) sum += dot_pairs(Ints{} + left(y, k), rows[k]);
      write(y, x, round_off(sum, kCosineBits));
    }
  }
}

// One channel of the core, in units of 2^-kWorkingBits grey levels.
void transform(const Tables& tables, const TilePixels& tile, int channels, int channel,
               Block& core) {
  const int32_t* const colours = tables.fixed_colours[channels - 1][channel];
  const Ints shares[2] = {make_pairs(Ints{} + colours[0], Ints{} + colours[1]),
                          make_pairs(Ints{} + colours[2], Ints{} + colours[3])};
  const auto mixed = [&](int y, int x) {
    Ints sum = dot_pairs(shares[0], load<Ints>(tile.pairs[0].at[y] + x));
    if (channels > 2) sum += dot_pairs(shares[1], load<Ints>(tile.pairs[1].at[y] + x));
    return round_off(sum, kCosineBits - kWorkingBits);
  };
  alignas(64) int32_t row_pairs[kPairs][kTile];
  for (int k = 0; k < kPairs; ++k) {
    for (int x = 0; x < kTile; x += kLanes) {
      store(row_pairs[k] + x, make_pairs(mixed(2 * k, x), mixed(2 * k + 1, x)));
    }
  }
  alignas(64) int16_t half_done[kTile][kTile];
  multiply_pairs([&](int v, int k) { return tables.cosine_pairs[k][v]; }, row_pairs,
                 [&](int v, int x, Ints values) {
                   store(half_done[v] + x, narrow_to_shorts((Words)values & 0xffff));
                 });
  multiply_pairs([&](int v, int k) { return load<int32_t>(half_done[v] + 2 * k); },
                 tables.cosine_pairs,
                 [&](int v, int u, Ints values) { store(core.at[v] + u, values); });
}

}  // namespace
}  // namespace tdmer::cpu::TDMER_ISA
