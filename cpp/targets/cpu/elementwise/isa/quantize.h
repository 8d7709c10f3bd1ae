// Quantizes vectors of floats to bytes. The rules of simd.h hold here too.
#pragma once

#include "targets/cpu/elementwise/isa/chain.h"
#include "targets/cpu/machine/simd.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

// A value passes through a dozen dependent instructions. The processor keeps busy only if all of a tile's
// values take each step together, and GCC would put them back in single file.
template <int kCount, class Step>
SARDONYX_VECTOR_INLINE void each(Floats (&x)[kCount], const Step& step) {
  SARDONYX_UNROLLED for (int i = 0; i < kCount; ++i) {
    x[i] = step(x[i], i);
    asm volatile("" : SARDONYX_IN_VECTOR_REGISTER(x[i]));
  }
}

// One correction of the product with a rounded reciprocal gives the rounded quotient, short of underflow
// (Brisebarre, Muller and Raina, 2004).
template <int kCount>
SARDONYX_VECTOR_INLINE void divide(Floats (&x)[kCount], const Quantizer& how) {
  if constexpr (!kHasFma) return each(x, [&](Floats v, int) { return v / how.divisor; });
  constexpr int kTogether = 4;  // since each needs a second register
  SARDONYX_UNROLLED for (int first = 0; first < kCount; first += kTogether) {
    Floats guesses[kTogether] = {}, rests[kTogether] = {};
    each(guesses, [&](Floats, int i) { return x[first + i] * how.reciprocal; });
    each(rests, [&](Floats, int i) { return fma(splat(-how.divisor), guesses[i], x[first + i]); });
    each(rests, [&](Floats v, int i) { return x[first + i] = fma(splat(how.reciprocal), v, guesses[i]); });
  }
}

// Leaves each code, less its zero point, in the low bits of a float.
template <int kCount>
SARDONYX_VECTOR_INLINE void round_to_codes(Floats (&x)[kCount], const Quantizer& how) {
  const Floats least = splat(static_cast<float>(how.least)), most = splat(static_cast<float>(how.most));
  each(x, [&](Floats v, int) { return min(max(v, least), most); });
  each(x, [&](Floats v, int) { return v + kRounder; });
}

// From quotients that fit an int32, in rows of kVectors.
template <int kVectors, int kCount>
SARDONYX_VECTOR_INLINE void store_codes(Floats (&x)[kCount], const Quantizer& how, uint8_t* to,
                                        int64_t pitch) {
  const auto place = [&](int i) { return to + i / kVectors * pitch + i % kVectors * kLanes<float>; };
#if defined(SARDONYX_BUILD_AVX2)
  // Counted from the least, the codes are clamped by the packing's saturation and one minimum.
  each(x, [](Floats v, int) { return bit_cast<Floats>(_mm256_cvtps_epi32(v)); });
  const auto pair = [&](int i) __attribute__((always_inline)) {
    return _mm256_subs_epi16(_mm256_packs_epi32(bit_cast<__m256i>(x[i]), bit_cast<__m256i>(x[i + 1])),
                             _mm256_set1_epi16(static_cast<int16_t>(how.least)));
  };
  SARDONYX_UNROLLED for (int i = 0; i < kCount; i += 4) {
    const auto bytes = min(bit_cast<Vector<uint8_t>>(_mm256_packus_epi16(pair(i), pair(i + 2))),
                           splat(static_cast<uint8_t>(how.most - how.least))) +
                       static_cast<uint8_t>(how.least + how.zero_point);
    // Packing works within halves. A permutation across them has three times this latency on AMD.
    const __m128i low = _mm256_castsi256_si128(bit_cast<__m256i>(bytes)),
                  high = _mm256_extracti128_si256(bit_cast<__m256i>(bytes), 1);
    const __m128i halves[] = {_mm_unpacklo_epi32(low, high), _mm_unpackhi_epi32(low, high)};
    SARDONYX_UNROLLED for (int r = 0; r < 4; r += min(kVectors, 2)) {
      kVectors > 1 ? store(place(i + r), halves[r / 2]) : store(place(i + r), halves[r / 2][r % 2]);
    }
  }
#else
  round_to_codes(x, how);
  SARDONYX_UNROLLED for (int i = 0; i < kCount; ++i) {
    store(place(i), convert_lanes<uint8_t>(bits_of(x[i])) + static_cast<uint8_t>(how.zero_point));
  }
#endif
}

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
