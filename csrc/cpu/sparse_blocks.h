// What SparseTucker's encoder and decoder share: the order of tiles, and the contexts.
#pragma once

#include "cpu/kernels.h"

namespace tdmer::cpu::TDMER_ISA {

using namespace sparse;

constexpr int kBlockValues = kTile * kTile;
constexpr int kRowVectors = kTile / kLanes;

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

// A block's tokens. Zeros lie before each diagonal's lanes, and in two diagonals before the first.
class TokenPlane {
 public:
  void reset() {
    memset(rows_, 0, sizeof rows_);
    diagonals_ = 0;
  }
  void start(int diagonals) { diagonals_ = diagonals; }

  TDMER_INLINE int16_t* row(int diagonal) { return rows_[diagonal + 2] + kMargin; }
  TDMER_INLINE const int16_t* row(int diagonal) const { return rows_[diagonal + 2] + kMargin; }
  TDMER_INLINE int16_t* cleared_row(int diagonal) {
    return static_cast<int16_t*>(memset(row(diagonal), 0, kTile * sizeof(int16_t)));
  }
  // Zeros past the block's extent.
  TDMER_INLINE const int16_t* coded_row(int diagonal) const {
    return row(diagonal < diagonals_ ? diagonal : -1);
  }

 private:
  static constexpr int kMargin = 16;
  alignas(64) int16_t rows_[kDiagonals + 2][kMargin + kTile];
  int diagonals_;
};

// Each lane's place in Tables::distribution_of, given the diagonals before this one.
TDMER_INLINE void score_diagonal(const int16_t (&weights)[kWeights][kTile], int16_t prior,
                                 const TokenPlane& own, const TokenPlane& previous_channel,
                                 int diagonal, int16_t (&scores)[kTile]) {
  constexpr int kStep = kLanes < 8 ? 8 : 16;
  typedef int16_t Scores __attribute__((vector_size(2 * kStep)));
  struct Run {  // a wrapper, since returning a vector wider than the baseline's changes the ABI
    Scores lanes;
  };
  const int16_t *const last = own.row(diagonal - 1), *const before = own.row(diagonal - 2);
  const int16_t* const other = previous_channel.coded_row(diagonal);
  TDMER_UNROLL
  for (int lane = 0; lane < kTile; lane += kStep) {
    const auto at = [lane](const int16_t* row) { return load<Run>(row + lane); };
    Scores sum = at(weights[kConstant]).lanes + prior;
    sum += at(weights[kChannel]).lanes * at(other).lanes;
    sum += at(weights[kCorner]).lanes * at(before - 1).lanes;
    sum += at(weights[kFar]).lanes * (at(before).lanes + at(before - 2).lanes);
    sum += at(weights[kNear]).lanes * (at(last).lanes + at(last - 1).lanes);
    sum >>= kScoreShift;
    sum = sum < kScores ? sum : int16_t{kScores - 1};
    memcpy(scores + lane, &sum, sizeof sum);
  }
}

}  // namespace tdmer::cpu::TDMER_ISA
