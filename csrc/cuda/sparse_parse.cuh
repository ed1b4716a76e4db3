// The serial half of decoding: one warp turns a stream's tANS symbols into tokens. Every lane runs
// the same chain, so its loads are broadcasts and every lane knows a whole diagonal's tokens.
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
      const uint32_t byte = first + i < length ? __ldg(data + first + i) : 0;
      word += byte << 8 * i;
    }
    return word;
  }
};

// The most bits that a diagonal may take on the fast path.
constexpr int kWindowBits = 64;

// A tANS transition, laid out so that each use of a field is one instruction:
//   byte 0  the mask of the state's new bits      byte 2       their number; see below
//   byte 1  the next state without them           bits 28-31   the symbol
// An escape claims more than kWindowBits, which sends its diagonal to the careful path.
struct Transition {
  uint32_t fields;

  static __device__ __forceinline__ Transition expand(uint32_t packed) {
    const uint32_t symbol = packed & 15, bits = packed >> 4 & 15;
    const uint32_t claimed = bits + (symbol == kEscape ? kWindowBits + 16 : 0);
    return {((1u << bits) - 1) | (packed & 0xff00) | claimed << 16 | symbol << 28};
  }

  __device__ __forceinline__ int symbol() const { return fields >> 28; }
  __device__ __forceinline__ int width() const { return fields >> 16 & 15; }
  __device__ __forceinline__ uint32_t add_claim(uint32_t bits) const {
    return __dp4a(fields, 1u << 16, bits);
  }
  __device__ __forceinline__ uint32_t next_state(uint32_t bits) const {
    return __dp4a(fields, 1u << 8, bits & fields & 255);
  }
};

struct Diagonal {
  int first, count;    // of the rows that it crosses
  uint32_t own_table;  // for this lane's row

  // The whole warp must call it. Past the diagonal's end it gives some valid table.
  __device__ __forceinline__ uint32_t table(int number) const {
    return __shfl_sync(kWholeWarp, own_table, first + number);
  }
};

// A diagonal's tokens as nibbles, with the last row's lowest.
struct DiagonalTokens {
  uint32_t low = 0, high = 0;

  // Appends the highest nibble of `word` as the token of this number.
  __device__ __forceinline__ void append(int number, uint32_t word) {
    if (number >= 8) high = __funnelshift_l(low, high, 4);
    low = __funnelshift_l(word, low, 4);
  }

  __device__ __forceinline__ Neighbours around(int row, int last_row) const {
    // Below the last row the shift is negative, and only the second term remains.
    const uint32_t shift = 4 * (last_row - row);
    const int nibbles = static_cast<int>(bits_from(uint64_t{high} << 32 | low, shift) |
                                         bits_from(uint64_t{low} << 32, shift + 32));
    return {nibbles & 15, nibbles >> 4 & 15, nibbles >> 8 & 15};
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
    state_ = stream.bytes_at<1>(0);
    other_state_ = stream.bytes_at<1>(1);
    origin_ = 0;
    position_ = 2 * kStateBits;
    extents_ = {};
    is_sound_ = true;
    stage();
  }

  // Fills blocks[0, channels).
  __device__ __forceinline__ void parse_tile(int channels, bool is_first, ParsedBlock* blocks) {
    const ContextTables& contexts = tables_.contexts;
    int previous_diagonals = 0;
    for (int channel = 0; channel < channels; ++channel) {
      const int extent = read_extent(channel);
      const int diagonals = uniform(contexts.diagonal_counts[extent]);
      DiagonalWalk walk(contexts, channel, extent, is_first, blocks[max(channel - 1, 0)].tokens,
                        previous_diagonals);
      const int raw_bits = read_tokens(walk, diagonals, blocks[channel].tokens);
      if (lane_index() == 0) {
        blocks[channel].diagonals = diagonals;
        blocks[channel].raw_position = bits_read();
      }
      position_ += raw_bits;
      stage_if_needed();
      previous_diagonals = leads_row() ? diagonals : 0;
    }
  }

  // In the encoder's first states, within the last byte, and with only zeros left.
  __device__ __forceinline__ bool ended_well() const {
    const int bits = bits_read();
    const uint32_t rest = stream_.bytes_at<1>(bits >> 3) >> (bits & 7);
    return is_sound_ && (state_ | other_state_ | rest) == 0 && (bits + 7) >> 3 == stream_.length;
  }

 private:
  // Up to this position a window lies in the staged words. Every step leaves the parser there.
  static constexpr int kLastPosition = 32 * (kStagedWords - 1) - kWindowBits;

  // Both halves of the warp follow the rows, but only the first stores tokens and has contexts.
  static __device__ __forceinline__ bool leads_row() { return lane_index() < kTile; }

  __device__ __forceinline__ int bits_read() const { return 8 * origin_ + position_; }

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

  // Votes, like uniform(), show the compiler that no lane goes its own way.
  __device__ __forceinline__ void stage_if_needed() {
    if (__any_sync(kWholeWarp, position_ > kLastPosition)) stage();
  }

