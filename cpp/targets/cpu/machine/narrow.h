// Vectors of narrow integers and floats, to and from 32-bit lanes. GCC's own conversions between widths take
// several shuffles, or go lane by lane. The rules of simd.h hold here too.
#pragma once

#include "targets/cpu/machine/shuffles.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

using Halves = Vector<uint16_t, kLanes<float>>;

// Whether the processor converts float16. Where it does not, narrow weights are widened when they are packed.
constexpr bool kWidensInRegisters = kHasFma;

// One vector of integers of 8 or 16 bits, extended to `Wide`.
template <class Wide = int32_t, class T>
SARDONYX_VECTOR_INLINE Vector<Wide> load_extended(const T* from) {
  using Result = Vector<Wide>;
  [[maybe_unused]] constexpr bool kSigned = std::is_signed_v<T>;
  [[maybe_unused]] constexpr int kBytes = kLanes<Wide> * sizeof(T);
#if defined(__x86_64__) || defined(__aarch64__)
  constexpr int kWords = kBytes >= 16 ? kBytes / 8 : 2;
  Vector<long long, kWords> v{};
  if constexpr (kBytes == 4) v = raw(Vector<int32_t, 4>{load_as<int32_t>(from)});
  if constexpr (kBytes == 8) v[0] = load_as<long long>(from);
  if constexpr (kBytes >= 16) v = load_as<decltype(v)>(from);
#endif
#if defined(SARDONYX_BUILD_AVX)
  if constexpr (sizeof(Wide) == 2) {
    return bit_cast<Result>(kSigned ? SARDONYX_X86(cvtepi8_epi16)(v) : SARDONYX_X86(cvtepu8_epi16)(v));
  } else if constexpr (sizeof(T) == 1) {
    return bit_cast<Result>(kSigned ? SARDONYX_X86(cvtepi8_epi32)(v) : SARDONYX_X86(cvtepu8_epi32)(v));
  } else {
    return bit_cast<Result>(kSigned ? SARDONYX_X86(cvtepi16_epi32)(v) : SARDONYX_X86(cvtepu16_epi32)(v));
  }
#elif defined(__x86_64__) || defined(__aarch64__)
  // Each element is repeated until it fills its lane.
  auto spread = bit_cast<Vector<T>>(v);
  for (size_t width = sizeof(T); width < sizeof(Wide); width *= 2) spread = zip<0>(spread, spread);
  using Lane = std::conditional_t<kSigned, Wide, std::make_unsigned_t<Wide>>;
  return bit_cast<Result>(bit_cast<Vector<Lane>>(spread) >> 8 * (sizeof(Wide) - sizeof(T)));
#else
  return convert_lanes<Wide>(load_as<Vector<T, kLanes<Wide>>>(from));
#endif
}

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
#if defined(SARDONYX_BUILD_AVX)
  return SARDONYX_X86(cvtph_ps)(raw(load_as<Halves>(from)));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load_as<float16x4_t>(from));
#else
  __builtin_unreachable();
#endif
}

SARDONYX_VECTOR_INLINE Halves to_float16([[maybe_unused]] Floats x) {
#if defined(SARDONYX_BUILD_AVX)
  return bit_cast<Halves>(SARDONYX_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return bit_cast<Halves>(vcvt_f16_f32(x));
#else
  __builtin_unreachable();
#endif
}

// To int16, int8 or uint8. Each piece of the result has that piece of a, and then that of b.
template <class T, class V>
SARDONYX_VECTOR_INLINE Vector<T> saturate(V a, V b) {
  constexpr bool kSigned = std::is_signed_v<T>;
#if defined(__x86_64__)
  return bit_cast<Vector<T>>(sizeof(T) == 2 ? SARDONYX_X86(packs_epi32)(raw(a), raw(b))
                             : kSigned      ? SARDONYX_X86(packs_epi16)(raw(a), raw(b))
                                            : SARDONYX_X86(packus_epi16)(raw(a), raw(b)));
#else
  constexpr LaneOf<V> kMost = (1 << (8 * sizeof(T) - kSigned)) - 1, kLeast = kSigned ? ~kMost : 0;
  const auto clamped = [](V v) { return bit_cast<Vector<T>>(min(max(v, splat(kLeast)), splat(kMost))); };
  return shuffle<[](int lane) { return 2 * lane; }>(clamped(a), clamped(b));
#endif
}

// Brings the lanes of so many vectors, which `saturate` made into one, back into their order.
template <int kVectors, class V>
SARDONYX_VECTOR_INLINE V in_order(V packed) {
  constexpr int kPieces = kVectorBytes / 16;
  const auto parts = bit_cast<Vector<std::conditional_t<kVectors == 2, uint64_t, uint32_t>>>(packed);
  return bit_cast<V>(shuffle<[](int i) { return i % kPieces * kVectors + i / kPieces; }>(parts, parts));
}

// Element `index` of the narrow ones that make up each lane.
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
  x >>= 8 * kIndex * sizeof(T);
  if constexpr (sizeof(T) == 2) {
    return convert_lanes<T>(x);
  } else {
#ifdef SARDONYX_BUILD_AVX512
    return bit_cast<Vector<T, 16>>(_mm512_cvtepi32_epi8(raw(x)));
#else
    const Shorts low = saturate<int16_t>(bit_cast<Ints>(x & 0xff), Ints{});
    return bit_cast<Vector<T, 4>>(bit_cast<UInts>(saturate<uint8_t>(low, low))[0]);
#endif
  }
#endif
}

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
