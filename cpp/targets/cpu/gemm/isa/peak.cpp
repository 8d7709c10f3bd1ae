// The most multiply-adds that a core can do, which benchmarks compare with.
#include "targets/cpu/gemm/isa/tile.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

int64_t saturate(int64_t rounds) {
  constexpr int kSums = 12;
  static const float kInputs[kSums * kLanes<float>] = {};
  const float* volatile unknown = kInputs;
  RegisterTile<PlainMath<float>, kSums, 1> tile;
  tile.read(reinterpret_cast<const char*>(unknown), kVectorBytes);
  const Floats factor = load(unknown);
  for (int64_t round = 0; round < rounds; ++round) {
    // Without FMA the product must change with the sum, or it would be hoisted.
    SARDONYX_UNROLLED for (int i = 0; i < kSums; ++i) {
      if constexpr (kHasFma) {
        multiply_add(tile.sums[i][0], factor, factor);
      } else {
        tile.sums[i][0] = tile.sums[i][0] * factor + factor;
      }
    }
  }
  char results[kSums * kVectorBytes];
  tile.write(results, kVectorBytes);
  asm volatile("" : : "r"(results) : "memory");
  return rounds * kSums * kLanes<float> * 2;
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(PeakLoops, {saturate})
