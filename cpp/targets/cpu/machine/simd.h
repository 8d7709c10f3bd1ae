// Vectors for the files of the isa/ folders, which are built once per instruction set.
//
// Such a file puts everything in `namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE`, works on raw pointers,
// and calls no inline function or template from outside it unless that is `static` (so no std::min, no
// std::vector, no core/dtype.h): the linker keeps one copy of those, and it could be the AVX-512 one. For the
// same reason it has no global that needs a constructor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "targets/cpu/machine/isa.h"

// SARDONYX_X86(name) is the intrinsic of that name for whole vectors.
#if defined(SARDONYX_BUILD_AVX512)
#define SARDONYX_ISA_NAMESPACE avx512
#define SARDONYX_X86(name) _mm512_##name
#elif defined(SARDONYX_BUILD_AVX2)
#define SARDONYX_ISA_NAMESPACE avx2
#define SARDONYX_X86(name) _mm256_##name
#else
#define SARDONYX_ISA_NAMESPACE baseline
#define SARDONYX_X86(name) _mm_##name
#endif

#if defined(SARDONYX_BUILD_AVX512) || defined(SARDONYX_BUILD_AVX2)
#define SARDONYX_BUILD_AVX
// GCC 12 takes the unused operand of an unmasked AVX-512 instruction for a fault.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__x86_64__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define SARDONYX_VECTOR_INLINE [[gnu::always_inline]] inline
// GCC keeps an array in registers only if every loop over it is unrolled early.
#define SARDONYX_UNROLLED _Pragma("GCC unroll 32")

// The constraint of an empty asm statement that pins a vector.
#ifdef __x86_64__
#define SARDONYX_IN_VECTOR_REGISTER "+v"
#else
#define SARDONYX_IN_VECTOR_REGISTER "+w"
#endif

// At global scope, at the end of a file: defines what loops<Loops>(isa) returns. The initialiser sees the
// names of this build's namespace.
#define SARDONYX_EXPORT_LOOPS(Loops, ...)                                                    \
  namespace sardonyx::cpu {                                                                  \
  template <>                                                                                \
  const Loops& exported_loops<Loops, SARDONYX_ISA_NAMESPACE::kIsa>() {                       \
    using namespace SARDONYX_ISA_NAMESPACE;                                                  \
    static const Loops table = __VA_ARGS__; /* NOLINT(bugprone-macro-parentheses): a type */ \
    return table;                                                                            \
  }                                                                                          \
  }

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

#if defined(SARDONYX_BUILD_AVX512)
constexpr Isa kIsa = Isa::Avx512;
constexpr int kVectorBytes = 64;
#elif defined(SARDONYX_BUILD_AVX2)
constexpr Isa kIsa = Isa::Avx2;
constexpr int kVectorBytes = 32;
#else
constexpr Isa kIsa = Isa::Baseline;
constexpr int kVectorBytes = 16;
#endif

#if defined(SARDONYX_BUILD_AVX512) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

#if defined(SARDONYX_BUILD_AVX) || defined(__aarch64__)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

// Whether a load or a store of some lanes is as quick as a whole one.
constexpr bool kHasMasks = kIsa == Isa::Avx512;

constexpr int kCacheLine = 64;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
// Operators work lane by lane. A comparison gives a signed integer vector of 0 and -1: `mask ? a : b`.
template <class T, int N = kLanes<T>>
using Vector = typename VectorOf<T, N>::Type;

template <class V>
using LaneOf = std::remove_cvref_t<decltype(V{}[0])>;
template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(LaneOf<V>);

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Shorts = Vector<int16_t>;
using Ints = Vector<int32_t>;
using UInts = Vector<uint32_t>;

template <class To, class From>
SARDONYX_VECTOR_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

// As x86's intrinsics take integers of any width.
template <class V>
SARDONYX_VECTOR_INLINE auto raw(V v) {
  return bit_cast<Vector<long long, sizeof v / sizeof(long long)>>(v);
}

constexpr uint32_t kSignBit = 0x80000000;
// Adding this rounds a small number to an integer, and leaves that integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

