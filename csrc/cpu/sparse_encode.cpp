// Pixels to SparseTucker streams, in integers throughout, so every backend writes the same bytes.
#include "cpu/sparse_blocks.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

using Block = int32_t[kTile][kTile];

// An extent or an entry, in the order of the stream.
struct Symbol {
  int32_t level;
  uint8_t distribution, token;
  uint16_t bits;  // the coder's output, then its width << 12
};

// An entry's magnitude, rounded to nearest [0] and one lower [1].
struct Candidates {
  int32_t level;  // the nearest, with its sign
  int16_t error[2];
  uint8_t token[2];
};

struct Buffers {
  Symbol* symbols;
  TokenPlane* tokens;  // no tokens at all, then two planes in turn

  Buffers(const Shape& shape, Scratch& scratch)
      : symbols(scratch.take<Symbol>(Strip(shape, 0).tiles * kGroupChannels * (kBlockValues + 1))),
        tokens(scratch.take<TokenPlane>(3)) {}
};

template <class T>
TDMER_INLINE T round_off(T value, int bits) {
  return (value + (1 << (bits - 1))) >> bits;
}

constexpr int32_t absolute(int32_t value) { return value < 0 ? -value : value; }
constexpr int32_t with_sign_of(int32_t other, int32_t size) { return other < 0 ? -size : size; }

TDMER_INLINE int token_of(const Tables& tables, int32_t magnitude) {
  int token = min(magnitude, 6);  // the first tokens are their magnitudes
  if (magnitude <= 6) return token;
  while (token + 1 < kTokens && magnitude >= (tables.token_codes[token + 1] & 0xffff)) ++token;
  return token;
}

// out = (cosines in)^T
void transform_columns(const Tables& tables, const Block& in, Block& out) {
  for (int v = 0; v < kTile; ++v) {
    Ints sums[kRowVectors] = {};
    for (int y = 0; y < kTile; ++y) {
      TDMER_UNROLL
      for (int i = 0; i < kRowVectors; ++i) {
        sums[i] += tables.fixed_cosines[v][y] * load<Ints>(in[y] + i * kLanes);
      }
    }
    int32_t row[kTile];
    for (int i = 0; i < kRowVectors; ++i) store(row + i * kLanes, round_off(sums[i], kCosineBits));
    for (int x = 0; x < kTile; ++x) out[x][v] = row[x];
  }
}

// Past the image, its last row and column repeat.
void read_tile(const Images& images, const Shape& shape, int64_t image, const Strip& strip,
               Corner corner, Block* tile) {
  for (int c = 0; c < strip.channels; ++c) {
    const uint8_t* const plane = images.data + image * images.image_stride +
                                 (strip.first_channel + c) * images.channel_stride;
    for (int y = 0; y < kTile; ++y) {
      const uint8_t* const row =
          plane + min<int64_t>(corner.top + y, shape.height - 1) * images.row_stride;
      for (int x = 0; x < kTile; ++x) {
        tile[c][y][x] =
            row[min<int64_t>(corner.left + x, shape.width - 1) * images.column_stride] - 128;
      }
    }
  }
}

// One channel of the core, in units of 2^-kFractionBits steps.
void transform(const Tables& tables, const Block* tile, int channels, int channel,
               int32_t inverse_step, Block& core) {
  Block turned;
  for (int y = 0; y < kTile; ++y) {
    for (int x = 0; x < kTile; x += kLanes) {
      Ints sum{};
      for (int c = 0; c < channels; ++c) {
        sum += tables.fixed_colours[channels - 1][channel][c] * load<Ints>(tile[c][y] + x);
      }
      store(core[y] + x, round_off(sum, kCosineBits - kWorkingBits));
    }
  }
  transform_columns(tables, core, turned);
  transform_columns(tables, turned, core);
  for (auto& row : core) {
    for (int32_t& x : row) x = with_sign_of(x, round_off(absolute(x) * inverse_step, kStepShift));
  }
}

