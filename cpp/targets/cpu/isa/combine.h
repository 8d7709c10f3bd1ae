// The combination of one row into one number, which reductions, softmax and normalisation share.
#pragma once

#include "targets/cpu/isa/math.h"
#include "targets/cpu/isa/reduce.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

template <Combination op, class T>
constexpr T identity() {
  if constexpr (op == Combination::Sum || op == Combination::Product) {
    return op == Combination::Sum ? T(0) : T(1);
  } else if constexpr (std::is_floating_point_v<T>) {
    return op == Combination::Max ? -T(kInfinity) : T(kInfinity);
  } else {
    constexpr auto kLargest = static_cast<T>(~std::make_unsigned_t<T>{0} >> int{std::is_signed_v<T>});
    return op == Combination::Max ? ~kLargest : kLargest;
  }
}

// For scalars and vectors.
template <Combination op, class V>
SARDONYX_VECTOR_INLINE V combine(V a, V b) {
  if constexpr (op == Combination::Sum) return a + b;
  if constexpr (op == Combination::Product) return a * b;
  if constexpr (op == Combination::Max) return maximum(a, b);
  if constexpr (op == Combination::Min) return minimum(a, b);
}

// Up to a vector of elements, with `fill` in the other lanes.
template <class T>
SARDONYX_VECTOR_INLINE Vector<T> load_rest(const T* from, int64_t count, T fill) {
  return lane_numbers<T>() < static_cast<T>(count) ? load_first(from, count) : splat(fill);
}

// Floats are added in blocks of this many per lane, and then the blocks are, which keeps a sum's error to a
// few ULP up to some thousands of elements.
constexpr int64_t kBlockDepth = 16;

template <Combination op, class T>
SARDONYX_VECTOR_INLINE T combine_row(const T* row, int64_t length) {
  constexpr int N = kLanes<T>;
  constexpr T kIdentity = identity<op, T>();
  auto total = splat(kIdentity);
  int64_t i = 0;
  while (i + 4 * N <= length) {
    auto a = load(row + i), b = load(row + i + N), c = load(row + i + 2 * N), d = load(row + i + 3 * N);
    const int64_t end = min(length, i + kBlockDepth * 4 * N);
    for (i += 4 * N; i + 4 * N <= end; i += 4 * N) {
      a = combine<op>(a, load(row + i));
      b = combine<op>(b, load(row + i + N));
      c = combine<op>(c, load(row + i + 2 * N));
      d = combine<op>(d, load(row + i + 3 * N));
    }
    total = combine<op>(total, combine<op>(combine<op>(a, b), combine<op>(c, d)));
  }
  for (; i + N <= length; i += N) total = combine<op>(total, load(row + i));
  if (i < length) total = combine<op>(total, load_rest(row + i, length - i, kIdentity));
  return fold_lanes(total, [](auto a, auto b) { return combine<op>(a, b); });
}

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
