// The Resample kernel. It waits on memory, so the baseline's vectors serve every instruction set.
#include "ir/fused/resample.h"

#include <limits>
#include <utility>

#include "targets/cpu/kernel.h"
#include "targets/cpu/machine/simd.h"
#include "targets/cpu/nest.h"

namespace sardonyx::cpu {
namespace {

// Enough for a volume, and for an image among a batch.
constexpr int kMaxAxes = 3;
// The data, then the positions and the weights of each axis, and the result.
constexpr int kResult = 1 + 2 * kMaxAxes;
using Points = Nest<kResult + 1>;
// A shorter row, such as an image's colours, does not repay finding its taps.
constexpr int64_t kShortestBlend = 8;
// Rows that are blended in one pass: a bicubic sample's.
constexpr int kMaxTerms = 16;
// Products that are worth handing to another thread.
constexpr int64_t kResampleGrain = 16 << 10;

template <class T>
struct TapTable {
  const int64_t* positions;
  const T* weights;
  int64_t position_stride;
  int64_t weight_stride;
  int64_t taps;
  uint64_t extent;  // of the data's axis
  int64_t data_stride;
};

template <class T, bool kMax>
class Resampler {
 public:
  explicit Resampler(const Launch& launch) : launch_(launch) {
    const Shape& shape = launch.outputs[0].shape;
    axes_ = static_cast<int>(launch.inputs.size() / 2);
    for (int axis = 0; axis < axes_; ++axis) {
      const Argument& positions = launch.inputs[1 + 2 * axis];
      const Argument& weights = launch.inputs[2 + 2 * axis];
      tables_[axis] = {nullptr,
                       nullptr,
                       positions.strides.back(),
                       weights.strides.back(),
                       positions.shape.back(),
                       static_cast<uint64_t>(launch.inputs[0].shape[shape.size() + axis]),
                       launch.inputs[0].strides[shape.size() + axis]};
    }
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      Points::Axis next{shape[axis]};
      for (size_t i = 0; i < launch.inputs.size(); ++i) next.strides[i] = launch.inputs[i].strides[axis];
      next.strides[kResult] = launch.outputs[0].strides[axis];
      rows_.push(next);
    }
    for (int i = 1; rows_.rank > 0 && i <= 2 * axes_; ++i)
      shares_taps_ &= rows_.axes[rows_.rank - 1].strides[i] == 0;
    if (axes_ == 1 && rows_.rank > 1 && rows_.axes[rows_.rank - 1].extent < kShortestBlend) {
      shares_taps_ = false;
      row_ = rows_.take(rows_.rank - 2);
    } else if (shares_taps_ || axes_ == 1) {
      row_ = rows_.take_last();
    } else {
      shares_taps_ = true;  // each point is a row
    }
  }

  void run(ThreadPool& pool) {
    T* const output = reinterpret_cast<T*>(launch_.outputs[0].data);
    data_ = reinterpret_cast<const T*>(launch_.inputs[0].data);
    for (int axis = 0; axis < axes_; ++axis) {
      tables_[axis].positions = reinterpret_cast<const int64_t*>(launch_.inputs[1 + 2 * axis].data);
      tables_[axis].weights = reinterpret_cast<const T*>(launch_.inputs[2 + 2 * axis].data);
    }
    int64_t work = row_.extent;
    for (int axis = 0; axis < axes_; ++axis)
      work = std::min(work * std::clamp<int64_t>(tables_[axis].taps, 1, kMaxTerms), kResampleGrain);
    pool.split(rows_.size(), kResampleGrain / work, [&](int64_t begin, int64_t end, int) {
      Points::Cursor cursor(rows_, begin);
      for (; begin < end; ++begin, cursor.advance()) {
        T* const out = output + cursor[kResult];
        if (shares_taps_) {
          Blend blend{out};
          collect<0>(blend, cursor.offsets(), data_ + cursor[0], 1);
          flush(blend);
          for (int64_t i = 0; kMax && blend.has_zero_term && i < row_.extent; ++i)
            out[i] = combine(out[i], T{0});
        } else if (tables_[0].taps == 2) {
          interpolate_row<2>(out, cursor.offsets());
        } else {
          interpolate_row<0>(out, cursor.offsets());
        }
      }
    });
  }

 private:
  static constexpr T kNothing = kMax ? -std::numeric_limits<T>::infinity() : 0;

  // Weighted rows of the data that are still to be combined into a row of the output.
  struct Blend {
    explicit Blend(T* row) : out(row) {}
    T* out;
    bool started = false;
    bool has_zero_term = false;
    int count = 0;
    const T* sources[kMaxTerms];
    T weights[kMaxTerms];
  };

