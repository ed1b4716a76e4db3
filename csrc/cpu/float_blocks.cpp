#include "cpu/float_blocks.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

// Four columns of kLanes adjacent rows.
template <class Type>
TDMER_INLINE void transpose(const uint8_t* from, int64_t column_bytes, float* to, int64_t stride) {
  Quad quads[4][kLanes / 4];
  TDMER_UNROLL
  for (int i = 0; i < 4; ++i) store(quads[i], Type::read(from + i * column_bytes));
  TDMER_UNROLL
  for (int part = 0; part < kLanes / 4; ++part, to += 4 * stride) {
    const Quad a = quads[0][part], b = quads[1][part], c = quads[2][part], d = quads[3][part];
    const Quad low_ab = shuffle<0, 4, 1, 5>(a, b), high_ab = shuffle<2, 6, 3, 7>(a, b);
    const Quad low_cd = shuffle<0, 4, 1, 5>(c, d), high_cd = shuffle<2, 6, 3, 7>(c, d);
    store(to, shuffle<0, 1, 4, 5>(low_ab, low_cd));
    store(to + stride, shuffle<2, 3, 6, 7>(low_ab, low_cd));
    store(to + 2 * stride, shuffle<0, 1, 4, 5>(high_ab, high_cd));
    store(to + 3 * stride, shuffle<2, 3, 6, 7>(high_ab, high_cd));
  }
}

// A side that is no multiple of the step ends with a step that overlaps the one before.
template <class Type>
void read_typed(const uint8_t* from, Axis rows, Axis columns, float* to, int64_t stride) {
  const int64_t row_bytes = rows.stride * Type::kBytes;
  const int64_t column_bytes = columns.stride * Type::kBytes;
  if (columns.stride == 1 && columns.size >= kLanes) {
    for (int64_t y = 0; y < rows.size; ++y, from += row_bytes, to += stride) {
      for (int64_t next = 0; next < columns.size; next += kLanes) {
        const int64_t x = min(next, columns.size - kLanes);
        store(to + x, Type::read(from + x * Type::kBytes));
      }
    }
  } else if (rows.stride == 1 && rows.size >= kLanes && columns.size >= 4) {
    constexpr int kLine = 16;  // columns, so that each line of the cache is written in one go
    for (int64_t first = 0; first < columns.size; first += kLine) {
      for (int64_t next_row = 0; next_row < rows.size; next_row += kLanes) {
        for (int64_t next = first; next < min(first + kLine, columns.size); next += 4) {
          const int64_t y = min(next_row, rows.size - kLanes), x = min(next, columns.size - 4);
          transpose<Type>(from + y * Type::kBytes + x * column_bytes, column_bytes,
                          to + y * stride + x, stride);
        }
      }
    }
  } else {
    for (int64_t y = 0; y < rows.size; ++y, from += row_bytes, to += stride) {
      for (int64_t x = 0; x < columns.size; ++x) to[x] = Type::read_one(from + x * column_bytes);
    }
  }
}

}  // namespace

void read_block(const uint8_t* from, OutputType type, Axis rows, Axis columns, float* to,
                int64_t to_stride) {
  with_float_type(
      type, [&](auto typed) { read_typed<decltype(typed)>(from, rows, columns, to, to_stride); });
}

}  // namespace tdmer::cpu::TDMER_ISA
