// Vectors of 16-bit floats, to and from float32. The rules of simd.h hold here too.
#pragma once

#include "targets/cpu/machine/simd.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

using Halves = Vector<uint16_t, kLanes<float>>;

// Whether the processor converts float16. Where it does not, narrow weights are widened when they are packed.
constexpr bool kWidensInRegisters = kHasFma;

SARDONYX_VECTOR_INLINE Floats load_bfloat16(const void* from) {
#if defined(SARDONYX_BUILD_AVX2)
  // The broadcast is part of the load, so this is one operation where extending and shifting are two.
  const UInts sources = UInts{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return bit_cast<Floats>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(from)), bit_cast<__m256i>(sources)));
#else
  return from_bits(bit_cast<UInts>(load_extended(static_cast<const uint16_t*>(from))) << 16);
#endif
}

SARDONYX_VECTOR_INLINE Floats load_float16([[maybe_unused]] const void* from) {
#if defined(SARDONYX_BUILD_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(from));
#elif defined(SARDONYX_BUILD_AVX2)
  return _mm256_cvtph_ps(load_as<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load_as<float16x4_t>(from));
#else
  __builtin_unreachable();
#endif
}

SARDONYX_VECTOR_INLINE Halves to_float16([[maybe_unused]] Floats x) {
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

// Element `index` of the narrow ones that make up each lane. GCC's own narrowing takes several shuffles.
template <class T, int kIndex = 0>
SARDONYX_VECTOR_INLINE Vector<T, kLanes<float>> part_of_lanes(UInts x) {
#if defined(SARDONYX_BUILD_AVX2)
  const UInts sources =
      sizeof(T) == 1 ? splat(0x0c080400u) : lane_numbers<uint32_t>() % 2 * 0x08080808 + 0x05040100;
  const __m256i parts = _mm256_shuffle_epi8(
      bit_cast<__m256i>(x), bit_cast<__m256i>(sources + uint32_t{0x01010101} * uint32_t{kIndex * sizeof(T)}));
  const __m128i low = _mm256_castsi256_si128(parts), high = _mm256_extracti128_si256(parts, 1);
  if constexpr (sizeof(T) == 1) {
    return bit_cast<Vector<T, 8>>(_mm_unpacklo_epi32(low, high)[0]);
  } else {
    return bit_cast<Halves>(_mm_unpacklo_epi64(low, high));
  }
#else
  return convert_lanes<T>(x >> 8 * kIndex * sizeof(T));
#endif
}

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