SARDONYX_VECTOR_INLINE UInts bits_of(Floats x) { return bit_cast<UInts>(x); }
SARDONYX_VECTOR_INLINE Floats from_bits(UInts bits) { return bit_cast<Floats>(bits); }
SARDONYX_VECTOR_INLINE Floats abs(Floats x) { return from_bits(bits_of(x) & ~kSignBit); }

// Lane by lane, as static_cast.
template <class T, class V>
SARDONYX_VECTOR_INLINE Vector<T, kLanesOf<V>> convert_lanes(V v) {
  return __builtin_convertvector(v, Vector<T, kLanesOf<V>>);
}

// For scalars and vectors. Each gives `a` when the two are equal or unordered.
template <class T>
SARDONYX_VECTOR_INLINE T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
SARDONYX_VECTOR_INLINE T max(T a, T b) {
  return b > a ? b : a;
}

// x86 has just these as instructions, but GCC does not find them.
#ifdef __x86_64__
SARDONYX_VECTOR_INLINE Floats min(Floats a, Floats b) { return SARDONYX_X86(min_ps)(b, a); }
SARDONYX_VECTOR_INLINE Floats max(Floats a, Floats b) { return SARDONYX_X86(max_ps)(b, a); }
#endif

// Neither needs alignment.
template <class V>
SARDONYX_VECTOR_INLINE V load_as(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}
template <class T>
SARDONYX_VECTOR_INLINE Vector<T> load(const T* from) {
  return load_as<Vector<T>>(from);
}
template <class V>
SARDONYX_VECTOR_INLINE void store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

template <class T, int N = kLanes<T>>
SARDONYX_VECTOR_INLINE Vector<T, N> splat(T x) {
  return x - Vector<T, N>{};  // adding zero would lose the sign of -0
}

template <class T, int N = kLanes<T>>
SARDONYX_VECTOR_INLINE Vector<T, N> lane_numbers() {
  Vector<T, N> v{};
#pragma GCC unroll 64
  for (int i = 0; i < N; ++i) v[i] = static_cast<T>(i);
  return v;
}

// The first `count` lanes, from none to all, and zeros. No other memory is touched.
template <class T>
SARDONYX_VECTOR_INLINE Vector<T> load_first(const T* from, int64_t count) {
#if defined(SARDONYX_BUILD_AVX512)
  if (__builtin_constant_p(count) && count == kLanes<T>) return load(from);
  return bit_cast<Vector<T>>(_mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, count * sizeof(T)), from));
#else
#if defined(SARDONYX_BUILD_AVX2)
  if constexpr (sizeof(T) >= 4) {
    const Ints mask = lane_numbers<int32_t>() < static_cast<int32_t>(count * sizeof(T) / 4);
    return bit_cast<Vector<T>>(
        _mm256_maskload_ps(reinterpret_cast<const float*>(from), bit_cast<__m256i>(mask)));
  }
#endif
  // Word by word. A part of one comes from loads that overlap.
  Vector<uint64_t> words{};
  SARDONYX_UNROLLED for (int i = 0; i < kLanes<uint64_t>; ++i) {
    const auto* const bytes = reinterpret_cast<const uint8_t*>(from) + 8 * i;
    const int64_t left = count * int64_t{sizeof(T)} - 8 * i;
    const auto at = [&]<class Piece>(Piece, int64_t offset) {
      return uint64_t{load_as<Piece>(bytes + offset)} << 8 * offset;
    };
    if (left <= 0) break;
    words[i] = left >= 8   ? at(uint64_t{}, 0)
               : left >= 4 ? at(uint32_t{}, 0) | at(uint32_t{}, left - 4)
                           : at(uint8_t{}, 0) | at(uint8_t{}, left / 2) | at(uint8_t{}, left - 1);
  }
  return bit_cast<Vector<T>>(words);
#endif
}

