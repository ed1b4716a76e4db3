// Pixels to SparseTucker streams, in integers throughout, so every backend writes the same bytes.
#include "cpu/sparse_search.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

// Where a block starts in the two lists.
struct Mark {
  uint16_t* symbol;  // distribution * kTokens + token, for its extent and each coded entry
  uint32_t* level;   // level * kTokens + token, for each entry that is not zero
};

struct Buffers {
  int64_t blocks;
  Search* search;
  Mark* marks;
  Mark first;
  int64_t byte_count;
  uint8_t* bytes;

  Buffers(const Shape& shape, Scratch& scratch)
      : blocks(Strip(shape, 0).tiles * Strip(shape, 0).channels),
        search(scratch.take<Search>(1)),
        marks(scratch.take<Mark>(blocks + 1)),
        first{scratch.take<uint16_t>(blocks * (kBlockValues + 1)),
              scratch.take<uint32_t>(blocks * kBlockValues)},
        byte_count(Strip(shape, 0).capacity() + 2 * sizeof(uint64_t)),
        bytes(scratch.take<uint8_t>(byte_count)) {}
};

// Fills the marks, and returns the one after the strip's last block.
const Mark* choose_symbols(const SparseEncodeParams& params, int64_t image, const Strip& strip,
                           const Buffers& buffers) {
  static constexpr TokenPlane kNoTokens{};
  const Tables& tables = *params.tables;
  Search& search = *buffers.search;
  Mark next = buffers.first, *mark = buffers.marks;
  int32_t means[kGroupChannels] = {};
  int extents[kGroupChannels] = {kNoExtent, kNoExtent, kNoExtent, kNoExtent};
  for (int tile = 0; tile < strip.tiles; ++tile) {
    TilePixels pixels;
    TokenPlane tokens;
    read_tile(params.images, params.shape, image, strip, strip.corner(tile), pixels);
    for (int c = 0; c < strip.channels; ++c) {
      Block core;
      transform(tables, pixels, strip.channels, c, core);
      search.read(core, params.shape.inverse_step, means[c]);
      const int kind = channel_class(c);
      const int used = tables.extent_distribution[kind][extents[c]][c ? extents[c - 1] : kNoExtent];
      extents[c] = search.choose_extent(tables, kind, tile == 0, tables.prices[used],
                                        c ? tokens : kNoTokens);
      *mark++ = next;
      *next.symbol++ = used * kTokens + extents[c];
      search.replay(tables, extents[c], tokens, [&](int distribution, int token, int32_t level) {
        *next.symbol++ = distribution * kTokens + token;
        *next.level = level * kTokens + token;
        next.level += token != 0;
      });
    }
  }
  *mark = next;
  return mark;
}

// Writes a stream from its last bit to its first, as tANS runs backwards.
class BackwardWriter {
 public:
  explicit BackwardWriter(uint8_t* last_byte) : end_(last_byte), next_(last_byte) { *end_ = 0; }

  TDMER_INLINE void prepend(uint32_t bits, uint32_t width) {
    word_ = word_ << width | bits;
    filled_ += width;
    store(next_ - sizeof word_, word_ << (-filled_ & 63));
    next_ -= filled_ / 8;
    filled_ %= 8;
  }

  // Moves the first bit to the start of `slot`, and returns the length.
  TDMER_INLINE int32_t copy_to(uint8_t* __restrict slot) const {
    const int32_t length = end_ - next_ + (filled_ > 0);
    for (int32_t i = 0; i < length; ++i) slot[i] = (next_[i - 1] | next_[i] << 8) >> (8 - filled_);
    return length;
  }

 private:
  uint8_t *const end_, *next_;
  uint64_t word_ = 0;
  uint32_t filled_ = 0;  // bits in the byte before `next_`
};

// Returns the stream's length.
int32_t write_stream(const Tables& tables, const Buffers& buffers, const Mark* end, uint8_t* slot) {
  BackwardWriter writer(buffers.bytes + buffers.byte_count - 1);
  const auto* const successors = reinterpret_cast<const uint8_t*>(tables.encoder_states);
  uint32_t state = 0, other_state = 0;
  for (const Mark* mark = end; mark != buffers.marks; --mark) {
    const Mark first = mark[-1];
    for (const uint32_t* next = mark->level; next != first.level;) {
      const uint32_t entry = *--next, level = entry / kTokens;
      const uint32_t code = tables.token_codes[entry % kTokens], width = code >> 16;
      // An entry that was rounded down is the largest of its token.
      const uint32_t raw = min(level / 2 - (code & 0xffff), (1u << width) - 1);
      writer.prepend(2 * raw + level % 2, width + 1);
    }
    for (const uint16_t* next = mark->symbol; next != first.symbol;) {
      const uint32_t symbol = *--next;
      const EncoderStep step = tables.encoder_steps[symbol];
      if (__builtin_expect(step.is_escaped, 0)) writer.prepend(symbol % kTokens, kEscapeBits);
      const uint32_t value = state + kStates, width = (value + step.bias) >> (kStateBits + 1);
      writer.prepend(low_bits(value, width), width);
      state = other_state;
      other_state = successors[step.offset + static_cast<int32_t>(value >> width)];
    }
  }
  writer.prepend(other_state | state << kStateBits, 2 * kStateBits);
  return writer.copy_to(slot);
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
  buffers.search->reset();
  const int streams = stream_count(params.shape);
  const int64_t capacity = Strip(params.shape, 0).capacity();
  for (int stream = 0; stream < streams; ++stream) {
    const Mark* const end = choose_symbols(params, image, Strip(params.shape, stream), buffers);
    const int64_t slot = image * streams + stream;
    params.lengths[slot] =
        write_stream(*params.tables, buffers, end, params.slots + slot * capacity);
  }
}

}  // namespace tdmer::cpu::TDMER_ISA
