// One image of a training batch: find it, decode it, then crop and finish it row by row.
#include "cpu/half.h"
#include "cpu/kernels.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

// A channel's scale and bias recur after this many interleaved values, whatever C is.
constexpr int kPeriod = 3 * kLanes;

struct Source {
  Kind kind = Kind::kInvalid;
  int64_t label = -1;
  const uint8_t* data = nullptr;
  int64_t channel_stride = 0, row_stride = 0, column_stride = 0;
  int64_t size = 0;  // of a code
};

// Two neighbours along one axis. One that is outside the image has no weight.
struct Taps {
  int32_t place[2];
  float weight[2];
};

struct Buffers {
  uint8_t* decoded;
  void* decode_scratch;
  uint8_t* bytes;  // an output row, channels last
  float* values;   // likewise
  float* blended;  // two source rows blended, channels last
  Taps* column_taps;

  Buffers(const Shape& shape, Scratch& scratch)
      : decoded(scratch.take<uint8_t>(shape.rank || shape.inverse_step ? image_bytes(shape) : 0)),
        decode_scratch(scratch.take<char>(shape.inverse_step ? sparse_decode_scratch_bytes(shape)
                                                             : decode_scratch_bytes(shape))),
        bytes(scratch.take<uint8_t>(kMaxSide * shape.channels)),
        values(scratch.take<float>(kMaxSide * shape.channels)),
        blended(scratch.take<float>(shape.width * shape.channels)),
        column_taps(scratch.take<Taps>(kMaxSide)) {}
};

Source find_new(const BatchParams& params, int64_t number) {
  const Images& images = params.new_images;
  if (number >= images.count) return {};
  return {Kind::kNew,
          params.new_labels[number],
          images.data + number * images.image_stride,
          images.channel_stride,
          images.row_stride,
          images.column_stride};
}

// The `number`th of a class's codes that vary in size.
Source find_varying(const BatchParams& params, const ClassRow& row, int64_t number) {
  if (row.ends_offset < 0 || row.coded_offset < 0 ||
      number >= (params.arena_bytes - row.ends_offset) / 4)
    return {};
  const uint8_t* const end = params.arena + row.ends_offset + 4 * number;
  const int64_t start = number ? load<int32_t>(end - 4) : 0, stop = load<int32_t>(end);
  if (start < 0 || stop < start || stop > params.arena_bytes - row.coded_offset) return {};
  const Shape& shape = params.shape;
  return {Kind::kCoded,
          row.label,
          params.arena + row.coded_offset + start,
          shape.height * shape.width,
          shape.width,
          1,
          stop - start};
}

Source find_stored(const BatchParams& params, int64_t position) {
  int64_t low = 0, high = params.class_count;  // ends with `low` past the last row that has begun
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    params.classes[middle].first <= position ? low = middle + 1 : high = middle;
  }
  if (low == 0) return {};
  const ClassRow& row = params.classes[low - 1];
  if (row.first < 0 || row.raw_count < 0) return {};

  const Shape& shape = params.shape;
  const int64_t place = position - row.first;
  const bool raw = place < row.raw_count;
  const int64_t number = raw ? place : place - row.raw_count;
  if (!raw && shape.inverse_step) return find_varying(params, row, number);
  const int64_t offset = raw ? row.raw_offset : row.coded_offset;
  const int64_t size = raw ? image_bytes(shape) : code_bytes(shape);
  if (size == 0 || offset < 0 || number >= (params.arena_bytes - offset) / size) return {};
  return {raw ? Kind::kRaw : Kind::kCoded, row.label,   params.arena + offset + number * size,
          shape.height * shape.width,      shape.width, 1};
}

Crop crop_of(const BatchParams& params, int64_t image) {
  if (!params.crops) return {0, 0, int32_t(params.shape.height), int32_t(params.shape.width), 0};
  const Crop& crop = params.crops[image];
  return {clamp(crop.top, -kMaxCropExtent, kMaxCropExtent),
          clamp(crop.left, -kMaxCropExtent, kMaxCropExtent), clamp(crop.height, 1, kMaxCropExtent),
          clamp(crop.width, 1, kMaxCropExtent), crop.flip};
}

