// Reads a SparseTucker block's tokens. Each diagonal has its own code, without loops: its tokens go
// straight into vector lanes, from which the next diagonal's scores are computed at once.
#pragma once

#include "cpu/sparse_blocks.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

// Every distribution gives the escape one state, and so the last.
constexpr uint32_t kEscapeState = kStates - 1;

constexpr int entries_before(int diagonal) {
  const int rest = kDiagonals - diagonal;
  return diagonal < kTile ? diagonal * (diagonal + 1) / 2 : kBlockValues - rest * (rest + 1) / 2;
}

struct Reader {
  static constexpr int kPeekBits = 57;

  const uint8_t* bytes;
  uint64_t position;   // in bits
  uint64_t states[2];  // the next token's first

  TDMER_INLINE uint64_t peek() const {
    return load<uint64_t>(bytes + position / 8) >> position % 8;
  }

  TDMER_INLINE uint32_t read(uint32_t count) {
    const uint32_t bits = low_bits(peek(), count);
    position += count;
    return bits;
  }

  bool ends_at(uint64_t length) const {
    return (states[0] | states[1] | low_bits(peek(), 8)) == 0 && (position + 7) / 8 == length;
  }
};

TDMER_INLINE uint32_t read_token(const Tables& tables, Reader& reader, int distribution) {
  const uint32_t entry = tables.wide_transitions[distribution * kStates + reader.states[0]];
  reader.states[0] = reader.states[1];
  reader.states[1] = (entry >> 16) + reader.read(entry & 0xff);
  const uint8_t symbol = entry >> 8;
  return symbol == kEscape ? reader.read(kEscapeBits) : symbol;
}

// Half of a diagonal's lanes.
constexpr int kHalf = kTile / 2;
typedef uint16_t Lanes __attribute__((vector_size(2 * kHalf)));
typedef uint8_t PackedLanes __attribute__((vector_size(kTile)));

// Each lane gets the one kBy before it.
template <int kBy>
TDMER_INLINE Lanes shifted(Lanes before, Lanes lanes) {
#if defined(TDMER_SSE2)
  return (Lanes)(_mm_srli_si128((__m128i)before, 16 - 2 * kBy) |
                 _mm_slli_si128((__m128i)lanes, 2 * kBy));
#else
  return shuffle<8 - kBy, 9 - kBy, 10 - kBy, 11 - kBy, 12 - kBy, 13 - kBy, 14 - kBy, 15 - kBy>(
      before, lanes);
#endif
}

// Keeps the compiler from reordering a sum across this point.
TDMER_INLINE void keep_apart([[maybe_unused]] Lanes& sum) {
#if defined(__SSE2__)
  asm("" : "+x"(sum));
#endif
}

struct Move {
  uint64_t bits, base;
};

// Looks a state up in a distribution's `wide_transitions`. Its symbol goes to a lane's high byte.
template <int kLane>
TDMER_INLINE Move look_up(const uint32_t* transitions, uint64_t state, Lanes& lanes) {
#if defined(TDMER_AVX2) || defined(TDMER_AVX512)
  // Compilers spend three more instructions, on the address and on a general register.
  Move move;
  asm("movzbl (%3,%4,4), %k0; movzwl 2(%3,%4,4), %k1; vpinsrw %5, (%3,%4,4), %2, %2"
      : "=&r"(move.bits), "=&r"(move.base), "+x"(lanes)
      : "r"(transitions), "r"(state), "i"(kLane));
  return move;
#else
  const uint32_t entry = transitions[state];
  lanes[kLane] = entry;
  return {entry & 0xff, entry >> 16};
#endif
}

TDMER_INLINE Lanes load_lanes(const uint8_t* tokens) {
#if defined(TDMER_AVX2) || defined(TDMER_AVX512)
  return (Lanes)_mm_cvtepu8_epi16(_mm_cvtsi64_si128(load<int64_t>(tokens)));
#else
  typedef uint8_t HalfBytes __attribute__((vector_size(kHalf)));
  return __builtin_convertvector(load<HalfBytes>(tokens), Lanes);
#endif
}

// The lanes from kFirst on, as bytes, and then zeros.
template <int kFirst>
TDMER_INLINE PackedLanes pack_lanes(const Lanes (&halves)[2]) {
#if defined(TDMER_SSE2) || defined(TDMER_AVX2) || defined(TDMER_AVX512)
  const __m128i packed = _mm_packus_epi16((__m128i)halves[0], (__m128i)halves[1]);
  return (PackedLanes)(kFirst ? _mm_srli_si128(packed, kFirst) : packed);
#else
  PackedLanes packed{};
  for (int lane = kFirst; lane < kTile; ++lane) {
    packed[lane - kFirst] = halves[lane / kHalf][lane % kHalf];
  }
  return packed;
#endif
}

// A block's tokens in the stream's order, and zeros past its extent.
struct Tokens {
  alignas(32) uint8_t at[kBlockValues + kTile];
};

struct BlockReader {
  alignas(16) uint16_t scores[kTile];  // of the next diagonal, without their fractions
  Lanes last[2];                       // the tokens of the diagonal just read
  Reader reader;
  int diagonals, shorter_diagonals;
  BlockReader* shorter;  // of those that are read side by side
  const int16_t* priors;
  uint8_t* tokens;
  const uint8_t* previous_channel;

