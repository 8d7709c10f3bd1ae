// The combination of one row into one number, which reductions, softmax and normalisation share.
#pragma once

#include "targets/cpu/elementwise/isa/math.h"
#include "targets/cpu/reduce/isa/reduce.h"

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

// Unless kKeepsNan, an extreme may or may not notice a NaN.
template <Combination op, bool kKeepsNan = true, class T>
SARDONYX_VECTOR_INLINE T combine_row(const T* row, int64_t length) {
  constexpr int N = kLanes<T>;
  constexpr T kIdentity = identity<op, T>();
  constexpr bool kExtreme = op == Combination::Max || op == Combination::Min;
  const auto merge = [](auto a, auto b) {
    if constexpr (kExtreme) return op == Combination::Max ? max(a, b) : min(a, b);
    return combine<op>(a, b);
  };
  // The plain extremes are several times quicker, so NaN is looked for beside them.
  decltype(Vector<T>{} < 0) nans{};
  const auto watched = [&](Vector<T> x) {
    if constexpr (kExtreme && kKeepsNan && std::is_floating_point_v<T>) nans |= is_nan(x);
    return x;
  };
  const auto at = [&](int64_t i) { return watched(load(row + i)); };

  auto total = splat(kIdentity);
  int64_t i = 0;
  while (i + 4 * N <= length) {
    auto a = at(i), b = at(i + N), c = at(i + 2 * N), d = at(i + 3 * N);
    const int64_t end = min(length, i + kBlockDepth * 4 * N);
    for (i += 4 * N; i + 4 * N <= end; i += 4 * N) {
      a = merge(a, at(i));
      b = merge(b, at(i + N));
      c = merge(c, at(i + 2 * N));
      d = merge(d, at(i + 3 * N));
    }
    total = merge(total, merge(merge(a, b), merge(c, d)));
  }
  for (; i + N <= length; i += N) total = merge(total, at(i));
  if (i < length) total = merge(total, watched(load_rest(row + i, length - i, kIdentity)));
  if constexpr (std::is_floating_point_v<T>) {
    if (any(nans)) return T(__builtin_nan(""));
  }
  return fold_lanes(total, merge);
}

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