template <class T>
SARDONYX_VECTOR_INLINE void store_first(T* to, Vector<T> v, int64_t count) {
#if defined(SARDONYX_BUILD_AVX512)
  if (__builtin_constant_p(count) && count == kLanes<T>) return store(to, v);
  _mm512_mask_storeu_epi8(to, _bzhi_u64(~0ull, count * sizeof(T)), bit_cast<__m512i>(v));
#else
  // In pieces, because AVX2's masked store is microcoded on AMD.
  const char* from = reinterpret_cast<const char*>(&v);
  char* cursor = reinterpret_cast<char*>(to);
#pragma GCC unroll 8
  for (size_t piece = kVectorBytes; piece >= sizeof(T); piece /= 2) {
    if (!(count * sizeof(T) & piece)) continue;
    __builtin_memcpy(cursor, from, piece);
    if (piece == kVectorBytes) return;
    cursor += piece;
    from += piece;
  }
#endif
}

// a * b + c on whole vectors of any type. Floats round once where kHasFma, and twice elsewhere.
template <class V>
SARDONYX_VECTOR_INLINE V fma(V a, V b, V c) {
#ifdef SARDONYX_BUILD_AVX
  if constexpr (std::is_same_v<V, Floats>) return SARDONYX_X86(fmadd_ps)(a, b, c);
  if constexpr (std::is_same_v<V, Doubles>) return SARDONYX_X86(fmadd_pd)(a, b, c);
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<V, Floats>) return vfmaq_f32(c, a, b);
  if constexpr (std::is_same_v<V, Doubles>) return vfmaq_f64(c, a, b);
#endif
  return a * b + c;
}

// A comparison of whole vectors as one bit per lane.
template <class Mask>
SARDONYX_VECTOR_INLINE uint64_t lane_bits(Mask mask) {
  [[maybe_unused]] constexpr int kWidth = sizeof(LaneOf<Mask>);
#if defined(SARDONYX_BUILD_AVX512)
  if constexpr (kWidth == 1) return _mm512_movepi8_mask(bit_cast<__m512i>(mask));
  if constexpr (kWidth == 2) return _mm512_movepi16_mask(bit_cast<__m512i>(mask));
  if constexpr (kWidth == 4) return _mm512_movepi32_mask(bit_cast<__m512i>(mask));
  if constexpr (kWidth == 8) return _mm512_movepi64_mask(bit_cast<__m512i>(mask));
#elif defined(SARDONYX_BUILD_AVX2)
  if constexpr (kWidth == 1) return static_cast<uint32_t>(_mm256_movemask_epi8(bit_cast<__m256i>(mask)));
  if constexpr (kWidth == 2) {
    const auto both = bit_cast<__m256i>(mask);
    return _mm_movemask_epi8(
        _mm_packs_epi16(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
  }
  if constexpr (kWidth == 4) return _mm256_movemask_ps(bit_cast<__m256>(mask));
  if constexpr (kWidth == 8) return _mm256_movemask_pd(bit_cast<__m256d>(mask));
#elif defined(__x86_64__)
  if constexpr (kWidth == 1) return _mm_movemask_epi8(bit_cast<__m128i>(mask));
  if constexpr (kWidth == 2) return _mm_movemask_epi8(_mm_packs_epi16(bit_cast<__m128i>(mask), __m128i{}));
  if constexpr (kWidth == 4) return _mm_movemask_ps(bit_cast<__m128>(mask));
  if constexpr (kWidth == 8) return _mm_movemask_pd(bit_cast<__m128d>(mask));
#else
  uint64_t bits = 0;
#pragma GCC unroll 16
  for (int i = 0; i < kLanesOf<Mask>; ++i) bits |= static_cast<uint64_t>(mask[i] & 1) << i;
  return bits;
#endif
}

// Whether it holds in any lane.
template <class Mask>
SARDONYX_VECTOR_INLINE bool any(Mask mask) {
#ifdef __x86_64__
  return lane_bits(bit_cast<Vector<int8_t>>(mask)) != 0;
#else
  const auto words = bit_cast<Vector<uint64_t>>(mask);
  return (words[0] | words[1]) != 0;
#endif
}

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
