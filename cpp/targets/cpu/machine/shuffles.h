// Moves between the lanes of vectors: folds and transposes. The rules of simd.h hold here too.
#pragma once

#include "targets/cpu/machine/simd.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

// Lane i is lane source(i) of a and b, end to end.
template <auto source, class V>
SARDONYX_VECTOR_INLINE V shuffle(V a, V b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(a, b, source(kLane)...);
  }
  (std::make_integer_sequence<int, kLanesOf<V>>());
}

template <int kHalf, class V>
SARDONYX_VECTOR_INLINE auto half_of(V v) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(v, v, (kHalf * kLanesOf<V> / 2 + kLane)...);
  }
  (std::make_integer_sequence<int, kLanesOf<V> / 2>());
}

// Combines the lanes that lie a multiple of kApart apart, in a fixed tree. Each gets the result.
template <int kApart, class V, class Combine, int kDistance = kLanesOf<V> / 2>
SARDONYX_VECTOR_INLINE V butterfly(V v, Combine combine) {
  if constexpr (kDistance >= kApart) {
    const V swapped = shuffle<[](int lane) { return lane ^ kDistance; }>(v, v);
    return butterfly<kApart, V, Combine, kDistance / 2>(combine(v, swapped), combine);
  }
  return v;
}
template <class V, class Combine>
SARDONYX_VECTOR_INLINE LaneOf<V> fold_lanes(V v, Combine combine) {
  return butterfly<1>(v, combine)[0];
}
template <class V>
SARDONYX_VECTOR_INLINE LaneOf<V> sum_lanes(V v) {
  return fold_lanes(v, [](V a, V b) { return a + b; });
}
template <class V>
SARDONYX_VECTOR_INLINE LaneOf<V> largest_lane(V v) {
  return fold_lanes(v, [](V a, V b) { return max(a, b); });
}

// Shuffles are quickest within pieces of 16 bytes.
template <class T>
constexpr int kPieceLanes = 16 / sizeof(T);

// Interleaves the low or the high halves of each piece: one instruction everywhere.
template <int kHalf, class V>
SARDONYX_VECTOR_INLINE V zip(V a, V b) {
  constexpr int kPiece = kPieceLanes<LaneOf<V>>;
  return shuffle<[](int i) {
    return i / kPiece * kPiece + i % kPiece / 2 + kHalf * kPiece / 2 + i % 2 * kLanesOf<V>;
  }>(a, b);
}

// Lane i is the sum of the lanes of vector i % 4, in half the operations that they would take apart.
template <int kCount>
SARDONYX_VECTOR_INLINE Floats sum_each(const Floats (&v)[kCount]) {
  const auto pair = [](Floats a, Floats b) { return zip<0>(a, b) + zip<1>(a, b); };
  const Floats sums = pair(pair(v[0], v[2 % kCount]), pair(v[1 % kCount], v[3 % kCount]));
  return butterfly<4>(sums, [](Floats a, Floats b) { return a + b; });
}

// A vector of N lanes, whose pieces come from place(first), place(first + step) and so on.
template <class T, int N, class Place>
SARDONYX_VECTOR_INLINE Vector<T, N> load_pieces(const Place& place, int64_t first, int64_t step) {
  if constexpr (N == kPieceLanes<T>) {
    return load_as<Vector<T, N>>(place(first));
  } else {
    const auto low = load_pieces<T, N / 2>(place, first, step);
    const auto high = load_pieces<T, N / 2>(place, first + N / 2 / kPieceLanes<T> * step, step);
#if defined(SARDONYX_BUILD_AVX512)
    if constexpr (sizeof low == 32)
      return bit_cast<Vector<T, N>>(
          _mm512_inserti64x4(_mm512_castsi256_si512(bit_cast<__m256i>(low)), bit_cast<__m256i>(high), 1));
#endif
#if defined(SARDONYX_BUILD_AVX)
    if constexpr (sizeof low == 16)
      return bit_cast<Vector<T, N>>(_mm256_inserti128_si256(_mm256_castsi128_si256(bit_cast<__m128i>(low)),
                                                            bit_cast<__m128i>(high), 1));
#endif
  }
}

// Reads a piece at each of N places, and gives element k of place j as lane j of v[k].
template <class T, int N, class Place>
SARDONYX_VECTOR_INLINE void load_transposed(const Place& place, Vector<T, N> (&v)[kPieceLanes<T>]) {
  constexpr int kPiece = kPieceLanes<T>;
  SARDONYX_UNROLLED for (int k = 0; k < kPiece; ++k) v[k] = load_pieces<T, N>(place, k, kPiece);
  SARDONYX_UNROLLED for (int round = 1; round < kPiece; round *= 2) {
    Vector<T, N> next[kPiece];
    SARDONYX_UNROLLED for (int k = 0; k < kPiece / 2; ++k) {
      next[2 * k] = zip<0>(v[k], v[k + kPiece / 2]);
      next[2 * k + 1] = zip<1>(v[k], v[k + kPiece / 2]);
    }
    SARDONYX_UNROLLED for (int k = 0; k < kPiece; ++k) v[k] = next[k];
  }
}

// Copies rows in pieces of at most kPiece bytes. The last piece of each overlaps the one before it.
template <int kPiece = kVectorBytes>
SARDONYX_VECTOR_INLINE void copy_pieces(const char* from, int64_t from_pitch, char* to, int64_t to_pitch,
                                        int64_t rows, int64_t bytes) {
  using Piece = Vector<uint8_t, kPiece>;
  if constexpr (kPiece > 1) {
    if (bytes < kPiece) return copy_pieces<kPiece / 2>(from, from_pitch, to, to_pitch, rows, bytes);
  }
  const int64_t last = bytes - kPiece;
  for (; rows > 0; --rows, from += from_pitch, to += to_pitch) {
    if constexpr (kPiece == kVectorBytes) {
      for (int64_t i = 0; i < last; i += kPiece) store(to + i, load_as<Piece>(from + i));
    } else {
      store(to, load_as<Piece>(from));
    }
    store(to + last, load_as<Piece>(from + last));
  }
}

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
