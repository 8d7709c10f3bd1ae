// Measures the arithmetic limit of the CPU target, which benchmarks compare with.
#include <chrono>

#include "bindings/gil.h"
#include "targets/cpu/gemm/microkernel.h"
#include "targets/cpu/kernel.h"

namespace sardonyx::bindings {
namespace {

// The best of many short bursts, since other work on the machine only ever slows one down.
double fma_peak(int threads) {
  constexpr int kBursts = 40;
  constexpr int64_t kTasksPerThread = 64, kRounds = 10'000;
  const auto saturate = cpu::loops<cpu::PeakLoops>(cpu::chosen_isa()).saturate;
  const std::shared_ptr<cpu::ThreadPool> pool = cpu::ThreadPool::shared(threads);
  double best = 0;
  for (int burst = 0; burst < kBursts; ++burst) {
    std::atomic<int64_t> operations = 0;
    const auto start = std::chrono::steady_clock::now();
    pool->run(kTasksPerThread * pool->threads(), [&](int64_t, int) { operations += saturate(kRounds); });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(operations) / seconds.count());
  }
  return best;
}

const Part kPeakPart(50, [](py::module_& module) {
  module.def("fma_peak", fma_peak, py::arg("threads"), py::call_guard<WithoutGil>());
});

}  // namespace
}  // namespace sardonyx::bindings