  __device__ __forceinline__ uint64_t window() const {
    const uint32_t* word = words_ + (position_ >> 5);
    return __funnelshift_r(word[0], word[1], position_) |
           static_cast<uint64_t>(__funnelshift_r(word[1], word[2], position_)) << 32;
  }

  // The address in shared memory of a distribution's transitions.
  __device__ __forceinline__ uint32_t table_for(int distribution) const {
    return shared_address(tables_.transitions) + distribution * kStates * int{sizeof(Transition)};
  }
  static __device__ __forceinline__ Transition look_up(uint32_t table, uint32_t state) {
    return {load_shared(table + state * int{sizeof(Transition)})};
  }

  __device__ __forceinline__ int read_token(uint32_t table) {
    const Transition transition = look_up(table, state_);
    const uint32_t bits = static_cast<uint32_t>(window());
    const bool is_escaped = transition.symbol() == kEscape;
    state_ = other_state_;
    other_state_ = transition.next_state(bits);
    position_ += transition.width() + (is_escaped ? kEscapeBits : 0);
    stage_if_needed();
    return is_escaped ? bits >> transition.width() & 15 : transition.symbol();
  }

  // Damage is noted, and parsing goes on.
  __device__ __forceinline__ int read_extent(int channel) {
    const int token = read_token(table_for(extents_.distribution(tables_.contexts, channel)));
    const int extent = min(token, kExtents - 1);
    is_sound_ &= token == extent;
    extents_.record(channel, extent);
    return extent;
  }

  // Returns the number of the block's raw bits. The inner loop leaves only when the fast path loses
  // its bet, so that a diagonal costs one branch.
  __device__ __forceinline__ int read_tokens(DiagonalWalk& walk, int diagonals, uint8_t* tokens) {
    const ContextTables& contexts = tables_.contexts;
    int raw_bits = 0;
    do {
      Diagonal diagonal = {};
      uint8_t* own_token = nullptr;
      bool stores = false, is_lost = false;
      const auto keep = [&](DiagonalTokens found) {
        walk.record(found.around(DiagonalWalk::row(), diagonal.first + diagonal.count - 1));
        if (stores) *own_token = static_cast<uint8_t>(walk.last_token());
      };
      do {
        const int first = first_row(walk.diagonal());
        diagonal = {first, end_row(walk.diagonal()) - first, table_for(walk.distribution())};
        own_token = tokens + walk.place();
        stores = leads_row() && walk.has_entry();
        raw_bits += contexts.raw_width(walk.last_token());  // a diagonal late, off the chain
        DiagonalTokens found;
        is_lost = __any_sync(kWholeWarp, !read_quickly(diagonal, found));
        keep(found);
        walk.advance();
      } while (!is_lost && walk.diagonal() < diagonals);
      if (is_lost) keep(read_carefully(diagonal));
    } while (walk.diagonal() < diagonals);
    return warp_sum(raw_bits + contexts.raw_width(walk.last_token())) / 2;
  }

  // Bets that the diagonal has no escape and fits in one window; if not, the parser stays where it
  // was. A load is in flight for each of the two states, needed or not.
  __device__ __forceinline__ bool read_quickly(const Diagonal& diagonal, DiagonalTokens& tokens) {
    const uint64_t bits = window();
    const uint32_t room = min(kWindowBits, kLastPosition - position_);
    Transition transitions[2] = {look_up(diagonal.table(0), state_),
                                 look_up(diagonal.table(1), other_state_)};
    uint32_t tables[2] = {diagonal.table(2), diagonal.table(3)};
    uint32_t state = state_, other_state = other_state_, claimed = 0;
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      const Transition transition = transitions[i % 2];
      state = other_state;
      other_state = transition.next_state(bits_from(bits, claimed));
      if (i + 2 < kTile) transitions[i % 2] = look_up(tables[i % 2], other_state);
      if (i + 4 < kTile) tables[i % 2] = diagonal.table(i + 4);
      claimed = transition.add_claim(claimed);
      tokens.append(i, transition.fields);
      if (i + 1 == diagonal.count) break;
    }
    if (claimed > room) return false;
    state_ = state, other_state_ = other_state;
    position_ += claimed;
    return true;
  }

  __device__ __forceinline__ DiagonalTokens read_carefully(const Diagonal& diagonal) {
    DiagonalTokens tokens;
#pragma unroll 1
    for (int i = 0; i < diagonal.count; ++i) {
      tokens.append(i, static_cast<uint32_t>(read_token(diagonal.table(i))) << 28);
    }
    return tokens;
  }

  const ParseTables& tables_;
  StagedStream& staged_;
  uint32_t* words_ = nullptr;  // the copy in use
  Stream stream_ = {};
  int origin_ = 0;    // the stream's byte at which `words_` begin
  int position_ = 0;  // in bits from there
  uint32_t state_ = 0, other_state_ = 0;
  ExtentHistory extents_;
  bool is_sound_ = true;
};

}  // namespace tdmer::cuda
