// The instructions that add a dot product to each lane. Those are in assembly, so that the compiler uses
// their features nowhere else. x86's baseline has a twin of each, which gives the same bits.
#pragma once

#include "targets/cpu/gemm/isa/tiling.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

#ifdef __aarch64__
constexpr bool kIsTwin = false;
#define SARDONYX_ARM_DOT(instruction) \
  asm(".arch armv8.2-a+dotprod+i8mm+bf16\n" instruction : "+w"(sum) : "w"(a), "w"(b))
#define SARDONYX_ARM_BY_LANE(Lane, instruction)                                               \
  SARDONYX_VECTOR_INLINE static void add_by_lane(Vector<Lane>& sum, Lane a, Vector<Lane> b) { \
    SARDONYX_ARM_DOT(instruction);                                                            \
  }
#else
#define SARDONYX_ARM_BY_LANE(Lane, instruction)
constexpr bool kIsTwin = kIsa == Isa::Baseline;
#endif

template <class Sum>
struct DotMath : PlainMath<Sum> {
  using Weight = uint32_t;
  static constexpr bool kFused = true;
  static constexpr int kMaxVectors = kVectorRegisters > 16 ? 4 : 2;
  static constexpr int kMaxRows = kIsTwin ? 2 : kMaxTileRows;
  static constexpr int kUnroll = kIsTwin ? 1 : 2;
};

// Byte `index` of each lane, with its sign.
SARDONYX_VECTOR_INLINE UInts signed_byte(UInts x, int index) {
  return bit_cast<UInts>(bit_cast<Ints>(x << (24 - 8 * index)) >> 24);
}

struct ByteDotMath : DotMath<uint32_t> {
  SARDONYX_ARM_BY_LANE(uint32_t, "sudot %0.4s, %2.16b, %1.4b[0]")
  SARDONYX_VECTOR_INLINE static void add_product(UInts& sum, UInts a, UInts b) {
#if defined(SARDONYX_BUILD_AVX512)
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(SARDONYX_BUILD_AVX2)
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(__aarch64__)
    SARDONYX_ARM_DOT("usdot %0.4s, %1.16b, %2.16b");
#else
    for (int i = 0; i < 4; ++i) sum += (a >> 8 * i & 0xff) * signed_byte(b, i);
#endif
  }
};

// VNNI has the same for pairs of int16.
struct ShortDotMath : DotMath<uint32_t> {
  static constexpr bool kAvailable = kIsa != Isa::Baseline || kIsTwin;

  SARDONYX_VECTOR_INLINE static void add_product(UInts& sum, UInts a, UInts b) {
#if defined(SARDONYX_BUILD_AVX512)
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(SARDONYX_BUILD_AVX2)
    asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
    add_pair_products(sum, a, b);
#endif
  }
};

struct SignedByteDotMath : DotMath<uint32_t> {
  static constexpr bool kAvailable = kIsa == Isa::Baseline;

  SARDONYX_ARM_BY_LANE(uint32_t, "sdot %0.4s, %2.16b, %1.4b[0]")
  SARDONYX_VECTOR_INLINE static void add_product(UInts& sum, UInts a, UInts b) {
#ifdef __aarch64__
    SARDONYX_ARM_DOT("sdot %0.4s, %1.16b, %2.16b");
#else
    for (int i = 0; i < 4; ++i) sum += signed_byte(a, i) * signed_byte(b, i);
#endif
  }
};

struct BFloat16DotMath : DotMath<float> {
  static constexpr bool kAvailable = kIsa != Isa::Avx2;

  SARDONYX_ARM_BY_LANE(float, "bfdot %0.4s, %2.8h, %1.2h[0]")
  SARDONYX_VECTOR_INLINE static void add_product(Floats& sum, Floats a, Floats b) {
#if defined(SARDONYX_BUILD_AVX512)
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__aarch64__)
    SARDONYX_ARM_DOT("bfdot %0.4s, %1.8h, %2.8h");
#else
    add_as_x86(sum, bit_cast<UInts>(a), bit_cast<UInts>(b));
#endif
  }

  // Two fused multiply-adds, the upper halves first, in which subnormals are zeros.
  [[gnu::noinline]] static void add_as_x86(Floats& sum, UInts a, UInts b) {
    const auto flushed = [](uint32_t bits) {
      return bit_cast<float>(bits & 0x7f800000 ? bits : bits & 0x80000000);
    };
    for (int lane = 0; lane < kLanes<float>; ++lane) {
      for (int shift = 16; shift >= 0; shift -= 16) {
        const float next =
            __builtin_fmaf(flushed(a[lane] >> shift << 16), flushed(b[lane] >> shift << 16), sum[lane]);
        sum[lane] = flushed(bit_cast<uint32_t>(next));
      }
    }
  }
};

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