  TDMER_INLINE void start(const Tables& tables, int kind, int extent, bool is_first, Tokens& own,
                          const Tokens& previous) {
    diagonals = tables.diagonal_counts[extent];
    priors = tables.priors[kind][extent];
    tokens = own.at;
    previous_channel = previous.at;
    TDMER_UNROLL
    for (int i = 0; i < kBlockValues; i += sizeof(Ints)) store(tokens + i, Ints{});
    last[0] = last[1] = Lanes{};
    const auto& weights = tables.weights[kind][0];
    const int mean_score = priors[is_first ? kFirstMean : 0] + weights[kConstant][0] +
                           weights[kChannel][0] * previous_channel[0];
    scores[0] = mean_score >> kScoreShift;
  }
};

typedef int16_t Weights[kWeights][kTile];

// Scores diagonal kNext, given the tokens of the one before it.
template <int kNext>
TDMER_INLINE void score_diagonal(const Weights& weights, BlockReader& block,
                                 const Lanes (&near)[2]) {
  const Lanes far[2] = {block.last[0], block.last[1]};
  const uint8_t* const other = block.previous_channel + entries_before(kNext) - first_lane(kNext);
  const uint16_t prior = block.priors[kNext];
  constexpr int kFirstHalf = first_lane(kNext) / kHalf, kLastHalf = (end_lane(kNext) - 1) / kHalf;
  TDMER_UNROLL
  for (int half = kFirstHalf; half <= kLastHalf; ++half) {
    const auto weight = [&](Weight which) { return load<Lanes>(weights[which] + half * kHalf); };
    const Lanes near_before = half ? near[0] : Lanes{}, far_before = half ? far[0] : Lanes{};
    Lanes sum = weight(kConstant) + prior + weight(kChannel) * load_lanes(other + half * kHalf);
    sum += weight(kCorner) * shifted<1>(far_before, far[half]);
    sum += weight(kFar) * (far[half] + shifted<2>(far_before, far[half]));
    keep_apart(sum);  // only the last term waits for this diagonal
    sum += weight(kNear) * (near[half] + shifted<1>(near_before, near[half]));
    store(block.scores + half * kHalf, Lanes(sum >> kScoreShift));
  }
  block.last[0] = near[0];
  if (kNext > kHalf) block.last[1] = near[1];
}

// Reads the tokens from kLane up to kEnd, each into the high byte of its lane.
template <int kFirst, int kEnd, int kLane = kFirst>
TDMER_INLINE void read_lanes(const Tables& tables, const uint16_t* scores, Reader& reader,
                             uint64_t word, Lanes& low, Lanes& high) {
  if constexpr (kLane < kEnd) {
    if ((kLane - kFirst) % (Reader::kPeekBits / kStateBits) == 0) word = reader.peek();
    const uint64_t state = reader.states[0];
    Lanes half = kLane < kHalf ? low : high;
    const Move move = look_up<kLane % kHalf>(
        tables.wide_transitions + tables.distribution_starts[scores[kLane]], state, half);
    reader.states[0] = reader.states[1];
    reader.states[1] = move.base + low_bits(word, move.bits);
    reader.position += move.bits;
    word >>= move.bits;
    if (__builtin_expect(state == kEscapeState, 0)) {
      half[kLane % kHalf] = reader.read(kEscapeBits) << 8;
      word = reader.peek();
    }
    if constexpr (kLane < kHalf) low = half;
    if constexpr (kLane >= kHalf) high = half;
    read_lanes<kFirst, kEnd, kLane + 1>(tables, scores, reader, word, low, high);
  }
}

template <int kDiagonal>
TDMER_INLINE void read_diagonal(const Tables& tables, const Weights* weights, BlockReader& block) {
  constexpr int kFirst = first_lane(kDiagonal);
  Reader reader = block.reader;  // in registers
  Lanes low{}, high{};
  read_lanes<kFirst, end_lane(kDiagonal)>(tables, block.scores, reader, 0, low, high);
  asm("" : "+r"(reader.states[0]));  // lest the stores be merged into one of a vector
  block.reader.position = reader.position;
  block.reader.states[0] = reader.states[0];
  block.reader.states[1] = reader.states[1];
  const Lanes halves[2] = {low >> 8, high >> 8};
  if constexpr (kDiagonal + 1 < kDiagonals) {
    score_diagonal<kDiagonal + 1>(weights[kDiagonal + 1], block, halves);
  }
  store(block.tokens + entries_before(kDiagonal), pack_lanes<kFirst>(halves));
}

template <int kDiagonal>
TDMER_INLINE void read_diagonals(const Tables& tables, const Weights* weights, BlockReader* first) {
  for (BlockReader* block = first;; block = block->shorter) {
    read_diagonal<kDiagonal>(tables, weights, *block);
    if (block->shorter_diagonals <= kDiagonal) break;
  }
  if constexpr (kDiagonal + 1 < kDiagonals) {
    if (first->diagonals > kDiagonal + 1) read_diagonals<kDiagonal + 1>(tables, weights, first);
  }
}

// The blocks take turns by diagonal.
__attribute__((noinline)) void read_tokens(const Tables& tables, const Weights* weights,
                                           BlockReader* longest) {
  read_diagonals<0>(tables, weights, longest);
}

}  // namespace
}  // namespace tdmer::cpu::TDMER_ISA
