// A block of tiles is transformed, multiplied point by point as 36 small matrices, and transformed
// back while it is in the cache. Sources and sinks do the work on single pixels on the way.
#include "cpu/convolution.h"

#include "cpu/winograd_products.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

// Tiles in a block. Each block of the backward pass reads and writes all the weights' totals, so it
// takes more where those are many or the vectors are short.
constexpr int kForwardTiles = 12;
constexpr int backward_tiles(int64_t channels) { return kLanes == 16 && channels <= 32 ? 12 : 36; }

TDMER_INLINE Floats at(const float* values, int64_t offset) {
  return load<Floats>(values + offset);
}

struct Plain {
  const float* maps;
  TDMER_INLINE Floats operator()(int64_t offset, int, bool) const { return at(maps, offset); }
};

// NaN passes through, as it does in torch.
TDMER_INLINE Floats rectify(Floats value) { return max(Floats{}, value); }

template <int kChannels>
TDMER_INLINE Floats normalise(const Activation& in, Floats value, int channel) {
  return value * at(in.coefficients, channel) + at(in.coefficients, kChannels + channel);
}

// An activation with no shortcut, which is cheaper to compute again than to keep.
template <int kChannels>
struct Recomputed {
  Activation in;
  TDMER_INLINE Floats operator()(int64_t offset, int channel, bool) const {
    return rectify(normalise<kChannels>(in, at(in.maps, offset), channel));
  }
};

template <int kChannels>
struct Kept {
  Activation in;
  TDMER_INLINE Floats operator()(int64_t offset, int channel, bool is_own) const {
    Floats value = normalise<kChannels>(in, at(in.maps, offset), channel);
    if (in.shortcut) value += at(in.shortcut, offset);
    value = rectify(value);
    if (is_own) store(in.kept + offset, value);
    return value;
  }
};

template <int kChannels>
struct Combined {
  const float *gradient, *maps, *coefficients;
  TDMER_INLINE Floats operator()(int64_t offset, int channel, bool) const {
    return at(gradient, offset) * at(coefficients, channel) +
           (at(maps, offset) * at(coefficients, kChannels + channel) +
            at(coefficients, 2 * kChannels + channel));
  }
};

struct Output {
  float* out;
  const float* bias;
  TDMER_INLINE void operator()(int64_t offset, int channel, Floats value, Moments& sums) const {
    if (bias) value += at(bias, channel);
    store(out + offset, value);
    sums.first += value;
    sums.second += value * value;
  }
};

// Takes the gradient of an activation back through its ReLU.
template <int kChannels, bool kIsKept>
struct Unrectified {
  Activation in;
  const float* shortcut_gradient;
  float* in_gradient;
  TDMER_INLINE void operator()(int64_t offset, int channel, Floats value, Moments& sums) const {
    const Floats before = at(in.maps, offset);
    const Floats after = kIsKept ? at(in.kept, offset) : normalise<kChannels>(in, before, channel);
    if (kIsKept && shortcut_gradient) value += at(shortcut_gradient, offset);
    value = after > 0 ? value : Floats{};
    store(in_gradient + offset, value);
    sums.first += value;
    sums.second += value * before;
  }
};

// Calls work(offset, channel, moments) for each vector of the part's maps.
template <int kChannels, class Work>
TDMER_INLINE void for_each_vector(const MapShape& shape, const Part& part, Work work) {
  constexpr int kRun = 256;  // pixels, whose moments are summed in single precision
  const int64_t area = shape.height * shape.width, end = part.last * area;
  for (int64_t first = part.first * area; first < end; first += kRun) {
    Moments moments[kChannels / kLanes] = {};
    for (int64_t pixel = first; pixel < min(end, first + kRun); ++pixel) {
      for (int v = 0; v < kChannels / kLanes; ++v) {
        work(pixel * kChannels + v * kLanes, v * kLanes, moments[v]);
      }
    }
    for (int v = 0; v < kChannels / kLanes; ++v) {
      add_moments(part.moments, kChannels, v * kLanes, moments[v]);
    }
  }
}

