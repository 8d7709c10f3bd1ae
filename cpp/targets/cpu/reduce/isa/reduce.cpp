// Sums, products, extremes and their positions, along rows and across them.
#include "targets/cpu/reduce/isa/reduce.h"

#include "targets/cpu/compute_types.h"
#include "targets/cpu/reduce/isa/combine.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

// Fewer are quicker one by one. Without masks, a part of a vector is loaded in pieces.
constexpr int64_t kFewestPartialLanes = kHasMasks ? 2 : 8;

template <Combination op, class T>
void along(const Rows& rows, void* result) {
  const Rows r = rows;
  for (int64_t i = 0; i < r.count; ++i) {
    static_cast<T*>(result)[i] = combine_row<op>(static_cast<const T*>(r.data) + i * r.pitch, r.length);
  }
}

template <Combination op, int kVectors, class T>
SARDONYX_VECTOR_INLINE void across_vectors(const T* from, int64_t depth, int64_t step, T* to, bool resume) {
  constexpr int N = kLanes<T>;
  Vector<T> totals[kVectors];
  const T* start = resume ? to : from;
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) totals[v] = load(start + v * N);
  for (int64_t k = resume ? 0 : 1; k < depth; ++k) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) totals[v] = combine<op>(totals[v], load(from + k * step + v * N));
  }
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) store(to + v * N, totals[v]);
}

template <Combination op, class T>
void across(const Rows& rows, int64_t depth, int64_t step, void* result, bool resume) {
  constexpr int N = kLanes<T>;
  const Rows r = rows;
  for (int64_t i = 0; i < r.count; ++i) {
    const T* from = static_cast<const T*>(r.data) + i * r.pitch;
    T* to = static_cast<T*>(result) + i * r.length;
    int64_t j = 0;
    for (; j + 4 * N <= r.length; j += 4 * N) across_vectors<op, 4>(from + j, depth, step, to + j, resume);
    for (; j + N <= r.length; j += N) across_vectors<op, 1>(from + j, depth, step, to + j, resume);
    if (j > 0 && j < r.length && !resume) {
      across_vectors<op, 1>(from + r.length - N, depth, step, to + r.length - N, false);
      continue;
    }
    if (const int64_t count = r.length - j; count >= kFewestPartialLanes) {
      Vector<T> total = load_first((resume ? to : from) + j, count);
      for (int64_t k = resume ? 0 : 1; k < depth; ++k)
        total = combine<op>(total, load_first(from + k * step + j, count));
      store_first(to + j, total, count);
      continue;
    }
    for (; j < r.length; ++j) {
      T total = resume ? to[j] : from[j];
      for (int64_t k = resume ? 0 : 1; k < depth; ++k) total = combine<op>(total, from[k * step + j]);
      to[j] = total;
    }
  }
}

template <Combination op, class T>
constexpr CombineLoops combine_loops() {
  if constexpr (std::is_integral_v<T> && std::is_signed_v<T> && op <= Combination::Product) {
    return combine_loops<op, std::make_unsigned_t<T>>();  // wraps, and gives the same bits
  } else {
    return {along<op, T>, across<op, T>};
  }
}

CombineLoops find_combine(Combination op, DType compute) {
  using enum Combination;
  if (op == Max && compute == DType::UInt8) return {nullptr, across<Max, uint8_t>};
  if (op == Max && compute == DType::Int8) return {nullptr, across<Max, int8_t>};
  return with_compute_type(compute, [op]<class T>() {
    constexpr CombineLoops kLoops[] = {combine_loops<Sum, T>(), combine_loops<Product, T>(),
                                       combine_loops<Max, T>(), combine_loops<Min, T>()};
    return kLoops[static_cast<int>(op)];
  });
}

template <class T>
using KeyOf = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <class T>
void to_keys(const void* elements, void* keys, int64_t count, KeyOrder order) {
  using Key = KeyOf<T>;
  constexpr Key kLargest = identity<Combination::Min, Key>();
  const auto flip = splat<Key>(order == KeyOrder::Ascending ? 0 : -1);
  const auto convert = [&](Vector<T> x) {
    const auto bits = bit_cast<Vector<Key>>(x);
    if constexpr (std::is_floating_point_v<T>) {
      const auto magnitude = bits & kLargest;
      const auto nan = splat<Key>(order == KeyOrder::Descending ? ~kLargest : kLargest);
      return is_nan(x) ? nan : (bits < 0 ? -magnitude : magnitude) ^ flip;
    } else {
      return bits ^ flip ^ (std::is_signed_v<T> ? 0 : ~kLargest);
    }
  };
  const T* from = static_cast<const T*>(elements);
  Key* to = static_cast<Key*>(keys);
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) store(to + i, convert(load(from + i)));
  if (i < count) store_first(to + i, convert(load_first(from + i, count - i)), count - i);
}

template <class Key>
int64_t find_above(const void* data, int64_t begin, int64_t end, int64_t threshold) {
  constexpr int N = kLanes<Key>;
  const Key* keys = static_cast<const Key*>(data);
  if (threshold < identity<Combination::Max, Key>()) return begin;
  const auto limit = splat(static_cast<Key>(threshold));
  for (; begin + 2 * N <= end; begin += 2 * N) {
    const auto low = load(keys + begin) > limit, high = load(keys + begin + N) > limit;
    if (any(low | high)) return begin + __builtin_ctzll(lane_bits(low) | lane_bits(high) << N);
  }
  while (begin < end && keys[begin] <= threshold) ++begin;
  return begin;
}

template <class Key>
void lead_along(const Rows& rows, int64_t first, Leader* leaders) {
  for (int64_t i = 0; i < rows.count; ++i) {
    const Key* keys = static_cast<const Key*>(rows.data) + i * rows.pitch;
    const int64_t largest = combine_row<Combination::Max>(keys, rows.length);
    if (largest > leaders[i].key)
      leaders[i] = {largest, first + find_above<Key>(keys, 0, rows.length, largest - 1)};
  }
}

template <class Key>
void lead_across(const Rows& rows, int64_t first, Leader* leaders) {
  const Rows r = rows;
  for (int64_t j = 0; j < r.length; j += kLanes<Key>) {
    const Key* keys = static_cast<const Key*>(r.data) + j;
    const int64_t lanes = min<int64_t>(kLanes<Key>, r.length - j);
    auto largest = splat(identity<Combination::Max, Key>());
    Vector<Key> row{}, where{};
    for (int64_t i = 0; i < r.count; ++i, row += 1, keys += r.pitch) {
      const auto next = lanes == kLanes<Key> ? load(keys) : load_first(keys, lanes);
      where = next > largest ? row : where;
      largest = max(largest, next);
    }
    for (int64_t lane = 0; lane < lanes; ++lane) {
      Leader& leader = leaders[j + lane];
      const int64_t overtakes = -int64_t{largest[lane] > leader.key};  // a branch would be mispredicted
      leader.position += overtakes & (first + where[lane] - leader.position);
      leader.key = max<int64_t>(leader.key, largest[lane]);
    }
  }
}

KeyLoops find_keys(DType compute) {
  return with_compute_type(compute, []<class T>() -> KeyLoops {
    return {to_keys<T>, lead_along<KeyOf<T>>, lead_across<KeyOf<T>>, find_above<KeyOf<T>>};
  });
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(ReduceLoops, {find_combine, find_keys})
