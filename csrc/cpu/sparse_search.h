// Chooses a block's extent, and which of its entries to round down. Each extent has its own priors,
// and so its own rounding, so the vector lanes try different extents on the same entry.
//
// Prices here leave out the error of rounding to nearest, which is the same for all extents.
#pragma once

#include "cpu/sparse_forward.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

constexpr int kShortExtents = kExtents - kTrials;  // these are tried together, and the rest too
constexpr int16_t kNever = 1 << 14;                // more than any token's price

constexpr int kScoreLanes = kLanes < 8 ? 8 : 16;
typedef int16_t Scores __attribute__((vector_size(2 * kScoreLanes)));

// A block's tokens by diagonal and lane, with zeros past its extent.
struct TokenPlane {
  alignas(32) int16_t at[kDiagonals][kTile];
};

TDMER_INLINE uint32_t distribution_of(const Tables& tables, uint16_t score) {
  return tables.distribution_starts[score >> kScoreShift] / kStates;
}

// An entry, which may be rounded to nearest or else down to the token before.
struct Choice {
  int16_t penalty;  // the error that rounding down adds
  uint8_t token;
  uint8_t price_row;  // in `Tables::price_steps`
};
constexpr int kTokenRow = 2;  // of token 0
constexpr Choice kOutside = {kNever, 0, kTokenRow - 1};

// A vector holds the trials of one entry, or of two neighbours on a diagonal. The second neighbour
// may be outside the block.
#if defined(TDMER_AVX2) || defined(TDMER_AVX512)
constexpr int kEntries = 2;
#else
constexpr int kEntries = 1;
#endif
typedef int16_t Trials __attribute__((vector_size(2 * kEntries * kTrials)));

struct Options {
  Trials token, nearest_price, lower_price;
};

#if defined(TDMER_AVX2) || defined(TDMER_AVX512)

TDMER_INLINE Trials halves(const int16_t* first, const int16_t* second) {
  return (Trials)_mm256_set_m128i(load<__m128i>(second), load<__m128i>(first));
}
TDMER_INLINE Trials for_each_entry(const int16_t* trials) { return halves(trials, trials); }

// A load that spans two recent stores would wait until they had retired.
TDMER_INLINE Trials load_recent(const int16_t* trials) {
  const int16_t* second = trials + kTrials;
  asm("" : "+r"(second));
  return halves(trials, second);
}

// Within each half, a lane's two bytes say which bytes it gets.
TDMER_INLINE Trials pick(Trials from, Trials places) {
  return (Trials)_mm256_shuffle_epi8((__m256i)from, (__m256i)places);
}

TDMER_INLINE Trials for_each_trial(const int16_t* entries) {
  const Trials places = (Trials)_mm256_set_m128i(_mm_set1_epi16(0x0302), _mm_set1_epi16(0x0100));
  return pick((Trials)_mm256_set1_epi32(load<int32_t>(entries)), places);
}

// A binary search finds each score's group of three distributions, and shuffles look up the rest.
TDMER_INLINE Options options_of(const Tables& tables, const Choice& first, const Choice& second,
                                Trials scores) {
  const int16_t* const ends = tables.score_limits[2];
  Trials group = 0x0100 + ((scores > ends[3]) & 0x0808);
  group += (scores > pick(for_each_entry(ends + 1), group)) & 0x0404;
  group += (scores > pick(for_each_entry(ends), group)) & 0x0202;
  const Trials past[2] = {scores > pick(for_each_entry(tables.score_limits[0]), group),
                          scores > pick(for_each_entry(tables.score_limits[1]), group)};
  const auto* const a = tables.price_steps + first.price_row;
  const auto* const b = tables.price_steps + second.price_row;
  const auto price = [&](int row) {
    const auto step = [&](int i) { return pick(halves(a[row][i], b[row][i]), group); };
    return step(0) + (step(1) & past[0]) + (step(2) & past[1]);
  };
  const Trials both = (Trials)_mm256_blend_epi32(_mm256_set1_epi32(load<int32_t>(&first)),
                                                 _mm256_set1_epi32(load<int32_t>(&second)), 0xf0);
  constexpr int16_t kPenalty = 0x0100, kToken = -256 + 2;  // a negative byte picks zero
  return {pick(both, Trials{} + kToken), price(0), price(-1) + pick(both, Trials{} + kPenalty)};
}

#else

TDMER_INLINE Trials for_each_entry(const int16_t* trials) { return load<Trials>(trials); }
TDMER_INLINE Trials load_recent(const int16_t* trials) { return load<Trials>(trials); }
TDMER_INLINE Trials for_each_trial(const int16_t* entries) { return Trials{} + *entries; }

