// The microkernels for integers: whole lanes, and two int16 that are neighbours in depth.
#include "targets/cpu/gemm/isa/tiling.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

struct PairMath : PlainMath<uint32_t> {
  static constexpr bool kBatches = true;
  SARDONYX_VECTOR_INLINE static void add_product(UInts& sum, UInts a, UInts b) {
    add_pair_products(sum, a, b);
  }
};

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_MICROKERNEL(Int32Gemm, PlainMath<uint32_t>)
SARDONYX_EXPORT_MICROKERNEL(Int64Gemm, PlainMath<uint64_t>)
SARDONYX_EXPORT_MICROKERNEL(Int16Pairs, PairMath)
