// SparseTucker streams to pixels. One stream's tokens are a chain of dependent look-ups, so several
// streams are read side by side: those of one image, or of several images that have one each.
#include "cpu/isa.h"
#include "cpu/sparse_levels.h"
#include "cpu/sparse_pixels.h"
#include "cpu/sparse_tokens.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

constexpr int kStripsAtOnce = 4;  // of one image

// A reader that has run past the end is stopped after the block, so it needs this much room.
constexpr int kOverrunBytes = kMaxBlockBytes + 16;

// An image's outputs. `levels` may be null.
struct Target {
  uint8_t* pixels;
  int32_t* levels;
};

struct Stream {
  BlockReader block;
  Tokens tokens[2];
  alignas(32) float entries[kGroupChannels][kBlockValues];  // of the tile under way
  int32_t means[kGroupChannels];
  int extents[kGroupChannels];
  int64_t length;
  int top;
  Target target;
};

struct Buffers {
  int width;
  Stream* streams;
  int64_t stride;  // of the copies
  uint8_t* bytes;  // last, so that a sanitizer sees a read past it

  Buffers(const Shape& shape, Scratch& scratch)
      : width(max(codes_at_once(shape), min(kStripsAtOnce, stream_count(shape)))),
        streams(scratch.take<Stream>(width)),
        stride(Strip(shape, 0).capacity() + kOverrunBytes),
        bytes(scratch.take<uint8_t>(width * stride)) {}
};

__attribute__((cold)) void write_levels(const Shape& shape, int channel, Corner corner,
                                        int diagonals, int32_t mean, const float* entries,
                                        int32_t* levels) {
  const int64_t height = tiles_along(shape.height) * kTile;
  const int64_t width = tiles_along(shape.width) * kTile;
  int32_t* const block = levels + (channel * height + corner.top) * width + corner.left;
  for (int diagonal = 0; diagonal < diagonals; ++diagonal) {
    for (int row = first_lane(diagonal); row < end_lane(diagonal); ++row) {
      block[row * width + diagonal - row] = *entries++;
    }
  }
  block[0] = mean;  // a float may be too coarse for it
}

bool is_possible_length(const Strip& strip, int64_t length) {
  return length >= 2 && length <= strip.capacity();
}

void open_stream(const Buffers& buffers, int place, const uint8_t* bytes, int64_t length, int top,
                 Target target) {
  Stream& stream = buffers.streams[place];
  uint8_t* const copy = buffers.bytes + place * buffers.stride;
  memcpy(copy, bytes, length);
  memset(copy + length, 0, kOverrunBytes);
  stream.block.reader = {copy, 2 * kStateBits, {bytes[0], bytes[1]}};
  for (int c = 0; c < kGroupChannels; ++c) stream.means[c] = 0, stream.extents[c] = kNoExtent;
  stream.length = length;
  stream.top = top;
  stream.target = target;
}

// Reads the next block's tokens from each stream. Returns whether the extents are sound.
TDMER_INLINE bool read_blocks(const Tables& tables, Stream* streams, int count, int tile, int c) {
  static constexpr Tokens kNoTokens{};
  const int kind = channel_class(c);
  for (Stream* stream = streams; stream < streams + count; ++stream) {
    int* const extents = stream->extents;
    const int used = tables.extent_distribution[kind][extents[c]][c ? extents[c - 1] : kNoExtent];
    extents[c] = read_token(tables, stream->block.reader, used);
    if (extents[c] == kNoExtent) return false;
    stream->block.start(tables, kind, extents[c], tile == 0, stream->tokens[c % 2],
                        c ? stream->tokens[1 - c % 2] : kNoTokens);
  }
  BlockReader* longest_first[kSideBySide] = {};
  for (int i = 0; i < count; ++i) {
    int place = 0;
    for (int j = 0; j < count; ++j)
      place += streams[j].extents[c] + (j < i) > streams[i].extents[c];
    longest_first[place] = &streams[i].block;
  }
  for (int i = 1; i < count; ++i) {
    longest_first[i - 1]->shorter = longest_first[i];
    longest_first[i - 1]->shorter_diagonals = longest_first[i]->diagonals;
  }
  longest_first[count - 1]->shorter_diagonals = 0;
  read_tokens(tables, tables.weights[kind], longest_first[0]);
  return true;
}

