// libFuzzer's entry to the SparseTucker decoder. An input is C - 1, H - 1, W - 1 and then a code.
#include <cstdlib>
#include <vector>

#include "cpu/kernels.h"
#include "tables_file.h"

using namespace tdmer;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  static const auto tables = read_tables(getenv("TDMER_TABLES"));
  if (size < 3) return 0;
  const Shape shape{input[0] % 6 + 1, input[1] % 80 + 1, input[2] % 80 + 1, 0, 2990};
  const std::vector<uint8_t> code(input + 3, input + size);
  const auto padded = [](int64_t side) { return (side + 15) / 16 * 16; };
  std::vector<uint8_t> pixels(shape.channels * shape.height * shape.width);
  std::vector<int32_t> levels(shape.channels * padded(shape.height) * padded(shape.width));

  const int64_t start = 0, stop = code.size();
  uint8_t damaged = 0;
  void* const scratch = aligned_alloc(64, cpu::TDMER_ISA::sparse_decode_scratch_bytes(shape));
  cpu::TDMER_ISA::sparse_decode({shape, tables.get(), 1, code.data(), stop, &start, &stop,
                                 pixels.data(), &damaged, size % 2 ? levels.data() : nullptr},
                                0, scratch);
  free(scratch);
  return 0;
}
