// Finding the exemplar behind a position of a batch, trusting neither the position nor the table.
#pragma once

#include "cpu/simd.h"
#include "params.h"

namespace tdmer::cpu::TDMER_ISA {

struct Slot {
  const ClassRow* row = nullptr;  // null if no sound row holds the position
  bool is_raw = false;
  int64_t number = 0;  // among the row's raw exemplars, or among its codes

  // Where exemplars have these sizes. Null if the exemplar would leave the arena.
  const uint8_t* find(const uint8_t* arena, int64_t arena_bytes, int64_t raw_bytes,
                      int64_t code_bytes) const {
    if (!row) return nullptr;
    const int64_t offset = is_raw ? row->raw_offset : row->coded_offset;
    const int64_t size = is_raw ? raw_bytes : code_bytes;
    if (size == 0 || offset < 0 || number >= (arena_bytes - offset) / size) return nullptr;
    return arena + offset + number * size;
  }
};

inline Slot find_slot(const ClassRow* classes, int64_t class_count, int64_t position) {
  int64_t low = 0, high = class_count;  // ends with `low` past the last row that has begun
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    classes[middle].first <= position ? low = middle + 1 : high = middle;
  }
  if (low == 0) return {};
  const ClassRow& row = classes[low - 1];
  if (row.first < 0 || row.raw_count < 0) return {};
  const int64_t place = position - row.first;
  return place < row.raw_count ? Slot{&row, true, place} : Slot{&row, false, place - row.raw_count};
}

}  // namespace tdmer::cpu::TDMER_ISA
