// A queue of symbols and raw bits to a stream's bytes, by one warp and 32 items at a time.
#pragma once

#include "cuda/sparse_contexts.cuh"

namespace tdmer::cuda {

// An item of the queue, which is in the order of the stream. It is a field of up to 17 bits, or a
// symbol that is yet to become one.
struct Item {
  uint32_t word;

  static __device__ __forceinline__ Item field(uint32_t bits, int width) {
    return {bits << 8 | width};
  }
  static __device__ __forceinline__ Item symbol(int distribution, int token) {
    return {1u << 31 | distribution << 8 | token};
  }

  __device__ __forceinline__ bool is_symbol() const { return word >> 31; }
  __device__ __forceinline__ uint32_t bits() const { return word >> 8; }
  __device__ __forceinline__ int width() const { return word & 255; }
  __device__ __forceinline__ int distribution() const { return word >> 8 & 255; }
  __device__ __forceinline__ int token() const { return word & 255; }
};

// An extent, and each entry's token and raw bits.
constexpr int kMaxBlockItems = 1 + 2 * kBlockValues;

struct alignas(16) WriteTables {
  uint8_t frequencies[kDistributions][kTokens];
  uint8_t starts[kDistributions][kTokens];
  uint8_t states[kDistributions * kStates];

  // The whole block must call it.
  __device__ __forceinline__ void load(const Tables& tables, TableCopier& copier) {
    copier.copy(tables.frequencies, frequencies);
    copier.copy(tables.starts, starts);
    const uint32_t* words = reinterpret_cast<const uint32_t*>(tables.encoder_states);
    for (int i = threadIdx.x; i < kDistributions * kStates / 4; i += blockDim.x) {
      reinterpret_cast<uint32_t*>(states)[i] = words[i];
    }
  }
};

// Turns the symbols into fields, and returns the two states in which the decoder starts. tANS runs
// backwards. Each lane prepares its own symbol, and all of them follow the chain.
__device__ __forceinline__ uint32_t code_symbols(const WriteTables& tables, Item* queue,
                                                 int count) {
  const int lane = lane_index();
  uint32_t state = 0, other_state = 0;
  for (int first = (count - 1) / kWarpSize * kWarpSize; first >= 0; first -= kWarpSize) {
    const Item item = first + lane < count ? queue[first + lane] : Item{0};
    // The low half plus a state is 256 times the width to emit. The high half locates the symbol's
    // states, kStates too high so that it is never negative.
    uint32_t recipe = 0;
    bool is_escaped = false;
    if (item.is_symbol()) {
      const int used = item.distribution();
      is_escaped = item.token() == kEscape || tables.frequencies[used][item.token()] == 0;
      const int symbol = is_escaped ? kEscape : item.token();
      const int frequency = tables.frequencies[used][symbol];
      const int most_bits = kStateBits - (31 - __clz(frequency));
      recipe = ((used + 1) * kStates + tables.starts[used][symbol] - frequency) << 16 |
               ((most_bits + 1) * kStates - (frequency << most_bits));
    }
    const auto width_of = [](uint32_t steps, uint32_t from) {
      return static_cast<int>((steps & 0xffff) + from) >> kStateBits;
    };

    uint32_t own_state = 0;
    for (unsigned pending = __ballot_sync(kWholeWarp, item.is_symbol()); pending;) {
      const int turn = 31 - __clz(static_cast<int>(pending));
      pending ^= 1u << turn;
      const uint32_t steps = __shfl_sync(kWholeWarp, recipe, turn);
      if (lane == turn) own_state = state;
      const uint32_t kept = (kStates + state) >> width_of(steps, state);
      state = other_state;
      other_state = tables.states[(steps >> 16) + kept - kStates];
    }
    if (item.is_symbol()) {
      const int width = width_of(recipe, own_state);
      const uint32_t bits = own_state & ((1u << width) - 1);
      queue[first + lane] = is_escaped
                                ? Item::field(bits | item.token() << width, width + kEscapeBits)
                                : Item::field(bits, width);
    }
  }
  return other_state | state << kStateBits;
}

// Writes the states and the fields, and returns the number of bytes. A lane reads the items that it
// coded. Fields that start in one word are merged by a segmented scan, and the lane that fills the
// word stores it.
__device__ __forceinline__ int pack_fields(uint32_t states, const Item* queue, int count,
                                           uint8_t* slot) {
  const int lane = lane_index();
  int position = 2 * kStateBits;
  uint32_t unfinished = states;  // the word in which `position` lies
  for (int first = 0; first < count; first += kWarpSize) {
    const Item item = first + lane < count ? queue[first + lane] : Item{0};
    const int end = position + warp_prefix_sum(item.width()), start = end - item.width();
    const uint64_t shifted = static_cast<uint64_t>(item.bits()) << (start & 31);
    const uint32_t overhang = static_cast<uint32_t>(shifted >> 32);
    const uint32_t inherited = __shfl_sync(kWholeWarp, overhang, lane - 1);
    uint32_t word = static_cast<uint32_t>(shifted) | (lane > 0 ? inherited : unfinished);

    const bool fills = end >> 5 > start >> 5;
    const unsigned earlier_fills = __ballot_sync(kWholeWarp, fills) & ((1u << lane) - 1);
    const int word_first_lane = 32 - __clz(static_cast<int>(earlier_fills));
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      word |= __shfl_sync(kWholeWarp, word, max(lane - distance, word_first_lane));
    }
    if (fills) {
#pragma unroll
      for (int i = 0; i < 4; ++i) slot[(start >> 5) * 4 + i] = static_cast<uint8_t>(word >> 8 * i);
    }
    unfinished = __shfl_sync(kWholeWarp, fills ? overhang : word, kWarpSize - 1);
    position = __shfl_sync(kWholeWarp, end, kWarpSize - 1);
  }
  const int length = (position + 7) >> 3, byte = (position >> 5) * 4 + lane;
  if (byte < length) slot[byte] = static_cast<uint8_t>(unfinished >> 8 * lane);
  return length;
}

}  // namespace tdmer::cuda