// Chooses a block's extent, and which of its entries to round down.
class Rounder {
 public:
  Rounder(const Tables& tables, const Block& core, int kind, bool is_first, TokenPlane& own,
          const TokenPlane& previous_channel)
      : tables_(tables), kind_(kind), is_first_(is_first), own_(own), other_(previous_channel) {
    dropped_[kDiagonals] = 0;
    for (int diagonal = kDiagonals - 1; diagonal >= 0; --diagonal) {
      dropped_[diagonal] = dropped_[diagonal + 1];
      for (int lane = first_lane(diagonal); lane < end_lane(diagonal); ++lane) {
        const int32_t entry = core[lane][diagonal - lane], exact = absolute(entry);
        const int32_t nearest = round_off(exact, kFractionBits);
        Candidates& candidates = candidates_[diagonal][lane];
        candidates.level = with_sign_of(entry, nearest);
        for (int down = 0; down < 2; ++down) {
          const int32_t level = diagonal ? max(nearest - down, 0) : nearest;
          const int32_t error = exact - (level << kFractionBits);
          candidates.error[down] = error * error;
          candidates.token[down] = token_of(tables, level);
        }
        dropped_[diagonal] += min(exact, kLargestDropped) * min(exact, kLargestDropped);
      }
    }
  }

  // The cheapest, and the smallest of equals. Only an extent that cannot win is left untried.
  int choose_extent(const int16_t* extent_prices) {
    int best = 0;
    int32_t best_price = INT32_MAX;
    for (int extent = kExtents - 1; extent >= 0; --extent) {
      const int32_t least = extent_prices[extent] + dropped_[tables_.diagonal_counts[extent]];
      if (least > best_price) continue;
      const int32_t price = least + round(extent, [](int, int, int32_t) {});
      if (price <= best_price) best = extent, best_price = price;
    }
    return best;
  }

  // Calls emit(distribution, token, level) for each coded entry, and returns their price.
  template <class Emit>
  TDMER_INLINE int32_t round(int extent, Emit emit) {
    const int diagonals = tables_.diagonal_counts[extent];
    const int16_t* const priors = tables_.priors[kind_][extent];
    int32_t total = 0;
    own_.start(diagonals);
    for (int diagonal = 0; diagonal < diagonals; ++diagonal) {
      alignas(32) int16_t scores[kTile];
      const int16_t prior = priors[diagonal == 0 && is_first_ ? kFirstMean : diagonal];
      const auto& weights = tables_.weights[kind_][diagonal];
      start_scores(weights, prior, own_, other_, diagonal, scores);
      int16_t *const row = own_.row(diagonal), *const last = own_.row(diagonal - 1);
      for (int lane = first_lane(diagonal); lane < end_lane(diagonal); ++lane) {
        const Candidates& choice = candidates_[diagonal][lane];
        const int used = distribution_start(tables_, scores[lane], weights[kNear][lane],
                                            last[lane - 1] + last[lane]) /
                         kStates;
        const int32_t nearest = choice.error[0] + tables_.prices[used][choice.token[0]];
        const int32_t lower = choice.error[1] + tables_.prices[used][choice.token[1]];
        const int down = lower < nearest;
        total += min(lower, nearest);
        row[lane] = choice.token[down];
        emit(used, choice.token[down], choice.level - with_sign_of(choice.level, down));
      }
    }
    return total;
  }

 private:
  const Tables& tables_;
  const int kind_;
  const bool is_first_;
  TokenPlane& own_;
  const TokenPlane& other_;
  Candidates candidates_[kDiagonals][kTile];
  int32_t dropped_[kDiagonals + 1];  // the price of leaving out the diagonals from this one on
};