TDMER_INLINE Options options_of(const Tables& tables, const Choice& choice, const Choice&,
                                Trials scores) {
  Trials nearest{}, lower{};
  TDMER_UNROLL
  for (int i = 0; i < kTrials; ++i) {
    const int16_t* const prices = tables.prices[distribution_of(tables, scores[i])];
    nearest[i] = prices[choice.token];
    lower[i] = prices[max(choice.token - 1, 0)];
  }
  return {Trials{} + static_cast<int16_t>(choice.token), nearest, lower + choice.penalty};
}

#endif

// From 12 on, a token's base is 8 plus a power of two, which a float's exponent finds.
TDMER_INLINE Ints tokens_of(Ints magnitudes) {
  const Ints small = min(magnitudes, Ints{} + 6) - (magnitudes > 7);
  const Ints large = ((Ints)to_floats(magnitudes - 8) >> 23) - 127 + 6;
  return max(small, min(large, Ints{} + (kTokens - 1)));
}

// The running prices of one vector of extents.
struct Totals {
  typedef uint32_t Sums __attribute__((vector_size(sizeof(Trials))));
  Sums parts[2] = {};  // of the even trials, and of the odd

  TDMER_INLINE void add(Trials prices) {
    parts[0] += (Sums)prices & 0xffff;
    parts[1] += (Sums)prices >> 16;
  }
  TDMER_INLINE int32_t of(int trial) const {
    int32_t sum = 0;
    for (int i = 0; i < kEntries; ++i) sum += parts[trial % 2][(i * kTrials + trial) / 2];
    return sum;
  }
};

// It lives in scratch, and serves any number of blocks after one `reset`.
class Search {
 public:
  void reset() {
    for (auto& row : choices_) {
      for (Choice& choice : row) choice = kOutside;
    }
    memset(savings_, 0, sizeof savings_);
    for (int diagonal = -2; diagonal < kDiagonals; ++diagonal) {
      for (Rounding& rounding : roundings_) {
        memset(rounding.tokens_at(diagonal, -2), 0, 2 * kTrials * sizeof(int16_t));
        memset(rounding.tokens_at(diagonal, end_lane(diagonal)), 0, 3 * kTrials * sizeof(int16_t));
      }
    }
  }

  // Replaces `mean`, the previous tile's, with this block's.
  void read(const Block& core, int32_t inverse_step, int32_t& mean) {
    const auto in_steps = [&](auto value) {
      return round_off(max(value, -value) * inverse_step, kStepShift);
    };
    for (int v = 0; v < kTile; ++v) {
      for (int u = 0; u < kTile; u += kLanes) {
        const Ints entries = load<Ints>(core.at[v] + u), exact = in_steps(entries);
        const Ints nearest = round_off(exact, kFractionBits), tokens = tokens_of(nearest);
        const Ints error = exact - (nearest << kFractionBits);
        const Ints penalty = (2 * error + (1 << kFractionBits)) << kFractionBits;
        // Within one token the price is the same, so rounding down cannot pay.
        const Ints may_lower = tokens_of(max(nearest - 1, Ints{})) < tokens;
        store(choices_[v] + v + u,
              (may_lower ? penalty : Ints{} + kNever) | tokens << 16 | (tokens + kTokenRow) << 24);
        store(levels_[v] + v + u, 2 * nearest - (entries >> 31));
        const Ints dropped = min(exact, Ints{} + kLargestDropped);
        store(savings_[v] + v + u, dot_pairs(dropped, dropped) - dot_pairs(error, error & 0xffff));
      }
    }
    const int32_t first = core.at[0][0], size = round_off(in_steps(first), kFractionBits);
    const int32_t change = (first < 0 ? -size : size) - mean, magnitude = max(change, -change);
    mean += change;
    const int token = tokens_of(Ints{} + magnitude)[0];
    choices_[0][0] = {kNever, static_cast<uint8_t>(token), static_cast<uint8_t>(token + kTokenRow)};
    levels_[0][0] = 2 * magnitude + (change < 0);
  }

  // The cheapest, and the smallest of equals. Only an extent that cannot win is left unfinished.
  int choose_extent(const Tables& tables, int kind, bool is_first, const int16_t* extent_prices,
                    const TokenPlane& previous_channel) {
    // For the diagonals from each one on: the price of dropping them, and a floor under any price.
    int32_t dropped[kColumns], floors[kColumns];
    sum_savings(tables.cheapest_token, dropped, floors);
    Totals totals[2];
    int best = 0;
    int32_t best_price = INT32_MAX;
    for (int extent = 0, diagonal = 0; extent < kExtents; ++extent) {
      const int set = extent >= kShortExtents;
      if (set) {
        int32_t least = INT32_MAX;
        for (int longer = extent; longer < kExtents; ++longer) {
          least = min(least, totals[1].of(trial_of(longer)) + extent_prices[longer]);
        }
        if (least + floors[diagonal] >= best_price) break;
      }
      for (; diagonal < tables.diagonal_counts[extent]; ++diagonal) {
        const auto& weights = tables.weights[kind][diagonal];
        alignas(32) int16_t shared[2 * kTile] = {};  // the part of a score that no extent changes
        for (int lane = 0; lane < kTile; lane += kScoreLanes) {
          const auto at = [lane](const int16_t* row) { return load<Scores>(row + lane); };
          store(shared + lane, Scores(at(weights[kConstant]) +
                                      at(weights[kChannel]) * at(previous_channel.at[diagonal])));
        }
        const int16_t* const priors =
            tables.trial_priors[kind][diagonal == 0 && is_first ? kFirstMean : diagonal];
        if (!set) round(tables, weights, shared, priors, diagonal, roundings_[0], totals[0]);
        round(tables, weights, shared, priors + kTrials, diagonal, roundings_[1], totals[1]);
      }
      const int32_t price =
          totals[set].of(trial_of(extent)) + extent_prices[extent] + dropped[diagonal];
      best = price < best_price ? extent : best;
      best_price = min(price, best_price);
    }
    return best;
  }

