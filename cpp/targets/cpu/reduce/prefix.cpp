// The Prefix kernel.
#include <cmath>

#include "ir/primitives.h"
#include "targets/cpu/compute_types.h"
#include "targets/cpu/reduce/row_batches.h"

namespace sardonyx::cpu {
namespace {

using ir::Reduction;

constexpr int64_t kPrefixGrain = 4 << 10;

double log_add_exp(double a, double b) {
  if (a == b) return a + std::log(2.0);  // infinities too
  return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

// Each step waits for the one before it, so several rows advance together.
template <int kRows, class T, class Total, class Step>
void scan_rows(const T* from, int64_t pitch, T* to, int64_t length, Total start, bool exclusive, Step step) {
  Total totals[kRows];
  std::fill_n(totals, kRows, start);
  for (int64_t i = 0; i < length; ++i) {
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      const Total before = totals[row];
      totals[row] = step(before, static_cast<Total>(from[row * pitch + i]));
      to[row * length + i] = static_cast<T>(exclusive ? before : totals[row]);
    }
  }
}

template <class T, class Total, class Step>
void scan(const Rows& rows, T* to, Total start, bool exclusive, Step step) {
  const T* from = static_cast<const T*>(rows.data);
  for (int64_t row = 0; row < rows.count;) {
    const bool several = row + 4 <= rows.count;
    const auto loop = several ? scan_rows<4, T, Total, Step> : scan_rows<1, T, Total, Step>;
    loop(from + row * rows.pitch, rows.pitch, to + row * rows.length, rows.length, start, exclusive, step);
    row += several ? 4 : 1;
  }
}

// Float sums run in double, where a long row's error stays below the last place of a float32.
template <class T>
void scan_as(const ir::Prefix& prefix, const Rows& rows, std::byte* result) {
  T* to = reinterpret_cast<T*>(result);
  if (prefix.op == Reduction::Product) return scan(rows, to, T(1), prefix.exclusive, std::multiplies<>());
  if constexpr (std::is_integral_v<T>) {
    scan(rows, to, T(0), prefix.exclusive, std::plus<>());
  } else if (prefix.op == Reduction::Sum) {
    scan(rows, to, 0.0, prefix.exclusive, std::plus<>());
  } else {
    scan(rows, to, -HUGE_VAL, prefix.exclusive, log_add_exp);
  }
}

class PrefixKernel final : public Kernel {
 public:
  PrefixKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine), prefix_(*node.as<ir::Prefix>()), reader_(node.inputs[0].dtype(), machine.isa) {
    with_compute_type(compute_type(node.inputs[0].dtype()), [&]<class T>() {
      if constexpr (std::is_integral_v<T>) {
        scan_ = scan_as<std::make_unsigned_t<T>>;  // wraps
      } else {
        scan_ = scan_as<T>;
      }
    });
  }

 private:
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    return make_command(
        {}, [this, &launch, batches = RowBatches(launch.inputs[0], 1, reader_)](const ScratchMemory&) {
          batches.run(*machine_.pool, kPrefixGrain, [&](const RowBatches::Batch& batch, int) {
            std::byte* result = launch.outputs[0].data + batch.first * batches.length() * reader_.width();
            scan_(prefix_, batches.read(batch, result), result);
          });
        });
  }

  const ir::Prefix& prefix_;
  Reader reader_;
  void (*scan_)(const ir::Prefix&, const Rows&, std::byte*) = nullptr;
};

const KernelRegistration prefix_kernel(typeid(ir::Prefix), make_kernel<PrefixKernel>);

}  // namespace
}  // namespace sardonyx::cpu
