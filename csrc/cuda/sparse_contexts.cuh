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

// A diagonal's tokens in a lane's row and in the two rows above it, or 0 where it has none.
struct Neighbours {
  int own, above, two_above;
};

// A walk over a block's diagonals, in which a lane follows one row and keeps its neighbours' tokens
// in registers. All of a score but its last term is prepared a diagonal ahead. Lanes may have
// different extents.
class DiagonalWalk {
 public:
  // The previous channel's tokens are by place, for its number of diagonals, which may be 0.
  __device__ __forceinline__ DiagonalWalk(const ContextTables& tables, int channel, int extent,
                                          bool is_first_tile, const uint8_t* previous_tokens,
                                          int previous_diagonals)
      : tables_(tables),
        weights_(tables.weights[channel_class(channel)]),
        priors_(tables.priors[channel_class(channel)][extent]),
        previous_tokens_(previous_tokens),
        previous_diagonals_(previous_diagonals),
        place_(row()) {
    prepare(0, place_, priors_[is_first_tile ? kFirstMean : 0]);
  }

  static __device__ __forceinline__ int row() { return lane_index() % kTile; }
  __device__ __forceinline__ int diagonal() const { return diagonal_; }
  __device__ __forceinline__ int place() const { return place_; }
  __device__ __forceinline__ bool has_entry() const { return crosses(diagonal_); }

  // Once for each diagonal. A lane without an entry gets some valid distribution.
  __device__ __forceinline__ int distribution() {
    const unsigned score = partial_score_ + near_weight_ * (last_.own + last_.above);
    const int found = tables_.distribution_of[min(score >> kScoreShift, kScores - 1u)];
    prepare(diagonal_ + 1, next_place(), priors_[diagonal_ + 1]);
    return found;
  }

  // The tokens of the diagonal whose distributions were the latest.
  __device__ __forceinline__ void record(Neighbours tokens) { last_ = tokens; }
  __device__ __forceinline__ int last_token() const { return last_.own; }

  __device__ __forceinline__ void advance() {
    place_ = next_place();
    ++diagonal_;
  }

 private:
  static __device__ __forceinline__ bool crosses(int diagonal) {
    return static_cast<unsigned>(diagonal - row()) < kTile;
  }
  __device__ __forceinline__ int next_place() const {
    return place_ + end_row(diagonal_) - first_row(diagonal_ + 1);
  }

  // `last_` is two diagonals before this one.
  __device__ __forceinline__ void prepare(int diagonal, int place, int prior) {
    const bool has_previous = crosses(diagonal) && diagonal < previous_diagonals_;
    partial_score_ = prior + weights_[kConstant][place] +
                     weights_[kChannel][place] * (has_previous ? previous_tokens_[place] : 0) +
                     weights_[kCorner][place] * last_.above +
                     weights_[kFar][place] * (last_.own + last_.two_above);
    near_weight_ = weights_[kNear][place];
  }

  const ContextTables& tables_;
  const int16_t (*weights_)[kBlockValues];
  const int16_t* priors_;
  const uint8_t* previous_tokens_;
  int previous_diagonals_, place_, diagonal_ = 0;
  int partial_score_, near_weight_;
  Neighbours last_ = {};
};

}  // namespace tdmer::cuda
