// The Prefix kernel. Each step waits for the one before it, so several scans advance together.
#include <cmath>

#include "ir/primitives.h"
#include "targets/cpu/compute_types.h"
#include "targets/cpu/reduce/row_batches.h"

namespace sardonyx::cpu {
namespace {

using ir::Reduction;

constexpr int64_t kPrefixGrain = 4 << 10;
// Of scans that lie side by side: how many go together, and how many elements are read at a time.
constexpr int64_t kScanLanes = 512, kScanBlock = 2048;
// Fewer than this are not worth a task of their own.
constexpr int64_t kFewestScanLanes = 64;

struct LogAddExp {
  double operator()(double a, double b) const {
    if (a == b) return a + std::log(2.0);  // infinities too
    return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
  }
};

struct ScanLoops {
  // Along each row, into dense rows.
  void (*along)(const Rows& rows, std::byte* result, bool exclusive);
  // Down the columns, into rows that are `pitch` elements apart. `totals` has 8 bytes for each column.
  void (*down)(const Rows& rows, std::byte* result, int64_t pitch, bool exclusive, void* totals,
               bool resumes);
};

template <class T, class Total, class Step>
struct Scan {
  static constexpr Total start() {
    if constexpr (std::is_same_v<Step, LogAddExp>) return -HUGE_VAL;
    return std::is_same_v<Step, std::plus<>> ? 0 : 1;
  }
  static T advance(Total& total, T element, bool exclusive) {
    const Total before = std::exchange(total, Step()(total, static_cast<Total>(element)));
    return static_cast<T>(exclusive ? before : total);
  }

  template <int kRows>
  static void along_rows(const T* from, int64_t pitch, T* to, int64_t length, bool exclusive) {
    Total totals[kRows];
    std::fill_n(totals, kRows, start());
    for (int64_t i = 0; i < length; ++i) {
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row)
        to[row * length + i] = advance(totals[row], from[row * pitch + i], exclusive);
    }
  }

  static void along(const Rows& rows, std::byte* result, bool exclusive) {
    for (int64_t row = 0; row < rows.count;) {
      const bool several = row + 4 <= rows.count;
      (several ? along_rows<4> : along_rows<1>)(static_cast<const T*>(rows.data) + row * rows.pitch,
                                                rows.pitch, reinterpret_cast<T*>(result) + row * rows.length,
                                                rows.length, exclusive);
      row += several ? 4 : 1;
    }
  }

  // The loop's bounds are fixed, so that it is vectorized.
  static constexpr int kLanes = 16;
  template <bool kExclusive>
  static void advance_lanes(Total* __restrict totals, const T* __restrict from, T* __restrict to) {
    for (int i = 0; i < kLanes; ++i) to[i] = advance(totals[i], from[i], kExclusive);
  }

  static void down(const Rows& block, std::byte* result, int64_t pitch, bool exclusive, void* memory,
                   bool resumes) {
    const Rows rows = block;  // which no store can then change
    auto* const totals = static_cast<Total*>(memory);
    if (!resumes) std::fill_n(totals, rows.length, start());
    for (int64_t row = 0; row < rows.count; ++row) {
      const T* from = static_cast<const T*>(rows.data) + row * rows.pitch;
      T* const to = reinterpret_cast<T*>(result) + row * pitch;
      int64_t i = 0;
      for (; i + kLanes <= rows.length; i += kLanes)
        exclusive ? advance_lanes<true>(totals + i, from + i, to + i)
                  : advance_lanes<false>(totals + i, from + i, to + i);
      for (; i < rows.length; ++i) to[i] = advance(totals[i], from[i], exclusive);
    }
  }

  static constexpr ScanLoops kLoops{along, down};
};

// Integers wrap. Float sums run in double, where a long row's error stays below the last place of a float32.
template <class T>
ScanLoops scan_loops(Reduction op) {
  if constexpr (std::is_integral_v<T>) {
    using U = std::make_unsigned_t<T>;
    return op == Reduction::Sum ? Scan<U, U, std::plus<>>::kLoops : Scan<U, U, std::multiplies<>>::kLoops;
  } else {
    if (op == Reduction::Product) return Scan<T, T, std::multiplies<>>::kLoops;
    return op == Reduction::Sum ? Scan<T, double, std::plus<>>::kLoops : Scan<T, double, LogAddExp>::kLoops;
  }
}

class PrefixKernel final : public Kernel {
 public:
  PrefixKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine),
        prefix_(*node.as<ir::Prefix>()),
        reader_(node.inputs[0].dtype(), machine.isa),
        loops_(with_compute_type(node.outputs[0].dtype(),
                                 [&]<class T>() { return scan_loops<T>(prefix_.op); })) {}

 private:
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    const Argument &x = launch.inputs[0], &y = launch.outputs[0];
    if (y.strides.back() > 1) return prepare_side_by_side(x, y);
    return make_command({}, [this, &y, batches = RowBatches(x, 1, reader_)](const ScratchMemory&) {
      batches.run(*machine_.pool, kPrefixGrain, [&](const RowBatches::Batch& batch, int) {
        std::byte* result = y.data + batch.first * batches.length() * reader_.width();
        loops_.along(batches.read(batch, result), result, prefix_.exclusive);
      });
    });
  }

  std::unique_ptr<runtime::Command> prepare_side_by_side(const Argument& x, const Argument& y) const {
    Nest<2> outer;
    for (size_t axis = 0; axis + 1 < x.shape.size(); ++axis)
      outer.push({x.shape[axis], {x.strides[axis], y.strides[axis]}});
    const Nest<2>::Axis lanes = outer.take_last();
    const int64_t share = divide_up(lanes.extent, divide_up(machine_.threads(), outer.size()));
    const int64_t width = std::min({lanes.extent, kScanLanes, round_up(share, kFewestScanLanes)});
    const int64_t groups = divide_up(lanes.extent, width), length = x.shape.back();
    const auto scan = [=, this, &x, &y](int64_t task, int) {
      alignas(kAlignment) std::byte block[kScanBlock * sizeof(double)], totals[kScanLanes * sizeof(double)];
      const Nest<2>::Cursor origin(outer, task / groups);
      const int64_t lane = task % groups * width, step = x.strides.back(), pitch = y.strides.back();
      for (int64_t first = 0, depth = kScanBlock / width; first < length; first += depth) {
        const Rows rows =
            reader_.read(x.data, origin[0] + lane * lanes.strides[0] + first * step, {step, lanes.strides[0]},
                         std::min(depth, length - first), std::min(width, lanes.extent - lane), block);
        loops_.down(rows, y.data + (origin[1] + lane + first * pitch) * reader_.width(), pitch,
                    prefix_.exclusive, totals, first > 0);
      }
    };
    return make_command({}, [=, this](const ScratchMemory&) {
      machine_.pool->for_each(outer.size() * groups, divide_up(kPrefixGrain, width * length), scan);
    });
  }

  const ir::Prefix& prefix_;
  Reader reader_;
  ScanLoops loops_;
};

const KernelRegistration prefix_kernel(typeid(ir::Prefix), make_kernel<PrefixKernel>);

}  // namespace
}  // namespace sardonyx::cpu
