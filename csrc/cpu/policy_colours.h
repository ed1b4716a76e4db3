// The policy op's transforms that leave each pixel in its place.
#pragma once

#include "cpu/policy_canvas.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

// Moves each value away from, or towards, base_at(place, channel).
template <class BaseAt>
TDMER_INLINE void blend(const Canvas& from, const Canvas& to, int factor, BaseAt base_at) {
  const Levels factors = all_levels(factor);
  const uint8_t* const data = from.data;
  fill_levels(to, [&](int64_t place, int channel) __attribute__((always_inline)) {
    const Levels base = base_at(data + place, channel);
    const Levels distance =
        (load_levels(data + place) - base) * all_levels(1 << (16 - kFactorBits));
    return clamp(base + high_product(distance, factors), Levels{}, all_levels(255));
  });
}

void blend_with_level(const Canvas& from, const Canvas& to, int factor, int level) {
  blend(from, to, factor, [base = all_levels(level)](const uint8_t*, int) { return base; });
}

int mean_grey_of(const Canvas& image) {
  constexpr int kMostValues = 256 * kRgbRun;  // so that no lane overflows
  const int values = image.values();
  memset(image.data + values, 0, kRgbRun);
  int64_t sums[kPolicyChannels] = {};
  for (int start = 0; start < values; start += kMostValues) {
    UnsignedLevels even[kPolicyChannels] = {}, odd[kPolicyChannels] = {};
    for (int i = start; i < min(values, start + kMostValues); i += kRgbRun) {
      TDMER_UNROLL
      for (int v = 0; v < kPolicyChannels; ++v) {
        const UnsignedLevels both = load<UnsignedLevels>(image.data + i + v * kRun);
        even[v] += both & 255;
        odd[v] += both >> 8;
      }
    }
    uint16_t lanes[2][kRgbRun / 2];
    memcpy(lanes[0], even, sizeof even);
    memcpy(lanes[1], odd, sizeof odd);
    for (int i = 0; i < kRgbRun / 2; i += kPolicyChannels) {  // two pixels
      sums[0] += lanes[0][i] + lanes[1][i + 1];
      sums[1] += lanes[1][i] + lanes[0][i + 2];
      sums[2] += lanes[0][i + 1] + lanes[1][i + 2];
    }
  }
  return mean_grey(sums[0], sums[1], sums[2], image.height * image.width);
}

// A value's pixel lies within two places of it, so grey is a filter whose weights recur.
void blend_with_grey(const Canvas& from, const Canvas& to, int factor) {
  const ByChannel weights[] = {{0, 0, kRedShare},
                               {0, kRedShare, kGreenShare},
                               {kRedShare, kGreenShare, kBlueShare},
                               {kGreenShare, kBlueShare, 0},
                               {kBlueShare, 0, 0}};
  blend(from, to, factor, [&](const uint8_t* values, int channel) __attribute__((always_inline)) {
    UnsignedLevels sum = UnsignedLevels{} + 128;
    TDMER_UNROLL
    for (int i = 0; i < 5; ++i) {
      sum += (UnsignedLevels)load_levels(values + i - 2) * (UnsignedLevels)weights[i].from[channel];
    }
    return high_bytes(sum);
  });
}

// The filter runs over the border too, which then gets its own pixels back.
void blend_with_smoothed(const Canvas& from, const Canvas& to, int factor) {
  constexpr int kThirteenth = 5042;  // of 2^16; exact for every sum that can occur
  const int64_t row = from.row_values();
  blend(from, to, factor, [row](const uint8_t* values, int) __attribute__((always_inline)) {
    Levels sum = 4 * load_levels(values) + 6;
    TDMER_UNROLL
    for (int i = 0; i < 9; ++i) {
      sum += load_levels(values + (i / 3 - 1) * row + (i % 3 - 1) * kPolicyChannels);
    }
    return high_product(sum, all_levels(kThirteenth));
  });
  const int right = from.width - 1, bottom = from.height - 1;
  memcpy(to.data, from.data, row);
  memcpy(to.at(0, bottom), from.at(0, bottom), row);
  for (int y = 1; y < bottom; ++y) {
    memcpy(to.at(0, y), from.at(0, y), kPolicyChannels);
    memcpy(to.at(right, y), from.at(right, y), kPolicyChannels);
  }
}

template <class Change>
TDMER_INLINE void change_bytes(const Canvas from, const Canvas to, Change change) {
  for (int i = 0; i < from.values(); i += kRun) {
    store(to.data + i, change(load<ByteRun>(from.data + i)));
  }
}

void posterize(const Canvas& from, const Canvas& to, uint8_t mask) {
  change_bytes(from, to, [mask](ByteRun values) { return values & mask; });
}

void solarize(const Canvas& from, const Canvas& to, int threshold) {
  const uint8_t lowest = clamp(threshold, 0, 255), inverted = threshold > 255 ? 0 : 255;
  change_bytes(from, to,
               [=](ByteRun values) { return values ^ ((ByteRun)(values >= lowest) & inverted); });
}