// The streams' strips are like `strip`, apart from their tops. Returns whether they are sound.
bool decode_strips(const Tables& tables, const Shape& shape, const Strip& strip, Stream* streams,
                   int count) {
  const auto corner_in = [&](int stream, int tile) {
    const Corner corner = strip.corner(tile);
    return Corner{corner.top - strip.top + streams[stream].top, corner.left};
  };
  for (int tile = 0; tile < strip.tiles; ++tile) {
    for (int c = 0; c < strip.channels; ++c) {
      if (!read_blocks(tables, streams, count, tile, c)) return false;
      for (int i = 0; i < count; ++i) {
        Stream& stream = streams[i];
        float* const entries = stream.entries[c];
        read_levels(tables, stream.block.reader, stream.block.tokens,
                    kTransforms[stream.extents[c]].entries, entries);
        entries[0] = stream.means[c] += static_cast<int32_t>(entries[0]);
        if (stream.block.reader.position > 8 * static_cast<uint64_t>(stream.length)) return false;
        if (int32_t* const levels = stream.target.levels) {
          write_levels(shape, strip.first_channel + c, corner_in(i, tile), stream.block.diagonals,
                       stream.means[c], entries, levels);
        }
      }
    }
    alignas(64) float planes[kGroupChannels * kBlockValues];  // before the colour product
    constexpr decltype(&write_tile<1>) kWriters[kGroupChannels] = {write_tile<1>, write_tile<2>,
                                                                   write_tile<3>, write_tile<4>};
    for (int i = 0; i < count; ++i) {
      for (int c = 0; c < strip.channels; ++c) {
        kTransforms[streams[i].extents[c]].run(tables, streams[i].entries[c],
                                               planes + c * kBlockValues);
      }
      kWriters[strip.channels - 1](
          tables, shape, corner_in(i, tile), planes,
          streams[i].target.pixels + strip.first_channel * shape.height * shape.width);
    }
  }
  for (int i = 0; i < count; ++i) {
    if (!streams[i].block.reader.ends_at(streams[i].length)) return false;
  }
  return true;
}

bool is_in_data(const SparseDecodeParams& params, int64_t image) {
  const int64_t start = params.starts[image], stop = params.stops[image];
  return 0 <= start && start <= stop && stop <= params.data_bytes;
}

Target target_of(const SparseDecodeParams& params, int64_t image) {
  const Shape& shape = params.shape;
  const int64_t padded =
      shape.channels * tiles_along(shape.height) * tiles_along(shape.width) * kBlockValues;
  return {params.images + image * image_bytes(shape),
          params.levels ? params.levels + image * padded : nullptr};
}

// For images of one stream. Returns whether all of them are sound.
bool decode_together(const SparseDecodeParams& params, int64_t first, int count, void* memory) {
  Scratch scratch(memory);
  const Buffers buffers(params.shape, scratch);
  const Strip strip(params.shape, 0);
  for (int64_t image = first; image < first + count; ++image) {
    if (!is_in_data(params, image)) return false;
    const int64_t start = params.starts[image], length = params.stops[image] - start;
    if (!is_possible_length(strip, length)) return false;
    open_stream(buffers, image - first, params.data + start, length, 0, target_of(params, image));
  }
  return decode_strips(*params.tables, params.shape, strip, buffers.streams, count);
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
  const int streams = stream_count(shape);
  int64_t first = kLengthBytes * (streams - 1);
  if (first > size) return false;
  for (int stream = 0, open = 0; stream < streams; ++stream) {
    int64_t length = size - first;
    if (stream + 1 < streams) {
      const uint8_t* const digits = code + kLengthBytes * stream;
      length = digits[0] | digits[1] << 8 | digits[2] << 16;
    }
    const Strip strip(shape, stream);
    if (!is_possible_length(strip, length) || length > size - first) return false;
    const int next_top = strip.top + kStripHeight;
    if (strip.top < wanted.end && next_top > wanted.first) {
      open_stream(buffers, open, code + first, length, strip.top, {pixels, levels});
      const bool next_is_alike = next_top < wanted.end && next_top + kTile < shape.height;
      if (++open == kStripsAtOnce || !next_is_alike) {
        if (!decode_strips(tables, shape, strip, buffers.streams, open)) return false;
        open = 0;
      }
    }
    first += length;
  }
  return true;
}

void sparse_decode(const SparseDecodeParams& params, int64_t group, void* scratch) {
  const Shape& shape = params.shape;
  const int64_t first = group * codes_at_once(shape);
  const int count = min<int64_t>(codes_at_once(shape), params.count - first);
  if (count > 1 && decode_together(params, first, count, scratch)) return;
  // One at a time, which also finds the damaged codes of a group.
  for (int64_t image = first; image < first + count; ++image) {
    const int64_t start = params.starts[image], stop = params.stops[image];
    const Target target = target_of(params, image);
    const bool is_sound =
        is_in_data(params, image) &&
        decode_streams(*params.tables, shape, params.data + start, stop - start,
                       {0, static_cast<int>(shape.height)}, target.pixels, target.levels, scratch);
    if (!is_sound) params.damaged[image] = 1;
  }
}

}  // namespace tdmer::cpu::TDMER_ISA