// Returns the end of the strip's symbols.
Symbol* choose_symbols(const SparseEncodeParams& params, int64_t image, const Strip& strip,
                       const Buffers& buffers) {
  const Tables& tables = *params.tables;
  Symbol* next = buffers.symbols;
  const auto emit = [&](int used, int token, int32_t level) {
    *next++ = {level, static_cast<uint8_t>(used), static_cast<uint8_t>(token), 0};
  };
  int32_t means[kGroupChannels] = {};
  int extents[kGroupChannels] = {kNoExtent, kNoExtent, kNoExtent, kNoExtent};
  for (int tile = 0; tile < strip.tiles; ++tile) {
    Block pixels[kGroupChannels], core;
    read_tile(params.images, params.shape, image, strip, strip.corner(tile), pixels);
    for (int c = 0; c < strip.channels; ++c) {
      transform(tables, pixels, strip.channels, c, params.shape.inverse_step, core);
      const int32_t mean = with_sign_of(core[0][0], round_off(absolute(core[0][0]), kFractionBits));
      core[0][0] = (mean - means[c]) * (1 << kFractionBits);
      means[c] = mean;

      const int kind = channel_class(c);
      const int used = tables.extent_distribution[kind][extents[c]][c ? extents[c - 1] : kNoExtent];
      Rounder rounder(tables, core, kind, tile == 0, buffers.tokens[1 + c % 2],
                      buffers.tokens[c ? 2 - c % 2 : 0]);
      extents[c] = rounder.choose_extent(tables.prices[used]);
      Symbol* const head = next;
      emit(used, extents[c], 0);
      rounder.round(extents[c], emit);
      head->level = next - head;  // an extent has no level, so it keeps the block's length
    }
  }
  return next;
}

// tANS runs backwards. Returns the two states in which the decoder starts.
uint32_t code_symbols(const Tables& tables, Symbol* symbols, int64_t count) {
  uint32_t states[2] = {};
  for (int64_t i = count - 1; i >= 0; --i) {
    const int used = symbols[i].distribution, token = symbols[i].token;
    const bool is_escaped = token == kEscape || tables.frequencies[used][token] == 0;
    const int symbol = is_escaped ? kEscape : token;
    const uint32_t frequency = tables.frequencies[used][symbol], value = states[i % 2] + kStates;
    int width = kStateBits - (31 - __builtin_clz(frequency));
    width -= value >> width < frequency;
    states[i % 2] =
        tables.encoder_states[used][tables.starts[used][symbol] + (value >> width) - frequency];
    const uint32_t bits = (value & ((1u << width) - 1)) | (is_escaped ? token << width : 0);
    symbols[i].bits = bits | (width + is_escaped * kEscapeBits) << 12;
  }
  return states[0] | states[1] << kStateBits;
}

// Returns the stream's length.
int32_t write_stream(const Tables& tables, Symbol* symbols, const Symbol* end, uint8_t* slot) {
  uint8_t* next = slot;
  uint64_t word = 0;
  int filled = 0;
  const auto put = [&](uint64_t bits, int width) {
    word |= bits << filled;
    if ((filled += width) < 32) return;
    store(next, static_cast<uint32_t>(word));
    next += 4, word >>= 32, filled -= 32;
  };
  put(code_symbols(tables, symbols, end - symbols), 2 * kStateBits);
  for (const Symbol* block = symbols; block < end; block += block->level) {
    for (int i = 0; i < block->level; ++i) put(block[i].bits & 0xfff, block[i].bits >> 12);
    for (int i = 1; i < block->level; ++i) {
      const int32_t level = block[i].level, code = tables.token_codes[block[i].token];
      put((absolute(level) - (code & 0xffff)) << 1 | (level < 0), (code >> 16) + (level != 0));
    }
  }
  for (; filled > 0; filled -= 8, word >>= 8) *next++ = static_cast<uint8_t>(word);
  return next - slot;
}

}  // namespace

int64_t sparse_encode_scratch_bytes(const Shape& shape) {
  Scratch scratch;
  Buffers(shape, scratch);
  return scratch.used();
}

void sparse_encode(const SparseEncodeParams& params, int64_t image, void* memory) {
  Scratch scratch(memory);
  const Buffers buffers(params.shape, scratch);
  for (int plane = 0; plane < 3; ++plane) buffers.tokens[plane].reset();
  const int streams = stream_count(params.shape);
  const int64_t capacity = Strip(params.shape, 0).capacity();
  for (int stream = 0; stream < streams; ++stream) {
    const Symbol* const end = choose_symbols(params, image, Strip(params.shape, stream), buffers);
    const int64_t slot = image * streams + stream;
    params.lengths[slot] =
        write_stream(*params.tables, buffers.symbols, end, params.slots + slot * capacity);
  }
}

}  // namespace tdmer::cpu::TDMER_ISA