void autocontrast(const Canvas& from, const Canvas& to) {
  const int values = from.values();
  for (int i = values; i % kRgbRun; i += kPolicyChannels) {
    memcpy(from.data + i, from.data, kPolicyChannels);  // a pixel that changes no extreme
  }
  ByteRun lows[kPolicyChannels], highs[kPolicyChannels];
  memcpy(lows, from.data, kRgbRun);
  memcpy(highs, from.data, kRgbRun);
  for (int i = kRgbRun; i < values; i += kRgbRun) {
    TDMER_UNROLL
    for (int v = 0; v < kPolicyChannels; ++v) {
      const ByteRun run = load<ByteRun>(from.data + i + v * kRun);
      lows[v] = min(lows[v], run);
      highs[v] = max(highs[v], run);
    }
  }
  uint8_t lanes[2][kRgbRun];
  memcpy(lanes[0], lows, kRgbRun);
  memcpy(lanes[1], highs, kRgbRun);
  Stretch stretches[kPolicyChannels];
  for (int c = 0; c < kPolicyChannels; ++c) {
    int low = 255, high = 0;
    for (int i = c; i < kRgbRun; i += kPolicyChannels) {
      low = min<int>(low, lanes[0][i]);
      high = max<int>(high, lanes[1][i]);
    }
    stretches[c] = stretch_of(low, high);
  }

  const ByChannel low(stretches[0].low, stretches[1].low, stretches[2].low);
  const ByChannel gain(stretches[0].gain, stretches[1].gain, stretches[2].gain);
  const uint8_t* const data = from.data;
  fill_levels(to, [&](int64_t place, int channel) __attribute__((always_inline)) {
    const Levels above = load_levels(data + place) - low.from[channel];
    return high_bytes((UnsignedLevels)above * (UnsignedLevels)gain.from[channel]);
  });
}

// A pixel's red, green and blue, lowest first, and a byte of the next. Loads limit the loops below.
TDMER_INLINE uint32_t load_pixel(const uint8_t* from) { return load<uint32_t>(from); }

typedef int32_t Counts[kPolicyChannels][kLevelCount];

// Neighbours often share a level, so they add to different copies and need not wait for each other.
void count_levels(const Canvas image, Counts& counts) {
  constexpr int kCopies = 4;
  Counts copies[kCopies] = {};
  const auto count = [](const uint8_t* from, Counts& to) __attribute__((always_inline)) {
    const uint32_t pixel = load_pixel(from);
    ++to[0][pixel & 255], ++to[1][pixel >> 8 & 255], ++to[2][pixel >> 16 & 255];
  };
  const uint8_t *next = image.data, *const end = next + image.values();
  for (; end - next >= kCopies * kPolicyChannels; next += kCopies * kPolicyChannels) {
    TDMER_UNROLL
    for (int i = 0; i < kCopies; ++i) count(next + i * kPolicyChannels, copies[i]);
  }
  for (; next < end; next += kPolicyChannels) count(next, copies[0]);
  for (int c = 0; c < kPolicyChannels; ++c) {
    for (int level = 0; level < kLevelCount; ++level) {
      int32_t sum = 0;
      for (const Counts& copy : copies) sum += copy[c][level];
      counts[c][level] = sum;
    }
  }
}

// Only the levels that the channel can hold are tabulated, each shifted to its place in a pixel.
TDMER_INLINE void tabulate_equalized(const int32_t* counts, int pixels, int shift,
                                     uint32_t* table) {
  int brightest = kLevelCount - 1;
  while (counts[brightest] == 0) --brightest;
  const int step = equalize_step(pixels, counts[brightest]);
  if (step == 0) {
    for (int level = 0; level <= brightest; ++level) table[level] = level << shift;
    return;
  }
  // Divides exactly, since counts are under 2^21 and steps under 2^13.
  constexpr int kBits = 40;
  const uint64_t reciprocal = (uint64_t{1} << kBits) / step + 1;
  uint64_t darker = step / 2 * reciprocal;
#pragma GCC unroll 4
  for (int level = 0; level <= brightest; ++level) {
    table[level] = min<uint32_t>(darker >> kBits, 255) << shift;
    darker += counts[level] * reciprocal;
  }
}

void equalize(const Canvas from, const Canvas to) {
  Counts counts;
  count_levels(from, counts);
  uint32_t tables[kPolicyChannels][kLevelCount];
  TDMER_UNROLL
  for (int c = 0; c < kPolicyChannels; ++c) {
    tabulate_equalized(counts[c], from.height * from.width, 8 * c, tables[c]);
  }
  const int64_t values = from.values();
#pragma GCC unroll 4
  for (int64_t i = 0; i < values; i += kPolicyChannels) {
    const uint32_t pixel = load_pixel(from.data + i);
    store(to.data + i,
          tables[0][pixel & 255] | tables[1][pixel >> 8 & 255] | tables[2][pixel >> 16 & 255]);
  }
}

}  // namespace
}  // namespace tdmer::cpu::TDMER_ISA
