// Rounds a vector of float32, whose NaNs are quiet, to a 16-bit float.
#pragma once

#include "targets/cpu/gemm/isa/tile.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

using Halves = Vector<uint16_t, kLanes<float>>;

template <class Math>
struct Narrow;

template <>
struct Narrow<BFloat16Math> {
  // The upper half of each lane is the result. Cutting a quiet NaN short leaves a NaN.
  SARDONYX_VECTOR_INLINE static UInts carried(Floats x) {
    const auto bits = bit_cast<UInts>(x);
    const auto is_number = bit_cast<UInts>(x == x);  // NOLINT(misc-redundant-expression)
    return bits + ((0x7fff + (bits >> 16 & 1)) & is_number);
  }
  SARDONYX_VECTOR_INLINE static Floats round(Floats x) { return bit_cast<Floats>(carried(x) & 0xffff0000u); }
  SARDONYX_VECTOR_INLINE static Halves encode(Floats x) {
#if defined(SARDONYX_BUILD_AVX2)
    const auto wide = bit_cast<__m256i>(carried(x) >> 16);
    return bit_cast<Halves>(
        _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
#else
    return convert_lanes<uint16_t>(carried(x) >> 16);
#endif
  }
};

// Only where kWidensInRegisters.
template <>
struct Narrow<Float16Math> {
  SARDONYX_VECTOR_INLINE static Halves encode([[maybe_unused]] Floats x) {
#if defined(SARDONYX_BUILD_AVX512)
    return bit_cast<Halves>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(SARDONYX_BUILD_AVX2)
    return bit_cast<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    return bit_cast<Halves>(vcvt_f16_f32(x));
#else
    __builtin_unreachable();
#endif
  }
  SARDONYX_VECTOR_INLINE static Floats round(Floats x) {
    const Halves narrow = encode(x);
    return Float16Math::load_weights(&narrow);
  }
};

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
