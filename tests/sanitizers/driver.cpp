// Runs every op of a kernel table on heap buffers of exactly the promised size, with both sound
// and hostile contents, so that ASan and UBSan see any stray access.
// Usage: driver LEVEL CASES TABLES [PEER], where LEVEL is a CPU level or "emulated". PEER is
// another CPU level, whose bytes and pixels must match.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "cpu/dispatch.h"
#include "float_case.h"
#include "helpers.h"
#include "params.h"
#include "tables_file.h"

using namespace tdmer;

namespace {

class Case {
 public:
  Case(const KernelTable& kernels, const KernelTable* peer, const sparse::Tables& tables,
       Shape shape)
      : kernels_(kernels),
        peer_(peer),
        tables_(tables),
        shape_(shape),
        columns_(shape.channels + shape.height + shape.width),
        image_bytes_(shape.channels * shape.height * shape.width),
        code_bytes_((kWeightBytes + columns_) * shape.rank),
        pixels_(random_bytes(kCount * image_bytes_)),
        codes_(kCount * code_bytes_) {}

  void run() {
    fit();
    for (const bool damaged : {false, true}) {
      is_damaged_ = damaged;
      decode();
      for (int type = 0; type < 4; ++type) batch(static_cast<OutputType>(type));
      codes_ = random_bytes(codes_.size());
    }
    shape_.rank = 0;
    shape_.inverse_step = between(0, 1) ? 1 << 14 : between(600, 6000);
    is_damaged_ = false;
    sparse_encode();
    for (const bool damaged : {false, true}) {
      is_damaged_ = damaged;
      for (int i = 0; damaged && i < 3; ++i) codes_[between(0, codes_.size() - 1)] = generator();
      sparse_decode();
      batch(OutputType::kUint8);
      batch(OutputType::kFloat32);
    }
    policy();
  }

 private:
  template <class Params>
  void launch(Op op, Kernel<Params> kernel, int64_t count, const Params& params,
              const KernelTable* table = nullptr) {
    launch_on(table ? *table : kernels_, op, kernel, count, params);
  }

  // After a launch that wrote `out`: the peer's bytes may differ by `slack`, and few do.
  template <class Params>
  void compare(Op op, Kernel<Params> kernel, int64_t count, const Params& params,
               std::vector<uint8_t>& out, int slack) {
    if (!peer_ || is_damaged_) return;
    const std::vector<uint8_t> own = out;
    launch(op, kernel, count, params, peer_);
    size_t differing = 0;
    for (size_t i = 0; i < out.size(); ++i) {
      require(std::abs(own[i] - out[i]) <= slack, "the peer's output is close");
      differing += own[i] != out[i];
    }
    require(differing <= 4 + out.size() / 20, "most of the peer's output is equal");
  }

  Images images() const {
    const auto [channels, height, width, rank, inverse_step] = shape_;
    return {pixels_.data(), kCount, image_bytes_, height * width, width, 1};
  }

  // Checks the error against the decoded pixels, so the run cannot pass by doing nothing.
  void fit() {
    std::vector<float> start(shape_.rank * columns_), factors(kCount * start.size()),
        errors(kCount);
    for (float& value : start) value = (between(-100, 100) + 0.5f) / 100;
    const std::vector<Sweep> schedule = {{1e-5f, 0.5f}, {1e-5f, 0}};
    const Recipe recipe{start.data(), schedule.data(), 2};
    launch(Op::kCpAls, &KernelTable::cp_als, kCount, {shape_, images(), recipe, factors.data()});
    require(std::all_of(factors.begin(), factors.end(), [](float x) { return std::isfinite(x); }),
            "factors are finite");
    factors[between(0, factors.size() - 1)] = NAN;
    factors[between(0, factors.size() - 1)] = INFINITY;
    launch(Op::kQuantize, &KernelTable::quantize, kCount,
           {shape_, kCount, factors.data(), codes_.data()});
    launch(Op::kEncode, &KernelTable::encode, kCount,
           {shape_, images(), recipe, codes_.data(), errors.data()});

    std::vector<uint8_t> decoded(pixels_.size());
    launch(Op::kReconstruct, &KernelTable::reconstruct, kCount,
           {shape_, kCount, kCount, codes_.data(), nullptr, decoded.data()});
    double residual = 0, energy = 0;
    for (int64_t i = 0; i < image_bytes_; ++i) {
      residual += std::pow(pixels_[i] - decoded[i], 2);
      energy += std::pow(pixels_[i], 2);
    }
    require(std::abs(errors[0] - std::sqrt(residual / std::max(energy, 1.0))) < 1e-3,
            "the error is that of the decoded image");
    require(errors[0] < 0.9f, "the fit explains some of the image");
  }

