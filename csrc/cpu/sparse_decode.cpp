// SparseTucker streams to pixels. A block's non-zero entries go straight into the first product.
#include "cpu/simd_pairs.h"
#include "cpu/sparse_blocks.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

// A reader that has run past the end is stopped after the block, so it needs this much room.
constexpr int kOverrunBytes = kMaxBlockBytes + 16;

struct Buffers {
  TokenPlane* tokens;   // no tokens at all, then each channel's
  uint16_t* non_zeros;  // places in the block's TokenPlane
  float* rows;          // the core times the horizontal cosines
  float* planes;        // [channel][row][column], before the colour product
  uint8_t* stream;      // last, so that a sanitizer sees a read past it

  Buffers(const Shape& shape, Scratch& scratch)
      : tokens(scratch.take<TokenPlane>(1 + kGroupChannels)),
        non_zeros(scratch.take<uint16_t>(kBlockValues + 1)),
        rows(scratch.take<float>(kBlockValues)),
        planes(scratch.take<float>(kGroupChannels * kBlockValues)),
        stream(scratch.take<uint8_t>(Strip(shape, 0).capacity() + kOverrunBytes)) {}
};

// The count is the low byte of `count`.
TDMER_INLINE uint32_t low_bits(uint64_t word, uint32_t count) {
#if defined(__BMI2__)
  return _bzhi_u32(word, count);
#else
  return static_cast<uint32_t>(word) & ((1u << (count & 31)) - 1);
#endif
}

struct Reader {
  const uint8_t* bytes;
  uint64_t position;  // in bits
  uint32_t state, other_state;

  // At least 57 bits.
  TDMER_INLINE uint64_t peek() const {
    return load<uint64_t>(bytes + position / 8) >> position % 8;
  }

  TDMER_INLINE uint32_t read(uint32_t count) {
    const uint32_t bits = low_bits(peek(), count);
    position += count;
    return bits;
  }
};

// Up to four tokens, of at most 12 bits each, from one load.
class Burst {
 public:
  static constexpr int kTokens = 4;

  TDMER_INLINE explicit Burst(Reader& reader) : reader_(reader), word_(reader.peek()) {}
  TDMER_INLINE ~Burst() { reader_.position += static_cast<uint8_t>(taken_); }

  TDMER_INLINE uint32_t token(const Tables& tables, uint32_t distribution_start) {
    const uint32_t entry = tables.wide_transitions[distribution_start + reader_.state];
    reader_.state = reader_.other_state;
    reader_.other_state = (entry >> 16) + take(entry);
    const uint8_t symbol = entry >> 8;
    return __builtin_expect(symbol == kEscape, 0) ? take(kEscapeBits) : symbol;
  }

 private:
  TDMER_INLINE uint32_t take(uint32_t count) {
    const uint32_t bits = low_bits(word_, count);
    word_ >>= count & 63;
    taken_ += count;
    return bits;
  }

  Reader& reader_;
  uint64_t word_;
  uint32_t taken_ = 0;  // in its low byte
};

// Appends the places of the non-zeros.
TDMER_INLINE void read_diagonal(const Tables& tables, const int16_t (&weights)[kWeights][kTile],
                                int16_t prior, int diagonal, Reader& reader, TokenPlane& own,
                                const TokenPlane& previous_channel, uint16_t*& non_zeros) {
  alignas(32) int16_t scores[kTile];
  start_scores(weights, prior, own, previous_channel, diagonal, scores);
  asm("" : "+m"(scores), "+m"(own));  // loads are cheaper than lane extractions and spills
  const uint16_t* const last = reinterpret_cast<const uint16_t*>(own.row(diagonal - 1));
  const int64_t end = end_lane(diagonal);
#pragma GCC unroll 3
  for (int64_t first = first_lane(diagonal); first < end; first += Burst::kTokens) {
    Burst burst(reader);
    TDMER_UNROLL
    for (int64_t i = 0; i < Burst::kTokens; ++i) {
      const int64_t lane = first + i;
      if (lane >= end) break;
      const uint32_t near = last[lane - 1] + last[lane];
      const uint32_t token =
          burst.token(tables, distribution_start(tables, scores[lane], weights[kNear][lane], near));
      own.row(diagonal)[lane] = token;
      *non_zeros = diagonal * TokenPlane::kStride + lane;
      non_zeros += token != 0;
    }
  }
}