Taps taps_of(int output, int outputs, int start, int extent, int side) {
  const double source = max((output + 0.5) * extent / outputs - 0.5, 0.0);
  const int near = static_cast<int>(source);
  const float share = source - near;
  Taps taps;
  for (int i = 0; i < 2; ++i) {
    const int place = start + min(near + i, extent - 1);
    taps.place[i] = clamp(place, 0, side - 1);
    taps.weight[i] = place != taps.place[i] ? 0 : i ? share : 1 - share;
  }
  return taps;
}

// Brightens, clips, converts and writes the rows of one output image.
class RowWriter {
 public:
  RowWriter(const BatchParams& params, int64_t image)
      : type_(params.out_type),
        count_(params.out_width * params.shape.channels),
        brightness_(params.brightness ? params.brightness[image] : 1),
        out_(params.out),
        first_(image * params.out_height * count_) {
    for (int i = 0, c = 0; i < kPeriod; ++i, c = c + 1 == params.shape.channels ? 0 : c + 1) {
      scale_[i] = params.scale[c];
      bias_[i] = params.bias[c];
    }
  }

  template <class T>
  TDMER_INLINE void write(int y, const T* row) const {
    switch (type_) {
      case OutputType::kUint8:
        return convert<uint8_t>(y, row, [](Floats x, Floats) { return narrow(round_to_ints(x)); });
      case OutputType::kFloat32:
        return convert<float>(y, row, [](Floats, Floats x) { return x; });
      case OutputType::kBFloat16:
        return convert<uint16_t>(y, row, [](Floats, Floats x) { return to_bfloat16(x); });
      case OutputType::kFloat16:
        return convert<uint16_t>(y, row, [](Floats, Floats x) { return to_half(x); });
    }
  }

 private:
  // Row buffers are whole vectors long.
  static TDMER_INLINE Floats read(const float* row) { return load<Floats>(row); }
  static TDMER_INLINE Floats read(const uint8_t* row) { return to_floats(widen(load<Bytes>(row))); }

  // `choose` gets the pixels and their normalised values.
  template <class Out, class T, class Choose>
  TDMER_INLINE void convert(int y, const T* row, Choose choose) const {
    const int count = count_;
    const Floats brightness = splat(brightness_);
    Out* const out = static_cast<Out*>(out_) + first_ + y * count;
    for (int i = 0, phase = 0; i < count; i += kLanes) {
      const Floats pixels = clamp_pixels(read(row + i) * brightness);
      const Floats normalized = pixels * load<Floats>(scale_ + phase) + load<Floats>(bias_ + phase);
      store_some(out + i, choose(pixels, normalized), count - i);
      phase = phase + kLanes == kPeriod ? 0 : phase + kLanes;
    }
  }

  OutputType type_;
  int count_;
  float brightness_;
  void* out_;
  int64_t first_;
  float scale_[kPeriod], bias_[kPeriod];
};

// A box of the output's size. Columns outside the image are black in every row.
template <int kChannels>
void copy_box(const BatchParams& params, const Source source, const Crop crop, uint8_t* row,
              const RowWriter& writer) {
  const int height = params.shape.height, width = params.shape.width;
  const int first = max(0, -crop.left), end = min(crop.width, width - crop.left);
  const int step = crop.flip ? -kChannels : kChannels;
  for (int y = 0; y < crop.height; ++y) {
    const bool inside = source.data && crop.top + y >= 0 && crop.top + y < height && first < end;
    if (y == 0 || !inside) memset(row, 0, round_up(crop.width * kChannels, kLanes));
    if (inside) {
      const uint8_t* const from = source.data + (crop.top + y) * source.row_stride;
      int to = (crop.flip ? crop.width - 1 - first : first) * kChannels;
      for (int x = crop.left + first; x < crop.left + end; ++x, to += step) {
        TDMER_UNROLL
        for (int c = 0; c < kChannels; ++c) {
          row[to + c] = from[c * source.channel_stride + x * source.column_stride];
        }
      }
    }
    writer.write(y, row);
  }
}

