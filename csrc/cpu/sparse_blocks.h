// The order of SparseTucker's tiles and entries.
#pragma once

#include "cpu/kernels.h"

namespace tdmer::cpu::TDMER_ISA {

using namespace sparse;

constexpr int kBlockValues = kTile * kTile;

inline int tiles_along(int64_t side) { return (side + kTile - 1) / kTile; }
inline int strip_count(const Shape& s) { return (s.height + kStripHeight - 1) / kStripHeight; }
inline int stream_count(const Shape& s) {
  return (s.channels + kGroupChannels - 1) / kGroupChannels * strip_count(s);
}

struct Corner {
  int top, left;
};

// The part of an image that one stream holds.
struct Strip {
  int first_channel, channels, top, tile_rows, tiles;

  Strip(const Shape& shape, int stream)
      : first_channel(stream / strip_count(shape) * kGroupChannels),
        channels(min<int>(kGroupChannels, shape.channels - first_channel)),
        top(stream % strip_count(shape) * kStripHeight),
        tile_rows(min(2, tiles_along(shape.height - top))),
        tiles(tile_rows * tiles_along(shape.width)) {}

  // Down a column, up the next, and so on.
  Corner corner(int tile) const {
    if (tile_rows == 1) return {top, tile * kTile};
    return {top + ((tile ^ tile >> 1) & 1) * kTile, tile / 2 * kTile};
  }
  int64_t capacity() const { return kStreamSlack + int64_t{tiles} * channels * kMaxBlockBytes; }
};

constexpr int first_lane(int diagonal) { return diagonal < kTile ? 0 : diagonal - kTile + 1; }
constexpr int end_lane(int diagonal) { return diagonal < kTile ? diagonal + 1 : kTile; }
constexpr int channel_class(int channel) {
  return channel < kChannelClasses ? channel : kChannelClasses - 1;
}

TDMER_INLINE uint64_t low_bits(uint64_t word, uint64_t count) {
#if defined(__BMI2__)
  return _bzhi_u64(word, count);
#else
  return word & ((uint64_t{1} << count) - 1);
#endif
}

}  // namespace tdmer::cpu::TDMER_ISA
