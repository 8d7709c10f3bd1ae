#include "targets/cpu/gemm/isa/requantize.h"

#include "targets/cpu/elementwise/isa/math.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kWidth = kLanes<float>;
using Codes = Vector<uint8_t, kWidth>;

// One correction of the product with a rounded reciprocal gives the rounded quotient, short of underflow
// (Brisebarre, Muller and Raina, 2004).
SARDONYX_VECTOR_INLINE Floats quotient(Floats x, const Quantizer& how) {
  x = min(max(x, splat(how.low)), splat(how.high));
  if constexpr (!kHasFma) return x / how.divisor;
  const Floats guess = x * how.reciprocal;
  return fma(fma(guess, splat(-how.divisor), x), splat(how.reciprocal), guess);
}

SARDONYX_VECTOR_INLINE Codes codes_of(Floats x, const Quantizer& how) {
  const UInts whole = bits_of(quotient(x, how) + kRounder);
#if defined(SARDONYX_BUILD_AVX2)
  const __m256i low = _mm256_shuffle_epi8(bit_cast<__m256i>(whole), _mm256_set1_epi32(0x0c080400));
  const __m128i joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  return bit_cast<Codes>(
      _mm_cvtsi128_si64(_mm_add_epi8(joined, _mm_set1_epi8(static_cast<char>(how.zero_point)))));
#else
  return convert_lanes<uint8_t>(whole) + how.zero_point;
#endif
}

template <bool kTwice, bool kAdds>
void store_rows(const RequantizedBlock block) {
  const auto result = [&](UInts sums, int64_t i, const uint8_t* residual) __attribute__((always_inline)) {
    const Floats x =
        convert_lanes<float>(bit_cast<Ints>(sums + load(block.offsets + i))) * load(block.scales + i) +
        load(block.biases + i);
    if constexpr (!kTwice) return codes_of(x, block.first);
    const Floats own = round(quotient(x, block.first)) * block.own_scale;
    if constexpr (!kAdds) return codes_of(own, block.second);
    const Floats other = convert_lanes<float>(load_extended(residual) ^ block.residual_sign);
    return codes_of(own + (other - block.residual_zero_point) * block.residual_scale, block.second);
  };
  const int64_t whole = block.columns / kWidth * kWidth, left = block.columns - whole;
  for (int64_t row = 0; row < block.rows; ++row) {
    const uint32_t* sums = block.sums + row * block.sum_pitch;
    const uint8_t* residual = block.residual + row * block.residual_pitch;
    uint8_t* output = block.output + row * block.output_pitch;
#pragma GCC unroll 2
    for (int64_t i = 0; i < whole; i += kWidth)
      store(output + i, result(load(sums + i), i, kAdds ? residual + i : nullptr));
    if (left == 0) continue;
    Vector<uint8_t> last{};
    if constexpr (kAdds) last = load_first(residual + whole, left);
    store(&last, result(load_first(sums + whole, left), whole, reinterpret_cast<const uint8_t*>(&last)));
    store_first(output + whole, last, left);
  }
}

void store_block(const RequantizedBlock& block) {
  if (block.residual) return store_rows<true, true>(block);
  (block.quantizes_twice ? store_rows<true, false> : store_rows<false, false>)(block);
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(RequantizeLoops, {store_block})