// Calls work(first tile, tiles, offset in bytes of the next block's new pixels) for each block.
template <int kTiles, class Work>
TDMER_INLINE void for_each_block(const MapShape& shape, const Part& part, Work work) {
  const int64_t each = tiles_along(shape.height) * tiles_along(shape.width);
  Cursor next(shape, part.first);
  for (int64_t left = (part.last - part.first) * each; left > 0; left -= kTiles) {
    const Cursor first = next;
    for (int tile = 0; tile < kTiles; ++tile) next.advance();
    const int64_t pixel = next.pixel(kTile + 1, 0) + next.left * (kTile - 1);
    work(first, int(min<int64_t>(kTiles, left)), pixel * shape.channels * int64_t(sizeof(float)));
  }
}

template <class... Maps>
TDMER_INLINE Lookahead look_at(int64_t offset, const Maps*... maps) {
  Lookahead ahead = {{}, 0, offset};
  ((maps ? void(ahead.maps[ahead.count++] = maps) : void()), ...);
  return ahead;
}

// A thread's scratch: the packed weights, their gradient, and two blocks of points.
struct Scratch {
  Scratch(float* start, int64_t channels, int tiles)
      : weights(start),
        totals(weights + kPoints * point_stride(channels, channels)),
        left(totals + kPoints * point_stride(channels, channels)),
        right(left + kPoints * point_stride(tiles, channels)) {}
  void clear_totals() { memset(totals, 0, (left - totals) * sizeof(float)); }
  // `multiply` may read rows that a short block does not fill.
  void clear_left() { memset(left, 0, (right - left) * sizeof(float)); }

  float *weights, *totals, *left, *right;
};

int64_t scratch_floats(int64_t channels) {
  const int tiles = max(kForwardTiles, backward_tiles(channels));
  return 2 * kPoints * (point_stride(channels, channels) + point_stride(tiles, channels));
}

template <int kChannels>
void forward_as(const ForwardParams& p, const Part& part) {
  constexpr int kTiles = kForwardTiles;
  if (!p.weights) {
    const Kept<kChannels> keep = {p.in};
    return for_each_vector<kChannels>(p.shape, part, [keep](int64_t offset, int channel, Moments&) {
      keep(offset, channel, true);
    });
  }
  Scratch s(part.scratch, kChannels, kTiles);
  s.clear_left();
  pack_weights<kChannels>(p.weights, false, s.weights);
  for_each_block<kTiles>(p.shape, part, [&](Cursor first, int tiles, int64_t next) {
    const auto read = [&](auto source) {
      gather<kChannels, kTiles, kPatch>(first, tiles, source, s.left);
    };
    if (!p.in.coefficients) {
      read(Plain{p.in.maps});
    } else if (p.in.kept) {
      read(Kept<kChannels>{p.in});
    } else {
      read(Recomputed<kChannels>{p.in});
    }
    multiply<kChannels, kTiles>(s.left, s.weights, s.right, tiles,
                                look_at(next, p.in.maps, p.in.shortcut, p.in.kept, p.out));
    scatter<kChannels, kTiles>(first, tiles, s.right, Output{p.out, p.bias}, part.moments);
  });
}

