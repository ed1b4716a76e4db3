// The stream of docs/reference/formats.md. tdmer/ops/_twin_sparse.py defines the arithmetic, and
// _sparse_format.py builds the tables. A block is one channel of a tile; its entries go by
// anti-diagonal, and along a diagonal by row, which is called the lane.
#pragma once

#include <cstdint>

namespace tdmer::sparse {

constexpr int kTile = 16;
constexpr int kStripHeight = 2 * kTile;
constexpr int kGroupChannels = 4;
constexpr int kLengthBytes = 3;
constexpr int kDiagonals = 2 * kTile - 1;
constexpr int kChannelClasses = 3;

constexpr int kExtents = 15;
constexpr int kNoExtent = kExtents;
constexpr int kFirstMean = kDiagonals;
constexpr int kTokens = 16;
constexpr int kEscape = 15, kEscapeBits = 4;

constexpr int kStateBits = 8;
constexpr int kStates = 1 << kStateBits;
constexpr int kDistributions = 36;
constexpr int kScores = 1024, kScoreShift = 2;
enum Weight { kNear, kCorner, kFar, kChannel, kConstant, kWeights };

constexpr int kStepScale = 1 << 16;  // the step is this over `inverse_step`, which is at most 2^14
constexpr int kMaxBlockBytes = 936;
constexpr int kStreamSlack = 8;  // a stream has at most this, and kMaxBlockBytes for each block

// The encoder's fixed point.
constexpr int kCosineBits = 14;
constexpr int kWorkingBits = 4;
constexpr int kFractionBits = 6;
constexpr int kStepShift = 16 + kWorkingBits - kFractionBits;
constexpr int kLargestDropped = 1 << 10;

// The CPU's encoder tries this many extents at once. Entries have three times as many
// distributions.
constexpr int kTrials = 8;

// From a state plus kStates, tANS writes (value + bias) >> (kStateBits + 1) bits. What is left of
// the value, plus `offset`, is the next state's place in `encoder_states`.
struct EncoderStep {
  int16_t bias, offset, is_escaped;
};

struct Tables {
  float cosines[kTile][kTile];          // [frequency][sample]
  float colours[kGroupChannels][4][4];  // [channels - 1][frequency][channel]
  int32_t fixed_cosines[kTile][kTile];
  int32_t fixed_colours[kGroupChannels][4][4];
  int32_t token_codes[kTokens];           // base | raw bits << 16
  int32_t diagonal_counts[kExtents + 1];  // by extent; the last is padding
  int16_t weights[kChannelClasses][kDiagonals][kWeights][kTile];
  int16_t priors[kChannelClasses][kExtents][32];
  uint16_t transitions[kDistributions][kStates];  // symbol | bits << 4 | next state << 8
  int16_t prices[kDistributions][kTokens];
  uint8_t distribution_of[kScores];
  uint8_t extent_distribution[kChannelClasses][16][16];  // [previous tile's][previous channel's]
  uint8_t frequencies[kDistributions][kTokens];
  uint8_t starts[kDistributions][kTokens];
  uint8_t encoder_states[kDistributions][kStates];

  // Two of the above again, in the form that takes a CPU the fewest instructions.
  uint32_t wide_transitions[kDistributions * kStates];  // bits | symbol << 8 | next state << 16
  uint16_t distribution_starts[8 * kScores];            // times kStates, for any score in int16

  // Likewise for the CPU's encoder. Entries' distributions go by [place in a group of
  // three][group].
  int32_t cosine_pairs[kTile / 2][kTile];  // [two samples][frequency]
  int32_t cheapest_token;                  // the lowest price of an entry that is not zero
  int16_t trial_priors[kChannelClasses][32][2 * kTrials];  // the first extents, then the last
  int16_t score_limits[3][kTrials];                        // each distribution's highest score
  int16_t price_steps[2 + kTokens][3][kTrials];  // two rows of zeros, then differences in a group
  EncoderStep encoder_steps[kDistributions * kTokens];
};

}  // namespace tdmer::sparse
