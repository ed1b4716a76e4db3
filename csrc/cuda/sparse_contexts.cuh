// What SparseTucker's encoder and decoder share: which distribution codes each symbol.
#pragma once

#include "cuda/numeric.cuh"
#include "cuda/sparse_geometry.cuh"

namespace tdmer::cuda {

// Copies small tables into shared memory. Warps take turns, so that their latencies overlap.
class TableCopier {
 public:
  template <typename Table>
  __device__ __forceinline__ void copy(const Table& source, Table& target) {
    static_assert(sizeof(Table) % 4 == 0);
    constexpr int kWords = sizeof(Table) / 4;
    if (turn_ == threadIdx.x / kWarpSize) {
#pragma unroll
      for (int first = 0; first < kWords; first += kWarpSize) {
        const int i = first + lane_index();
        if (i >= kWords) break;
        reinterpret_cast<uint32_t*>(&target)[i] = reinterpret_cast<const uint32_t*>(&source)[i];
      }
    }
    if (++turn_ == blockDim.x / kWarpSize) turn_ = 0;
  }

 private:
  unsigned turn_ = 0;
};

// Parts of Tables. The weights are by place, which halves them.
struct alignas(16) ContextTables {
  int16_t weights[kChannelClasses][kWeights][kBlockValues];
  int16_t priors[kChannelClasses][kExtents][32];
  uint8_t distribution_of[kScores];
  uint8_t extent_distribution[kChannelClasses][16][16];
  int32_t token_codes[kTokens];
  int32_t diagonal_counts[kExtents + 1];

  // The whole block must call it.
  __device__ __forceinline__ void load(const Tables& tables, TableCopier& copier) {
    copier.copy(tables.priors, priors);
    copier.copy(tables.distribution_of, distribution_of);
    copier.copy(tables.extent_distribution, extent_distribution);
    copier.copy(tables.token_codes, token_codes);
    copier.copy(tables.diagonal_counts, diagonal_counts);
    // Diagonals d and d + 16 cross each row once between them.
    for (int i = threadIdx.x; i < kBlockValues; i += blockDim.x) {
      const int row = i % kTile, diagonal = i / kTile + (row > i / kTile ? kTile : 0);
#pragma unroll
      for (int kind = 0; kind < kChannelClasses; ++kind) {
#pragma unroll
        for (int w = 0; w < kWeights; ++w) {
          weights[kind][w][place_of(diagonal, row)] = tables.weights[kind][diagonal][w][row];
        }
      }
    }
  }

  __device__ __forceinline__ int token_base(int token) const { return token_codes[token] & 0xffff; }
  // A non-zero entry's sign and low bits.
  __device__ __forceinline__ int raw_width(int token) const {
    return (token_codes[token] >> 16) + min(token, 1);
  }
};

__device__ __forceinline__ int channel_class(int channel) {
  return min(channel, kChannelClasses - 1);
}

// The latest extent of each of a stream's channels.
class ExtentHistory {
 public:
  __device__ __forceinline__ int distribution(const ContextTables& tables, int channel) const {
    return tables.extent_distribution[channel_class(channel)][at(channel)][at(channel - 1)];
  }
  __device__ __forceinline__ void record(int channel, int extent) {
    nibbles_ ^= (at(channel) ^ extent) << 4 * (channel + 1);
  }

 private:
  __device__ __forceinline__ int at(int channel) const {
    return nibbles_ >> 4 * (channel + 1) & 15;
  }

  int nibbles_ = kNoExtent * 0x11111;  // the lowest is for the channel before the first
};

// A walk over a block's diagonals, in which a lane follows one row. Its neighbours' tokens arrive
// by shuffles and stay in registers. The halves of a warp may have different extents.
class DiagonalWalk {
 public:
  __device__ __forceinline__ DiagonalWalk(const ContextTables& tables, int channel, int extent,
                                          bool is_first_tile)
      : tables_(tables),
        weights_(tables.weights[channel_class(channel)]),
        priors_(tables.priors[channel_class(channel)][extent]),
        prior_(is_first_tile ? kFirstMean : 0),
        place_(lane_index() % kTile) {}

  __device__ __forceinline__ int diagonal() const { return diagonal_; }
  __device__ __forceinline__ int place() const { return place_; }
  __device__ __forceinline__ bool crosses(int row) const {
    return static_cast<unsigned>(diagonal_ - row) < kTile;
  }

  // The whole warp must call it, once for each diagonal. A lane whose row the diagonal does not
  // cross gets some valid distribution.
  __device__ __forceinline__ int distribution(int previous_channel_token) {
    const int lane = lane_index(), row = lane % kTile;
    const int one_above = __shfl_sync(kWholeWarp, left_, lane - 1);
    const int two_above = __shfl_sync(kWholeWarp, second_left_, lane - 2);
    const int up = row >= 1 ? one_above : 0, second_up = row >= 2 ? two_above : 0;
    const unsigned score = priors_[prior_] + weights_[kConstant][place_] +
                           weights_[kChannel][place_] * previous_channel_token +
                           weights_[kCorner][place_] * corner_ +
                           weights_[kFar][place_] * (second_left_ + second_up) +
                           weights_[kNear][place_] * (left_ + up);
    corner_ = up;
    return tables_.distribution_of[min(score >> kScoreShift, kScores - 1u)];
  }

  // `token` is 0 in a lane whose row the diagonal does not cross.
  __device__ __forceinline__ void advance(int token) {
    second_left_ = left_;
    left_ = token;
    place_ += end_row(diagonal_) - first_row(diagonal_ + 1);
    prior_ = ++diagonal_;
  }

 private:
  const ContextTables& tables_;
  const int16_t (*weights_)[kBlockValues];
  const int16_t* priors_;
  int prior_, place_, diagonal_ = 0;
  int left_ = 0, second_left_ = 0, corner_ = 0;
};

}  // namespace tdmer::cuda