// The weights' gradient is found as that of the transposed convolution, so that both products use
// the same points of the output's gradient.
template <int kChannels, bool kIsKept>
void backward_as(const BackwardParams& p, const Part& part) {
  constexpr int kTiles = backward_tiles(kChannels);
  const Unrectified<kChannels, kIsKept> sink = {p.in, p.shortcut_gradient, p.in_gradient};
  if (!p.weights) {
    const float* const gradient = p.gradient;
    return for_each_vector<kChannels>(p.shape, part, [=](int64_t offset, int channel, Moments& m) {
      sink(offset, channel, at(gradient, offset), m);
    });
  }
  Scratch s(part.scratch, kChannels, kTiles);
  s.clear_totals();
  s.clear_left();
  pack_weights<kChannels>(p.weights, true, s.weights);
  for_each_block<kTiles>(p.shape, part, [&](Cursor first, int tiles, int64_t next) {
    const Combined<kChannels> slope = {p.gradient, p.out, p.coefficients};
    gather<kChannels, kTiles, kPatch>(first, tiles, slope, s.left);
    if constexpr (kIsKept) {
      gather<kChannels, kTiles, kTile>(first, tiles, Plain{p.in.kept}, s.right);
    } else {
      gather<kChannels, kTiles, kTile>(first, tiles, Recomputed<kChannels>{p.in}, s.right);
    }
    accumulate<kChannels, kTiles>(s.left, s.right, s.totals, tiles,
                                  look_at(next, p.in.maps, p.in_gradient));
    multiply<kChannels, kTiles>(s.left, s.weights, s.right, tiles,
                                look_at(next, p.gradient, p.out, p.in.kept));
    scatter<kChannels, kTiles>(first, tiles, s.right, sink, part.moments);
  });
  unpack_weights<kChannels>(s.totals, true, part.weight_gradient);
}

template <int kChannels>
void correlate_as(const MapShape& shape, const float* maps, const float* gradient,
                  const Part& part) {
  constexpr int kTiles = backward_tiles(kChannels);
  Scratch s(part.scratch, kChannels, kTiles);
  s.clear_totals();
  for_each_block<kTiles>(shape, part, [&](Cursor first, int tiles, int64_t next) {
    gather<kChannels, kTiles, kPatch>(first, tiles, Plain{maps}, s.left);
    gather<kChannels, kTiles, kTile>(first, tiles, Plain{gradient}, s.right);
    accumulate<kChannels, kTiles>(s.left, s.right, s.totals, tiles, look_at(next, maps, gradient));
  });
  unpack_weights<kChannels>(s.totals, false, part.weight_gradient);
}

template <int kValue>
struct Channels {
  static constexpr int value = kValue;
};

template <class Work>
TDMER_INLINE void with_channels(const MapShape& shape, Work work) {
  if (shape.channels == 16) work(Channels<16>{});
  if (shape.channels == 32) work(Channels<32>{});
  if (shape.channels == 64) work(Channels<64>{});
  if (shape.channels == 128) work(Channels<128>{});
}

void forward(const ForwardParams& p, const Part& part) {
  with_channels(p.shape, [&](auto channels) { forward_as<channels.value>(p, part); });
}

void backward(const BackwardParams& p, const Part& part) {
  with_channels(p.shape, [&](auto channels) {
    (p.in.kept ? backward_as<channels.value, true> : backward_as<channels.value, false>)(p, part);
  });
}

void correlate(const MapShape& shape, const float* maps, const float* gradient, const Part& part) {
  with_channels(shape,
                [&](auto channels) { correlate_as<channels.value>(shape, maps, gradient, part); });
}

void measure(const MapShape& shape, const float* maps, const Part& part) {
  with_channels(shape, [&](auto channels) {
    for_each_vector<channels.value>(shape, part, [=](int64_t offset, int, Moments& sums) {
      const Floats value = at(maps, offset);
      sums.first += value;
      sums.second += value * value;
    });
  });
}

void combine(const MapShape& shape, const float* gradient, const float* maps,
             const float* coefficients, float* out, const Part& part) {
  with_channels(shape, [&](auto channels) {
    const Combined<channels.value> slope = {gradient, maps, coefficients};
    for_each_vector<channels.value>(shape, part, [=](int64_t offset, int channel, Moments&) {
      store(out + offset, slope(offset, channel, true));
    });
  });
}

}  // namespace

const ConvolutionKernels kConvolutionKernels = {scratch_floats, forward, backward,
                                                correlate,      measure, combine};

}  // namespace tdmer::cpu::TDMER_ISA