  // Calls emit(distribution, token, level) for each coded entry. `level` is twice the nearest
  // magnitude, plus one if the entry is negative.
  template <class Emit>
  TDMER_INLINE void replay(const Tables& tables, int extent, TokenPlane& tokens, Emit emit) {
    Rounding& rounding = roundings_[extent >= kShortExtents];
    const int trial = trial_of(extent), diagonals = tables.diagonal_counts[extent];
    tokens = {};
    for (int diagonal = 0; diagonal < diagonals; ++diagonal) {
      for (int lane = first_lane(diagonal); lane < end_lane(diagonal); ++lane) {
        const int token = tokens.at[diagonal][lane] = rounding.tokens_at(diagonal, lane)[trial];
        emit(distribution_of(tables, rounding.scores[diagonal][lane * kTrials + trial]), token,
             levels_[lane][diagonal]);
      }
    }
  }

 private:
  static constexpr int kColumns = kDiagonals + 1;

  // What one vector of extents chose. Zeros lie beside each diagonal, and before the first.
  struct Rounding {
    static constexpr int kStride = (kTile + 6) * kTrials;
    alignas(32) int16_t tokens[(kDiagonals + 2) * kStride + 2 * kTrials];
    int16_t scores[kDiagonals][kStride];

    TDMER_INLINE int16_t* tokens_at(int diagonal, int lane) {
      return tokens + (diagonal + 2) * kStride + (lane + 2) * kTrials;
    }
  };

  static constexpr int trial_of(int extent) {
    return extent < kShortExtents ? extent : extent - kShortExtents;
  }

  // A coded entry costs at least its saving if it becomes zero, or else the cheapest other token.
  TDMER_INLINE void sum_savings(int32_t cheapest, int32_t* dropped, int32_t* floors) const {
    for (int diagonal = 0; diagonal < kColumns; diagonal += kLanes) {
      Ints sum{}, least{};
      for (const auto& row : savings_) {
        const Ints savings = load<Ints>(row + diagonal);
        sum += savings;
        least += min(savings, Ints{} + cheapest);
      }
      store(dropped + diagonal, sum);
      store(floors + diagonal, least);
    }
    for (int diagonal = kDiagonals - 1; diagonal > 0; --diagonal) {
      dropped[diagonal] += dropped[diagonal + 1];
      floors[diagonal] += floors[diagonal + 1];
    }
  }

  TDMER_INLINE void round(const Tables& tables, const int16_t (&weights)[kWeights][kTile],
                          const int16_t* shared, const int16_t* priors, int diagonal,
                          Rounding& rounding, Totals& running) const {
    const Trials prior = for_each_entry(priors);
    Totals totals = running;  // in registers
    for (int lane = first_lane(diagonal); lane < end_lane(diagonal); lane += kEntries) {
      int16_t* const own = rounding.tokens_at(diagonal, lane);
      const int16_t *const last = own - Rounding::kStride, *const before = last - Rounding::kStride;
      const auto weight = [&](Weight which) { return for_each_trial(weights[which] + lane); };
      const Trials scores =
          prior + for_each_trial(shared + lane) + weight(kCorner) * load_recent(before - kTrials) +
          weight(kFar) * (load<Trials>(before) + load<Trials>(before - 2 * kTrials)) +
          weight(kNear) * (load_recent(last) + load_recent(last - kTrials));
      const Options options =
          options_of(tables, choices_[lane][diagonal], choices_[lane + 1][diagonal], scores);
      store(own, Trials(options.token + (options.lower_price < options.nearest_price)));
      store(rounding.scores[diagonal] + lane * kTrials, scores);
      totals.add(min(options.lower_price, options.nearest_price));
    }
    running = totals;
  }

  // By lane and diagonal.
  alignas(64) Choice choices_[kTile + 1][kColumns];
  int32_t levels_[kTile][kColumns];
  int32_t savings_[kTile][kColumns];  // the error that dropping an entry adds
  Rounding roundings_[2];
};

}  // namespace
}  // namespace tdmer::cpu::TDMER_ISA