template <int kChannels>
void resize_box(const BatchParams& params, const Source source, const Crop crop,
                const Buffers buffers, const RowWriter& writer) {
  const int height = params.shape.height, width = params.shape.width;
  const int out_height = params.out_height, out_width = params.out_width;
  for (int x = 0; x < out_width; ++x) {
    buffers.column_taps[crop.flip ? out_width - 1 - x : x] =
        taps_of(x, out_width, crop.left, crop.width, width);
  }
  memset(buffers.values, 0, round_up(out_width * kChannels, kLanes) * sizeof(float));
  const int first = clamp(crop.left, 0, width - 1);
  const int last = clamp(crop.left + crop.width - 1, 0, width - 1);
  for (int y = 0; y < out_height; ++y) {
    const Taps rows = taps_of(y, out_height, crop.top, crop.height, height);
    const uint8_t* const upper = source.data + rows.place[0] * source.row_stride;
    const uint8_t* const lower = source.data + rows.place[1] * source.row_stride;
    for (int x = first; x <= last; ++x) {
      TDMER_UNROLL
      for (int c = 0; c < kChannels; ++c) {
        const int64_t at = c * source.channel_stride + x * source.column_stride;
        buffers.blended[x * kChannels + c] =
            rows.weight[0] * upper[at] + rows.weight[1] * lower[at];
      }
    }
    for (int x = 0; x < out_width; ++x) {
      const Taps taps = buffers.column_taps[x];
      TDMER_UNROLL
      for (int c = 0; c < kChannels; ++c) {
        buffers.values[x * kChannels + c] =
            taps.weight[0] * buffers.blended[taps.place[0] * kChannels + c] +
            taps.weight[1] * buffers.blended[taps.place[1] * kChannels + c];
      }
    }
    writer.write(y, buffers.values);
  }
}

// Of a SparseTucker code, only the strips that the crop covers.
void decode_source(const BatchParams& params, int64_t image, const Source& source,
                   const Buffers& buffers) {
  const Shape& shape = params.shape;
  if (!shape.inverse_step)
    return decode(shape, source.data, buffers.decoded, buffers.decode_scratch);
  const Crop crop = crop_of(params, image);
  const Rows rows{crop.top, crop.top + crop.height};
  if (!decode_streams(*params.tables, shape, source.data, source.size, rows, buffers.decoded,
                      nullptr, buffers.decode_scratch)) {
    memset(buffers.decoded, 0, image_bytes(shape));
  }
}

template <int kChannels>
void write_image(const BatchParams& params, int64_t image, const Source& source,
                 const Buffers& buffers) {
  const Crop whole{0, 0, int32_t(params.out_height), int32_t(params.out_width), 0};
  const Crop crop = source.data ? crop_of(params, image) : whole;
  const RowWriter writer(params, image);
  if (crop.height == whole.height && crop.width == whole.width) {
    copy_box<kChannels>(params, source, crop, buffers.bytes, writer);
  } else {
    resize_box<kChannels>(params, source, crop, buffers, writer);
  }
}

}  // namespace

int64_t batch_scratch_bytes(const Shape& shape) {
  Scratch scratch;
  Buffers(shape, scratch);
  return scratch.used();
}

void batch(const BatchParams& params, int64_t image, void* memory) {
  Scratch scratch(memory);
  const Buffers buffers(params.shape, scratch);
  const int64_t position = params.index[image];
  Source source = position < 0               ? Source{}
                  : position < params.stored ? find_stored(params, position)
                                             : find_new(params, position - params.stored);
  if (source.kind == Kind::kCoded) {
    decode_source(params, image, source, buffers);
    source.data = buffers.decoded;
  }
  params.labels[image] = source.label;
  params.kinds[image] = source.kind;

  constexpr decltype(&write_image<1>) kWriters[kMaxChannels] = {write_image<1>, write_image<2>,
                                                                write_image<3>, write_image<4>};
  kWriters[params.shape.channels - 1](params, image, source, buffers);
}

}  // namespace tdmer::cpu::TDMER_ISA