// Returns the number of non-zeros.
__attribute__((noinline)) int read_tokens(const Tables& tables, Reader& shared_reader, int kind,
                                          int extent, bool is_first, TokenPlane& own,
                                          const TokenPlane& previous_channel, uint16_t* non_zeros) {
  constexpr int kShortDiagonals = 12;  // unrolled, since a loop's overhead would dominate them
  const auto& weights = tables.weights[kind];
  const int16_t* const priors = tables.priors[kind][extent];
  const int diagonals = tables.diagonal_counts[extent];
  own.start(diagonals);
  Reader reader = shared_reader;  // in registers
  uint16_t* next = non_zeros;
  TDMER_UNROLL
  for (int d = 0; d < kShortDiagonals; ++d) {
    if (d >= diagonals) break;
    const int16_t prior = priors[d == 0 && is_first ? kFirstMean : d];
    read_diagonal(tables, weights[d], prior, d, reader, own, previous_channel, next);
  }
  for (int d = kShortDiagonals; d < diagonals; ++d) {
    read_diagonal(tables, weights[d], priors[d], d, reader, own, previous_channel, next);
  }
  shared_reader = reader;
  return next - non_zeros;
}

// plane = cosines^T rows. A row and its mirror image share all products.
TDMER_INLINE void expand_rows(const Tables& tables, const float* rows, int count, float* plane) {
  constexpr int kAtOnce = 4;
  for (int x = 0; x < kTile; x += kLanes) {
    for (int top = 0; top < kTile / 2; top += kAtOnce) {
      Floats even[kAtOnce] = {}, odd[kAtOnce] = {};
      for (int v = 0; v < count; v += 2) {
        const Floats first = load<Floats>(rows + v * kTile + x);
        const Floats second = load<Floats>(rows + (v + 1) * kTile + x);
        TDMER_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          even[i] += tables.cosines[v][top + i] * first;
          odd[i] += tables.cosines[v + 1][top + i] * second;
        }
      }
      TDMER_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        store(plane + (top + i) * kTile + x, even[i] + odd[i]);
        store(plane + (kTile - 1 - top - i) * kTile + x, even[i] - odd[i]);
      }
    }
  }
}

template <int kChannels>
void write_tile(const Tables& tables, const Shape& shape, Corner corner, const float* planes,
                uint8_t* pixels) {
  const float step = static_cast<float>(kStepScale) / shape.inverse_step;
  const int height = min<int>(kTile, shape.height - corner.top);
  const int width = min<int>(kTile, shape.width - corner.left);
  for (int c = 0; c < kChannels; ++c) {
    Floats shares[kChannels];
    for (int k = 0; k < kChannels; ++k)
      shares[k] = splat(step * tables.colours[kChannels - 1][k][c]);
    alignas(64) uint8_t tile[kBlockValues];
    for (int first = 0; first < kBlockValues; first += kRunPixels) {
      Ints run[kRunVectors];
      TDMER_UNROLL
      for (int v = 0; v < kRunVectors; ++v) {
        Floats sum = splat(128);
        TDMER_UNROLL
        for (int k = 0; k < kChannels; ++k) {
          sum += shares[k] * load<Floats>(planes + k * kBlockValues + first + v * kLanes);
        }
        run[v] = round_to_ints(sum);
      }
      store_run(tile + first, run);
    }
    const int64_t stride = shape.width;
    uint8_t* const to = pixels + (c * shape.height + corner.top) * stride + corner.left;
    if (width == kTile) {
      for (int y = 0; y < height; ++y) memcpy(to + y * stride, tile + y * kTile, kTile);
    } else {
      for (int y = 0; y < height; ++y) memcpy(to + y * stride, tile + y * kTile, width);
    }
  }
}

