// The microkernel for four uint8 of A by four int8 of B. gemm/byte_quads.h keeps it from saturating.
#include "targets/cpu/gemm/isa/tiling.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

struct QuadMath : PlainMath<uint32_t> {
  static constexpr bool kAvailable = kIsa != Isa::Baseline;
  static constexpr int kMaxRows = 4;  // its vector of ones needs a register too

  SARDONYX_VECTOR_INLINE static void add_product(UInts& sum, UInts a, UInts b) {
    add_pair_products(sum, bit_cast<UInts>(byte_pair_products(a, b)), splat(0x10001u));
  }
};

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_MICROKERNEL(ByteQuads, QuadMath)
