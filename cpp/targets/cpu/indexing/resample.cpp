// The Resample kernel. It waits on memory, so the baseline's vectors serve every instruction set.
#include "ir/fused/resample.h"

#include <limits>
#include <tuple>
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
// Independent sums along a row, which hide an addition's latency.
constexpr int kRowVectors = 4;
// The terms of a run of points stay near L1, and a run has several vectors of points.
constexpr int64_t kRunTerms = 4096, kMostPointTerms = 256;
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

bool shares_taps(const Points::Axis& axis) {
  return std::all_of(axis.strides + 1, axis.strides + kResult, [](int64_t stride) { return stride == 0; });
}

// Vectors lie along dense rows that share their taps, as the channels of a pixel do. Without such rows they
// lie along a run of points, whose terms are listed once for all the planes that share them. Both ways add
// the same terms in the same order.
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
      terms_ = std::min(terms_ * std::min(tables_[axis].taps, kResampleGrain), kResampleGrain);
    }
    Points points;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      Points::Axis next{shape[axis]};
      for (size_t i = 0; i < launch.inputs.size(); ++i) next.strides[i] = launch.inputs[i].strides[axis];
      next.strides[kResult] = launch.outputs[0].strides[axis];
      points.push(next);
    }
    rows_ = points;
    if (rows_.rank > 0 && shares_taps(rows_.axes[rows_.rank - 1])) row_ = rows_.take_last();
    if (kMax || (row_.extent >= kShortestRow && row_.strides[0] == 1) || terms_ == 0 ||
        terms_ > kMostPointTerms || element_count(launch.inputs[0].shape) == 0)
      return;
    rows_.rank = 0;
    for (const Points::Axis& axis : std::span(points.axes, points.rank))
      (shares_taps(axis) ? planes_ : rows_).push(axis);
    const bool is_short = rows_.rank > 0 && rows_.axes[rows_.rank - 1].extent < kShortestRow;
    row_ = is_short ? rows_.take(rows_.longest_axis()) : rows_.take_last();
    run_ = std::min(round_down(kRunTerms / terms_, kLanes), round_up(row_.extent, kLanes));
  }

  void run(ThreadPool& pool) {
    T* const output = reinterpret_cast<T*>(launch_.outputs[0].data);
    data_ = reinterpret_cast<const T*>(launch_.inputs[0].data);
    for (int axis = 0; axis < axes_; ++axis) {
      tables_[axis].positions = reinterpret_cast<const int64_t*>(launch_.inputs[1 + 2 * axis].data);
      tables_[axis].weights = reinterpret_cast<const T*>(launch_.inputs[2 + 2 * axis].data);
    }
    if (run_ > 0) return run_by_points(output, pool);
    const int64_t work = std::max<int64_t>(row_.extent * terms_, 1);
    pool.split(rows_.size(), divide_up(kResampleGrain, work), [&](int64_t begin, int64_t end, int) {
      Points::Cursor cursor(rows_, begin);
      for (; begin < end; ++begin, cursor.advance()) {
        Blend blend(output + cursor[kResult]);
        collect<0>(blend, cursor.offsets(), data_ + cursor[0], 1);
        flush(blend);
        for (int64_t i = 0; kMax && blend.has_zero_term && i < row_.extent; ++i)
          blend.out[i] = combine(blend.out[i], T{0});
      }
    });
  }

 private:
  static constexpr T kNothing = kMax ? -std::numeric_limits<T>::infinity() : 0;
  static constexpr int kLanes = baseline::kLanes<T>;
  // A shorter row, such as an image's colours, does not repay finding its taps.
  static constexpr int64_t kShortestRow = int64_t{kRowVectors} * kLanes;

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
    const int64_t stride = row_.strides[0];
    const int64_t extent = row_.extent;
    const int count = std::exchange(blend.count, 0);
    const bool started = std::exchange(blend.started, true);
    T* out = blend.out;
    int64_t i = 0;
    for (; stride == 1 && i + kRowVectors * kLanes <= extent; i += kRowVectors * kLanes) {
      baseline::Vector<T> totals[kRowVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kRowVectors; ++v)
        totals[v] = started ? load(out + i + v * kLanes) : baseline::splat(kNothing);
      for (int term = 0; term < count; ++term) {
#pragma GCC unroll 4
        for (int v = 0; v < kRowVectors; ++v) {
          totals[v] = combine(totals[v], load(blend.sources[term] + i + v * kLanes) * blend.weights[term]);
        }
      }
#pragma GCC unroll 4
      for (int v = 0; v < kRowVectors; ++v) baseline::store(out + i + v * kLanes, totals[v]);
    }
    for (; i < extent; ++i) {
      T total = started ? out[i] : kNothing;
      for (int term = 0; term < count; ++term)
        total = combine(total, blend.sources[term][i * stride] * blend.weights[term]);
      out[i] = total;
    }
  }

  // [term][point]. One that takes no part has a weight of zero.
  struct Terms {
    int64_t offsets[kRunTerms];
    T weights[kRunTerms];
    int64_t end;
  };

  void run_by_points(T* output, ThreadPool& pool) const {
    const int64_t runs = divide_up(row_.extent, run_), planes = planes_.size();
    const int64_t count = rows_.size() * runs * planes;
    pool.split(count, divide_up(kResampleGrain, run_ * terms_), [&](int64_t begin, int64_t end, int) {
      Terms terms;
      while (begin < end) {
        const Points::Cursor row(rows_, begin / planes / runs);
        const int64_t first = begin / planes % runs * run_, points = std::min(run_, row_.extent - first);
        list_terms(row.offsets(), first, points, terms);
        Points::Cursor plane(planes_, begin % planes);
        for (const int64_t stop = std::min(end, round_up(begin + 1, planes)); begin < stop;
             ++begin, plane.advance()) {
          add_terms(terms, data_ + row[0] + plane[0], points,
                    output + row[kResult] + plane[kResult] + first * row_.strides[kResult]);
        }
      }
    });
  }

  template <int kAxes = kMaxAxes>
  [[gnu::noinline]] void list_terms(const int64_t* origin, int64_t first, int64_t points,
                                    Terms& terms) const {
    if constexpr (kAxes > 1) {
      if (axes_ < kAxes) return list_terms<kAxes - 1>(origin, first, points, terms);
    }
    const Points::Axis row = row_;  // which no store can then change
    terms.end = 0;
    for (int64_t term = 0; term < terms_; ++term) {
      TapTable<T> taps[kAxes];
#pragma GCC unroll 3
      for (int64_t axis = kAxes - 1, rest = term; axis >= 0; --axis) {
        TapTable<T>& table = taps[axis] = tables_[axis];
        const int64_t tap = std::exchange(rest, rest / table.taps) % table.taps, array = 1 + 2 * axis;
        table.positions += origin[array] + first * row.strides[array] + tap * table.position_stride;
        table.weights += origin[array + 1] + first * row.strides[array + 1] + tap * table.weight_stride;
      }
      int64_t* const offsets = terms.offsets + terms.end;
      T* const weights = terms.weights + terms.end;
      for (int64_t i = 0; i < points; ++i) {
        int64_t offset = (first + i) * row.strides[0];
        T weight = 1;
        bool is_inside = true;
#pragma GCC unroll 3
        for (int axis = 0; axis < kAxes; ++axis) {
          const uint64_t position = taps[axis].positions[i * row.strides[1 + 2 * axis]];
          is_inside &= position < taps[axis].extent;
          offset +=
              static_cast<int64_t>(position < taps[axis].extent ? position : 0) * taps[axis].data_stride;
          weight *= taps[axis].weights[i * row.strides[2 + 2 * axis]];
        }
        offsets[i] = offset;
        weights[i] = is_inside ? weight : 0;
      }
      for (int64_t i = points; i % kLanes != 0; ++i)
        std::tie(offsets[i], weights[i]) = std::pair(offsets[0], T{0});
      // RoiAlign gives small regions as many taps as the largest.
      if (std::any_of(weights, weights + points, [](T weight) { return weight != 0; })) terms.end += run_;
    }
  }

  [[gnu::noinline]] void add_terms(const Terms& terms, const T* plane, int64_t points, T* out) const {
    using Vector = baseline::Vector<T>;
    const int64_t run = run_, end = terms.end, stride = row_.strides[kResult];
    for (int64_t i = 0; i < points; i += kLanes, out += kLanes * stride) {
      Vector total{};
      for (int64_t at = i; at < end; at += run) {
        const auto gather = [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
          return Vector{plane[terms.offsets[at + kLane]]...};
        };
        const Vector weights = baseline::load(terms.weights + at);
        total += weights == 0 ? Vector{} : gather(std::make_integer_sequence<int, kLanes>()) * weights;
      }
      if (stride == 1 && i + kLanes <= points) {
        baseline::store(out, total);
        continue;
      }
#pragma GCC unroll 4
      for (int lane = 0; lane < kLanes; ++lane) {
        if (i + lane < points) out[lane * stride] = total[lane];
      }
    }
  }

  const Launch& launch_;
  const T* data_ = nullptr;
  int axes_;
  TapTable<T> tables_[kMaxAxes];
  int64_t terms_ = 1;  // of a point, up to kResampleGrain
  Points rows_, planes_;
  Points::Axis row_;
  int64_t run_ = 0;  // points, if vectors lie along those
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
