// The microkernel for four uint8 of A by four int8 of B, in one instruction that cannot saturate.
#include "targets/cpu/gemm/isa/tiling.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

struct ByteDotMath : PlainMath<uint32_t> {
  static constexpr bool kFused = true;
  static constexpr int kMaxVectors = kIsa == Isa::Avx512 ? 4 : 2;
  static constexpr int kMaxRows = kIsa == Isa::Baseline ? 2 : kMaxTileRows;
  static constexpr int kUnroll = kIsa == Isa::Baseline ? 1 : 2;

  // In assembly, so that the compiler uses the feature nowhere else.
  SARDONYX_VECTOR_INLINE static void add_product(UInts& sum, UInts a, UInts b) {
#if defined(SARDONYX_BUILD_AVX512)
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(SARDONYX_BUILD_AVX2)
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
    for (int shift = 0; shift < 32; shift += 8)
      sum += (a >> shift & 0xff) * bit_cast<UInts>(bit_cast<Ints>(b << (24 - shift)) >> 24);
#endif
  }
};

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_MICROKERNEL(ByteDots, ByteDotMath)