// Returns whether the stream in `buffers` is sound. `levels` may be null, and starts as zeros.
template <bool kWantsLevels>
bool decode_strip(const Tables& tables, const Shape& shape, const Strip strip, int64_t length,
                  const Buffers buffers, uint8_t* pixels, int32_t* levels) {
  Reader reader{buffers.stream, 2 * kStateBits, buffers.stream[0], buffers.stream[1]};
  const int64_t padded_height = tiles_along(shape.height) * kTile;
  const int64_t padded_width = tiles_along(shape.width) * kTile;
  int32_t means[kGroupChannels] = {};
  int extents[kGroupChannels] = {kNoExtent, kNoExtent, kNoExtent, kNoExtent};

  for (int tile = 0; tile < strip.tiles; ++tile) {
    const Corner corner = strip.corner(tile);
    for (int c = 0; c < strip.channels; ++c) {
      const int kind = channel_class(c);
      const int used = tables.extent_distribution[kind][extents[c]][c ? extents[c - 1] : kNoExtent];
      extents[c] = Burst(reader).token(tables, used * kStates);
      if (extents[c] == kNoExtent) return false;
      TokenPlane& own = buffers.tokens[1 + c];
      const int count = read_tokens(tables, reader, kind, extents[c], tile == 0, own,
                                    buffers.tokens[c], buffers.non_zeros);

      float* const rows = buffers.rows;
      int32_t* block = nullptr;
      if constexpr (kWantsLevels) {
        block = levels + ((strip.first_channel + c) * padded_height + corner.top) * padded_width +
                corner.left;
      }
      const auto read_level = [&](uint32_t token, float* value) __attribute__((always_inline)) {
        const uint32_t code = tables.token_codes[token];
        const uint32_t raw = reader.read((code >> 16) + 1);
        const int32_t magnitude = (code & 0xffff) + (raw >> 1);
        const float size = magnitude;
        store(value, load<uint32_t>(&size) | raw << 31);
        return raw & 1 ? -magnitude : magnitude;
      };
      float value;
      const bool mean_moves = own.row(0)[0] != 0;
      if (mean_moves) means[c] += read_level(own.row(0)[0], &value);
      if constexpr (kWantsLevels) block[0] = means[c];

      TDMER_UNROLL
      for (int i = 0; i < kBlockValues; i += kLanes) {
        store(rows + i, splat(i < kTile ? means[c] * tables.cosines[0][0] : 0));
      }
      for (int i = mean_moves; i < count; ++i) {
        const uint32_t place = buffers.non_zeros[i], v = place % TokenPlane::kStride;
        const uint32_t u = place / TokenPlane::kStride - v;
        const int32_t level = read_level(own.row(0)[place], &value);
        if constexpr (kWantsLevels) block[v * padded_width + u] = level;
        TDMER_UNROLL
        for (int x = 0; x < kTile; x += kLanes) {
          float* const to = rows + v * kTile + x;
          store(to, load<Floats>(to) + value * load<Floats>(tables.cosines[u] + x));
        }
      }
      if (reader.position > 8 * static_cast<uint64_t>(length)) return false;
      expand_rows(tables, rows, min(kTile, tables.diagonal_counts[extents[c]]),
                  buffers.planes + c * kBlockValues);
    }
    constexpr decltype(&write_tile<1>) kWriters[kGroupChannels] = {write_tile<1>, write_tile<2>,
                                                                   write_tile<3>, write_tile<4>};
    kWriters[strip.channels - 1](tables, shape, corner, buffers.planes,
                                 pixels + strip.first_channel * shape.height * shape.width);
  }
  const bool is_spent = (reader.state | reader.other_state | low_bits(reader.peek(), 8)) == 0;
  return is_spent && (reader.position + 7) / 8 == static_cast<uint64_t>(length);
}

}  // namespace

int64_t sparse_decode_scratch_bytes(const Shape& shape) {
  Scratch scratch;
  Buffers(shape, scratch);
  return scratch.used();
}

bool decode_streams(const Tables& tables, const Shape& shape, const uint8_t* code, int64_t size,
                    Rows wanted, uint8_t* pixels, int32_t* levels, void* memory) {
  Scratch scratch(memory);
  const Buffers buffers(shape, scratch);
  for (int plane = 0; plane <= kGroupChannels; ++plane) buffers.tokens[plane].reset();

  const int streams = stream_count(shape);
  int64_t first = kLengthBytes * (streams - 1);
  if (first > size) return false;
  for (int stream = 0; stream < streams; ++stream) {
    int64_t length = size - first;
    if (stream + 1 < streams) {
      const uint8_t* const digits = code + kLengthBytes * stream;
      length = digits[0] | digits[1] << 8 | digits[2] << 16;
    }
    const Strip strip(shape, stream);
    if (length < 2 || length > size - first || length > strip.capacity()) return false;
    if (strip.top < wanted.end && strip.top + kStripHeight > wanted.first) {
      memcpy(buffers.stream, code + first, length);
      memset(buffers.stream + length, 0, kOverrunBytes);
      const auto decode = levels ? decode_strip<true> : decode_strip<false>;
      if (!decode(tables, shape, strip, length, buffers, pixels, levels)) return false;
    }
    first += length;
  }
  return true;
}

void sparse_decode(const SparseDecodeParams& params, int64_t image, void* scratch) {
  const Shape& shape = params.shape;
  const int64_t start = params.starts[image], stop = params.stops[image];
  const int64_t padded =
      shape.channels * tiles_along(shape.height) * tiles_along(shape.width) * kBlockValues;
  const bool is_sound =
      0 <= start && start <= stop && stop <= params.data_bytes &&
      decode_streams(*params.tables, shape, params.data + start, stop - start,
                     {0, static_cast<int>(shape.height)},
                     params.images + image * image_bytes(shape),
                     params.levels ? params.levels + image * padded : nullptr, scratch);
  if (!is_sound) params.damaged[image] = 1;
}

}  // namespace tdmer::cpu::TDMER_ISA
