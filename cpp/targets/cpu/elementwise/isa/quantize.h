// Quantizes vectors of floats to bytes. The rules of simd.h hold here too.
#pragma once

#include "targets/cpu/elementwise/isa/chain.h"
#include "targets/cpu/machine/narrow.h"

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

// Cuts a vector of bytes into rows of kLength.
template <int kLength, class V>
SARDONYX_VECTOR_INLINE void store_rows(uint8_t* to, int64_t pitch, V bytes) {
  if constexpr (sizeof bytes == kLength) {
    store(to, bytes);
  } else if constexpr (sizeof bytes == 16) {
    const auto rows =
        bit_cast<Vector<std::conditional_t<kLength == 4, uint32_t, uint64_t>, 16 / kLength>>(bytes);
    SARDONYX_UNROLLED for (int r = 0; r < 16 / kLength; ++r) store(to + r * pitch, rows[r]);
  } else {
    store_rows<kLength>(to, pitch, half_of<0>(bytes));
    store_rows<kLength>(to + sizeof bytes / 2 / kLength * pitch, pitch, half_of<1>(bytes));
  }
}

// From quotients that fit an int32, in rows of kVectors.
template <int kVectors, int kCount>
SARDONYX_VECTOR_INLINE void store_codes(Floats (&x)[kCount], const Quantizer& how, uint8_t* to,
                                        int64_t pitch) {
  const auto least = static_cast<int16_t>(how.least);
#ifdef __x86_64__
  each(x, [](Floats v, int) { return bit_cast<Floats>(SARDONYX_X86(cvtps_epi32)(v)); });
  const auto from_least = [=](Shorts v) __attribute__((always_inline)) {
    return bit_cast<Shorts>(SARDONYX_X86(subs_epi16)(raw(v), raw(splat(least))));
  };
  const auto pair = [&](int i) __attribute__((always_inline)) {
    return from_least(saturate<int16_t>(bit_cast<Ints>(x[i]), bit_cast<Ints>(x[i + 1])));
  };
#else
  round_to_codes(x, how);
  const auto pair = [&](int i) __attribute__((always_inline)) {
    return shuffle<[](int lane) { return 2 * lane; }>(bit_cast<Shorts>(x[i]), bit_cast<Shorts>(x[i + 1])) -
           least;
  };
#endif
  // Counted from the least, the codes are clamped by saturation and one minimum.
  SARDONYX_UNROLLED for (int i = 0; i < kCount; i += 4) {
    const auto bytes =
        min(saturate<uint8_t>(pair(i), pair(i + 2)), splat(static_cast<uint8_t>(how.most - least))) +
        static_cast<uint8_t>(least + how.zero_point);
    const auto place = [&](int k) { return to + k / kVectors * pitch + k % kVectors * kLanes<float>; };
#ifdef SARDONYX_BUILD_AVX2
    // A permutation across the halves has three times this latency on AMD.
    const auto low = half_of<0>(bit_cast<UInts>(bytes)), high = half_of<1>(bit_cast<UInts>(bytes));
    store_rows<kVectors == 1 ? 8 : 16>(place(i), pitch, zip<0>(low, high));
    store_rows<kVectors == 1 ? 8 : 16>(place(i + 2), pitch, zip<1>(low, high));
#else
    store_rows<(kVectors < 4 ? kVectors : 4) * kLanes<float>>(place(i), pitch, in_order<4>(bytes));
#endif
  }
}

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