  void decode() {
    const std::vector<int64_t> index = {kCount - 1, or_wild<int64_t>(kCount), 0};
    std::vector<uint8_t> out(index.size() * image_bytes_);
    const ReconstructParams params{shape_,        int64_t(index.size()), kCount,
                                   codes_.data(), index.data(),          out.data()};
    launch(Op::kReconstruct, &KernelTable::reconstruct, index.size(), params);
    compare(Op::kReconstruct, &KernelTable::reconstruct, index.size(), params, out, 1);
  }

  // Noise at the finest step comes near the streams' capacity.
  void sparse_encode() {
    using namespace sparse;
    const auto parts = [](int64_t whole, int64_t part) { return (whole + part - 1) / part; };
    const int64_t streams = parts(shape_.height, kStripHeight);
    const int64_t tiles =
        std::min<int64_t>(2, parts(shape_.height, kTile)) * parts(shape_.width, kTile);
    const int64_t capacity = kStreamSlack + tiles * shape_.channels * kMaxBlockBytes;
    std::vector<uint8_t> slots(kCount * streams * capacity), codes;
    std::vector<int32_t> lengths(kCount * streams);
    const SparseEncodeParams params{shape_, &tables_, images(), slots.data(), lengths.data()};
    launch(Op::kSparseEncode, &KernelTable::sparse_encode, kCount, params);
    compare(Op::kSparseEncode, &KernelTable::sparse_encode, kCount, params, slots, 0);
    for (int64_t first = 0; first < kCount * streams; first += streams) {
      for (int64_t i = 0; i < kLengthBytes * (streams - 1); ++i) {
        codes.push_back(lengths[first + i / kLengthBytes] >> 8 * (i % kLengthBytes));
      }
      for (int64_t i = first; i < first + streams; ++i) {
        codes.insert(codes.end(), &slots[i * capacity], &slots[i * capacity] + lengths[i]);
      }
      ends_.push_back(codes.size());
    }
    codes_ = std::vector<uint8_t>(codes.begin(), codes.end());  // with no spare capacity
  }

  void sparse_decode() {
    const std::vector<int64_t> starts = {0, ends_[0], or_wild<int64_t>(1)};
    const std::vector<int64_t> stops = {ends_[0], ends_[1], or_wild<int64_t>(ends_[1])};
    const int64_t count = starts.size();
    const auto padded = [](int64_t side) { return (side + 15) / 16 * 16; };
    std::vector<uint8_t> out(count * image_bytes_), damaged(count);
    std::vector<int32_t> levels(count * shape_.channels * padded(shape_.height) *
                                padded(shape_.width));
    const SparseDecodeParams params{shape_,
                                    &tables_,
                                    count,
                                    codes_.data(),
                                    int64_t(codes_.size()),
                                    starts.data(),
                                    stops.data(),
                                    out.data(),
                                    damaged.data(),
                                    between(0, 1) ? levels.data() : nullptr};
    launch(Op::kSparseDecode, &KernelTable::sparse_decode, count, params);
    if (is_damaged_) return;
    double residual = 0;
    for (size_t i = 0; i < pixels_.size(); ++i) residual += std::pow(pixels_[i] - out[i], 2);
    require(!damaged[0] && !damaged[1], "fresh codes are sound");
    require(std::sqrt(residual / pixels_.size()) < 1.0 * sparse::kStepScale / shape_.inverse_step,
            "the error is under a step");
    SparseDecodeParams sound = params;
    sound.count = kCount;
    compare(Op::kSparseDecode, &KernelTable::sparse_decode, kCount, sound, out, 1);
  }