  template <class V>
  static V combine(V total, V term) {
    // NOLINTNEXTLINE(misc-redundant-expression): the test for NaN
    if constexpr (kMax) return term == term ? baseline::max(total, term) : term;
    return total + term;
  }

  template <int kAxis>
  void collect(Blend& blend, const int64_t* offsets, const T* source, T weight) const {
    const TapTable<T>& table = tables_[kAxis];
    const int64_t* positions = table.positions + offsets[1 + 2 * kAxis];
    const T* weights = table.weights + offsets[2 + 2 * kAxis];
    for (int64_t tap = 0; tap < table.taps; ++tap) {
      const int64_t position = positions[tap * table.position_stride];
      if (static_cast<uint64_t>(position) >= table.extent) continue;
      const T* tapped = source + position * table.data_stride;
      const T product = weight * weights[tap * table.weight_stride];
      if constexpr (kAxis + 1 < kMaxAxes) {
        if (kAxis + 1 < axes_) {
          collect<kAxis + 1>(blend, offsets, tapped, product);
          continue;
        }
      }
      if (product == 0) {
        blend.has_zero_term = true;
        continue;
      }
      if (blend.count == kMaxTerms) flush(blend);
      blend.sources[blend.count] = tapped;
      blend.weights[blend.count++] = product;
    }
  }

  void flush(Blend& blend) const {
    using baseline::load;
    constexpr int kLanes = baseline::kLanes<T>;
    constexpr int kVectors = 4;  // independent sums, which hide an addition's latency
    const int64_t stride = row_.strides[0];
    const int64_t extent = row_.extent;
    const int count = std::exchange(blend.count, 0);
    const bool started = std::exchange(blend.started, true);
    T* out = blend.out;
    int64_t i = 0;
    for (; stride == 1 && i + kVectors * kLanes <= extent; i += kVectors * kLanes) {
      baseline::Vector<T> totals[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        totals[v] = started ? load(out + i + v * kLanes) : baseline::splat(kNothing);
      for (int term = 0; term < count; ++term) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          totals[v] = combine(totals[v], load(blend.sources[term] + i + v * kLanes) * blend.weights[term]);
        }
      }
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) baseline::store(out + i + v * kLanes, totals[v]);
    }
    for (; i < extent; ++i) {
      T total = started ? out[i] : kNothing;
      for (int term = 0; term < count; ++term)
        total = combine(total, blend.sources[term][i * stride] * blend.weights[term]);
      out[i] = total;
    }
  }

  // Along the one axis that is resampled, where each point has taps of its own. kTaps is their count, or 0.
  template <int kTaps>
  void interpolate_row(T* out, const int64_t* offsets) const {
    const TapTable<T> table = tables_[0];
    const Points::Axis row = row_;
    const T* source = data_ + offsets[0];
    const int64_t* positions = table.positions + offsets[1];
    const T* weights = table.weights + offsets[2];
    for (int64_t i = 0; i < row.extent; ++i) {
      T total = kNothing;
#pragma GCC unroll 2
      for (int64_t tap = 0; tap < (kTaps ? kTaps : table.taps); ++tap) {
        const int64_t position = positions[i * row.strides[1] + tap * table.position_stride];
        if (static_cast<uint64_t>(position) >= table.extent) continue;
        const T weight = weights[i * row.strides[2] + tap * table.weight_stride];
        total = combine(total,
                        weight == 0 ? 0 : source[i * row.strides[0] + position * table.data_stride] * weight);
      }
      out[i * row.strides[kResult]] = total;
    }
  }

  const Launch& launch_;
  const T* data_ = nullptr;
  int axes_;
  TapTable<T> tables_[kMaxAxes];
  Points rows_;
  Points::Axis row_;
  bool shares_taps_ = true;
};

template <class T, bool kMax>
struct ResampleKernel final : Kernel {
  using Kernel::Kernel;

  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    return make_command({}, [this, resampler = Resampler<T, kMax>(launch)](const ScratchMemory&) mutable {
      resampler.run(*machine_.pool);
    });
  }
};

template <class T>
std::unique_ptr<runtime::Kernel> make_for(ir::Reduction op, const Machine& machine) {
  if (op == ir::Reduction::Max) return std::make_unique<ResampleKernel<T, true>>(machine);
  return std::make_unique<ResampleKernel<T, false>>(machine);
}

const KernelRegistration resample_kernel(
    typeid(ir::Resample),
    [](const ir::Node& node, const Machine& machine) {
      const ir::Reduction op = node.as<ir::Resample>()->op;
      return node.inputs[0].dtype() == DType::Float64 ? make_for<double>(op, machine)
                                                      : make_for<float>(op, machine);
    },
    [](const ir::Primitive&, const ir::Values& inputs) { return inputs.size() <= 1 + 2 * kMaxAxes; });

}  // namespace
}  // namespace sardonyx::cpu
