// The serial half of decoding: one warp turns a stream's tANS symbols into tokens. Every lane runs
// the same chain, so its loads are broadcasts, and a lane keeps the symbol of its own row.
#pragma once

#include "cuda/sparse_contexts.cuh"

namespace tdmer::cuda {

// A stream in global memory. Past its end it is zeros.
struct Stream {
  const uint8_t* data;
  int length;

  template <int kBytes>
  __device__ __forceinline__ uint32_t bytes_at(int first) const {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kBytes; ++i) {
      if (first + i < length) word |= static_cast<uint32_t>(data[first + i]) << 8 * i;
    }
    return word;
  }
};

// States are byte offsets into a table of words. So that the stream's bits need no scaling either,
// a window on the stream begins this many bits early.
constexpr int kOffsetBits = 2;

// A tANS transition, laid out so that the next state is a three-way AND, a shift and a sum:
//   bits 2-9 the mask of the state's new bits      bits 10-13 the symbol
//   bits 16-23 the width, with an escape's token   bits 24-31 the next state without its new bits
struct Transition {
  uint32_t fields;

  static __device__ __forceinline__ Transition expand(uint32_t packed) {
    const uint32_t symbol = packed & 15, bits = packed >> 4 & 15;
    const uint32_t width = bits + (symbol == kEscape ? kEscapeBits : 0);
    return {((1u << bits) - 1) << kOffsetBits | symbol << 10 | width << 16 | packed >> 8 << 24};
  }

  __device__ __forceinline__ uint32_t width() const { return __byte_perm(fields, 0, 0x4442); }
  __device__ __forceinline__ uint32_t next_state(uint32_t window) const {
    return (window & fields & (kStates - 1) << kOffsetBits) + (fields >> (24 - kOffsetBits));
  }
  __device__ __forceinline__ int token(uint32_t window) const {
    const uint32_t symbol = fields >> 10 & 15;
    return symbol == kEscape ? window >> (width() + kOffsetBits - kEscapeBits) & 15 : symbol;
  }
};

struct ParseTables {
  ContextTables contexts;
  Transition transitions[kDistributions * kStates];

  // The whole block must call it.
  __device__ __forceinline__ void load(const Tables& tables, TableCopier& copier) {
    contexts.load(tables, copier);
    const uint32_t* pairs = reinterpret_cast<const uint32_t*>(tables.transitions);
#pragma unroll 9
    for (int i = threadIdx.x; i < kDistributions * kStates / 2; i += blockDim.x) {
      const uint32_t pair = pairs[i];
      *reinterpret_cast<uint64_t*>(transitions + 2 * i) =
          Transition::expand(pair & 0xffff).fields |
          static_cast<uint64_t>(Transition::expand(pair >> 16).fields) << 32;
    }
  }
};

struct ParsedBlock {
  int diagonals;
  int raw_position;              // in bits from the stream's start
  uint8_t tokens[kBlockValues];  // by place, up to the last coded diagonal
};

// Two copies of a part of the stream are used in turn, so that no lane still reads the one that is
// being filled.
constexpr int kStagedWords = 2 * kWarpSize;
struct StagedStream {
  uint32_t words[2][kStagedWords];
};

// The whole warp must make every call. One parser reads stream after stream.
class Parser {
 public:
  __device__ __forceinline__ Parser(const ParseTables& tables, StagedStream& staged)
      : tables_(tables), staged_(staged) {}

  __device__ __forceinline__ void start(const Stream& stream) {
    stream_ = stream;
    state_ = stream.bytes_at<1>(0) << kOffsetBits;
    other_state_ = stream.bytes_at<1>(1) << kOffsetBits;
    origin_ = 0;
    position_ = 2 * kStateBits - kOffsetBits;
    extents_ = {};
    is_sound_ = true;
    stage();
  }

  // Fills blocks[0, channels).
  __device__ __forceinline__ void parse_tile(int channels, bool is_first, ParsedBlock* blocks) {
    const ContextTables& contexts = tables_.contexts;
    const int lane = lane_index();
    int previous_diagonals = 0;
    for (int channel = 0; channel < channels; ++channel) {
      const int extent = read_extent(channel);
      const int diagonals = contexts.diagonal_counts[extent];
      int raw_bits = 0, token = 0;
      for (DiagonalWalk walk(contexts, channel, extent, is_first); walk.diagonal() < diagonals;
           walk.advance(token)) {
        const bool has_entry = lane < kTile && walk.crosses(lane);
        const bool has_previous = has_entry && walk.diagonal() < previous_diagonals;
        const int previous = has_previous ? blocks[channel - 1].tokens[walk.place()] : 0;
        raw_bits += contexts.raw_width(token);  // a diagonal late, to keep the load off the chain
        token = read_diagonal(walk.distribution(previous), walk.diagonal());
        if (has_entry) blocks[channel].tokens[walk.place()] = static_cast<uint8_t>(token);
      }
      if (lane == 0) {
        blocks[channel].diagonals = diagonals;
        blocks[channel].raw_position = bits_read();
      }
      position_ += warp_sum(raw_bits + contexts.raw_width(token));
      previous_diagonals = diagonals;
    }
  }