  // The arena holds two raw images, any ends, then two codes; the table is sound for uint8 output.
  void batch(OutputType type) {
    const int64_t coded_offset = pixels_.size() + 4 * ends_.size();
    std::vector<uint8_t> arena(coded_offset + codes_.size());
    std::copy(pixels_.begin(), pixels_.end(), arena.begin());
    std::copy(codes_.begin(), codes_.end(), arena.begin() + coded_offset);
    const bool sound = type == OutputType::kUint8;
    const auto field = [&](int64_t value) { return sound ? value : or_wild<int64_t>(value); };
    for (size_t i = 0; i < ends_.size(); ++i) {
      const int32_t end = sound ? ends_[i] : or_wild<int32_t>(ends_[i]);
      memcpy(&arena[pixels_.size() + 4 * i], &end, 4);
    }
    const std::vector<ClassRow> classes = {
        {7, field(0), field(kCount), field(0), field(pixels_.size()), field(coded_offset)}};
    const std::vector<int64_t> new_labels(kCount, 8), index = {field(0), 3, field(4), 5, field(6)};
    const int64_t count = index.size();

    BatchParams params{};
    const bool resizes = between(0, 1);
    params.out_height = resizes ? between(1, 40) : shape_.height;
    params.out_width = resizes ? between(1, 40) : shape_.width;
    std::vector<Crop> crops(count);
    for (Crop& crop : crops) {
      crop = {or_wild<int32_t>(between(-5, 5)), or_wild<int32_t>(between(-5, 5)),
              or_wild<int32_t>(shape_.height), or_wild<int32_t>(shape_.width), or_wild<int32_t>(1)};
    }
    const std::vector<float> brightness = {1.2f, 0.8f, NAN, INFINITY, -1};
    const int value_bytes = sound ? 1 : type == OutputType::kFloat32 ? 4 : 2;
    std::vector<uint8_t> out(count * shape_.channels * params.out_height * params.out_width *
                             value_bytes);
    std::vector<int64_t> labels(count);
    std::vector<Kind> kinds(count);

    params.shape = shape_;
    params.count = count;
    params.index = index.data();
    params.arena = arena.data();
    params.arena_bytes = arena.size();
    params.classes = classes.data();
    params.class_count = classes.size();
    params.stored = 2 * kCount;
    params.tables = shape_.inverse_step ? &tables_ : nullptr;
    params.new_images = images();
    params.new_labels = new_labels.data();
    params.crops = between(0, 3) ? crops.data() : nullptr;
    params.brightness = between(0, 3) ? brightness.data() : nullptr;
    std::fill_n(params.scale, kMaxChannels, 1.0f);
    params.out_type = type;
    params.out = out.data();
    params.labels = labels.data();
    params.kinds = kinds.data();
    launch(Op::kBatch, &KernelTable::batch, count, params);
    require(!sound || labels == std::vector<int64_t>{7, 7, 8, 8, -1}, "labels follow positions");
    if (sound) compare(Op::kBatch, &KernelTable::batch, count, params, out, 2);
  }

  // Each kind of transform and an unknown one come first once. The last image is only copied.
  void policy() {
    constexpr int64_t kKinds = static_cast<int>(TransformKind::kCutout) + 2, kDepth = 2;
    constexpr int64_t count = kKinds + 1;
    shape_ = {kPolicyChannels, shape_.height, shape_.width, 0};
    const int64_t area = shape_.height * shape_.width, values = kPolicyChannels * area;
    const std::vector<uint8_t> pixels = random_bytes(count * values);
    const bool planar = between(0, 1);
    std::vector<Transform> transforms(count * kDepth);
    for (int64_t i = 0; i < kKinds * kDepth; ++i) {
      const int32_t kind = i % kDepth ? or_wild<int32_t>(between(0, kKinds)) : i / kDepth;
      const int64_t reach = between(0, 1) ? 40 : kTransformUnit;
      const auto argument = [&] { return or_wild<int32_t>(between(-reach, reach)); };
      transforms[i] = {static_cast<TransformKind>(kind), argument(), argument(), argument()};
    }
    std::vector<float> out(count * values, -1);
    const int64_t step = planar ? 1 : kPolicyChannels;
    const Images images{pixels.data(), count, values, planar ? area : 1, shape_.width * step, step};
    const PolicyParams params{shape_, images, transforms.data(), kDepth, {1, 1, 1}, {}, out.data()};
    launch(Op::kPolicy, &KernelTable::policy, count, params);
    require(*std::min_element(out.begin(), out.end()) >= 0, "every value is written");
    require(out.back() == pixels.back(), "an image without transforms keeps its pixels");
    if (!peer_) return;
    const std::vector<float> own = out;
    launch(Op::kPolicy, &KernelTable::policy, count, params, peer_);
    require(own == out, "the peer's policy gives the same pixels");
  }

  const KernelTable& kernels_;
  const KernelTable* peer_;
  const sparse::Tables& tables_;
  Shape shape_;
  const int64_t columns_, image_bytes_, code_bytes_;
  std::vector<uint8_t> pixels_, codes_;
  bool is_damaged_ = false;
  std::vector<int32_t> ends_;  // of SparseTucker codes
};

}  // namespace

int main(int count, char** arguments) {
#ifdef TDMER_EMULATED
  const KernelTable& kernels = cuda::kernels();
  const KernelTable* const peer = nullptr;
#else
  const KernelTable& kernels = cpu::kernels(arguments[1]);
  const KernelTable* const peer = count > 4 ? &cpu::kernels(arguments[4]) : nullptr;
#endif
  std::vector<Shape> shapes = {{3, 32, 32, 12}, {3, 64, 64, 24}, {3, 224, 224, 80}, {1, 1, 1, 1},
                               {4, 1024, 3, 5}, {2, 2, 1024, 3}, {4, 9, 7, 128}};
  for (int extra = atoi(arguments[2]); extra > 0; --extra) {
    shapes.push_back({between(1, 4), between(1, 70), between(1, 70), between(1, 40)});
  }
  const auto tables = read_tables(arguments[3]);
  for (const Shape& shape : shapes) Case(kernels, peer, *tables, shape).run();
  run_float_cases(kernels, atoi(arguments[2]));
  printf("%zu shapes are clean\n", shapes.size());
}