  // In the encoder's first states, within the last byte, and with only zeros left.
  __device__ __forceinline__ bool ended_well() const {
    const int bits = bits_read();
    const uint32_t rest = stream_.bytes_at<1>(bits >> 3) >> (bits & 7);
    return is_sound_ && (state_ | other_state_ | rest) == 0 && (bits + 7) >> 3 == stream_.length;
  }

 private:
  // Beyond this position, a diagonal of escapes and a last window could leave the staged words.
  static constexpr int kLastSafePosition =
      32 * (kStagedWords - 2) - kTile * (kStateBits + kEscapeBits);

  __device__ __forceinline__ int bits_read() const { return 8 * origin_ + position_ + kOffsetBits; }

  __device__ __forceinline__ void stage() {
    origin_ += position_ >> 3;
    position_ &= 7;
    words_ = words_ == staged_.words[0] ? staged_.words[1] : staged_.words[0];
#pragma unroll
    for (int first = 0; first < kStagedWords; first += kWarpSize) {
      const int i = first + lane_index();
      words_[i] = stream_.bytes_at<4>(origin_ + 4 * i);
    }
    __syncwarp();  // the words are staged
  }

  // Enough for two symbols.
  __device__ __forceinline__ uint32_t peek() const {
    const uint32_t* word = words_ + (position_ >> 5);
    return __funnelshift_r(word[0], word[1], position_);
  }

  static __device__ __forceinline__ uint32_t table_offset(int distribution) {
    return distribution * kStates << kOffsetBits;
  }
  __device__ __forceinline__ Transition look_up(uint32_t table, uint32_t state) const {
    const char* transitions = reinterpret_cast<const char*>(tables_.transitions);
    return *reinterpret_cast<const Transition*>(transitions + (table + state));
  }

  // One symbol, after which the states change places.
  __device__ __forceinline__ void step(Transition transition, uint32_t window) {
    state_ = other_state_;
    other_state_ = transition.next_state(window);
    position_ += transition.width();
  }

  // Damage is noted, and parsing goes on.
  __device__ __forceinline__ int read_extent(int channel) {
    if (position_ > kLastSafePosition) stage();
    const int distribution = extents_.distribution(tables_.contexts, channel);
    const Transition transition = look_up(table_offset(distribution), state_);
    const uint32_t window = peek();
    step(transition, window);
    const int token = transition.token(window), extent = min(token, kExtents - 1);
    is_sound_ &= token == extent;
    extents_.record(channel, extent);
    return extent;
  }

  // Returns the token of this lane's row, or 0. The loop takes a symbol from each state. It loads
  // the next two transitions as soon as it can, needed or not, and does the rest while they arrive.
  __device__ __forceinline__ int read_diagonal(int distribution, int diagonal) {
    if (position_ > kLastSafePosition) stage();
    const auto table_of = [own = table_offset(distribution)](int row) {
      return __shfl_sync(kWholeWarp, own, row);
    };
    const int lane = lane_index(), last = end_row(diagonal) - 1;
    int row = first_row(diagonal);
    Transition first = look_up(table_of(row), state_);
    Transition second = look_up(table_of(row + 1), other_state_);
    uint32_t first_table = table_of(row + 2), second_table = table_of(row + 3);
    uint32_t window = peek(), own_window = 0;
    Transition own = {0};

#pragma unroll 1
    for (; row < last; row += 2) {
      const uint32_t second_window = window >> first.width();
      if (lane == row) own = first, own_window = window;
      if (lane == row + 1) own = second, own_window = second_window;
      step(first, window);
      step(second, second_window);
      first = look_up(first_table, state_);
      second = look_up(second_table, other_state_);
      window = peek();
      first_table = table_of(row + 4), second_table = table_of(row + 5);
    }
    if (row == last) {
      if (lane == row) own = first, own_window = window;
      step(first, window);
    }
    return own.token(own_window);
  }

  const ParseTables& tables_;
  StagedStream& staged_;
  uint32_t* words_ = nullptr;  // the copy in use
  Stream stream_ = {};
  int origin_ = 0;    // the stream's byte at which `words_` begin
  int position_ = 0;  // of the next window, in bits from there
  uint32_t state_ = 0, other_state_ = 0;
  ExtentHistory extents_;
  bool is_sound_ = true;
};

}  // namespace tdmer::cuda
