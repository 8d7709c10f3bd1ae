#include "targets/cpu/isa/attention.h"

#include "targets/cpu/isa/combine.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kWidth = kLanes<float>;

template <int kKeys>
SARDONYX_VECTOR_INLINE void dot_some(const float* query, const float* keys, int64_t pitch, int64_t depth,
                                     float* scores) {
  Floats sums[kKeys] = {};
  int64_t d = 0;
  for (; d + kWidth <= depth; d += kWidth) {
    const Floats part = load(query + d);
#pragma GCC unroll 8
    for (int k = 0; k < kKeys; ++k) sums[k] = fma(part, load(keys + k * pitch + d), sums[k]);
  }
  if (d < depth) {
    const Floats part = load_first(query + d, depth - d);
#pragma GCC unroll 8
    for (int k = 0; k < kKeys; ++k) sums[k] = fma(part, load_first(keys + k * pitch + d, depth - d), sums[k]);
  }
#pragma GCC unroll 8
  for (int k = 0; k < kKeys; ++k) scores[k] = sum_lanes(sums[k]);
}

void dot_keys(const float* query, const float* keys, int64_t pitch, int64_t depth, int64_t count,
              float* scores) {
  constexpr int kTogether = 8;  // enough independent sums to hide the latency of a multiply-add
  int64_t t = 0;
  for (; t + kTogether <= count; t += kTogether)
    dot_some<kTogether>(query, keys + t * pitch, pitch, depth, scores + t);
  for (; t < count; ++t) dot_some<1>(query, keys + t * pitch, pitch, depth, scores + t);
}

// to[i] = function(from[i], to[i]).
template <class T, class Function>
SARDONYX_VECTOR_INLINE void update(const T* from, int64_t count, float* to, Function function) {
  int64_t i = 0;
  for (; i + kWidth <= count; i += kWidth) store(to + i, function(load(from + i), load(to + i)));
  if (i < count)
    store_first(to + i, function(load_first(from + i, count - i), load_first(to + i, count - i)), count - i);
}

void scale(const float* from, float factor, int64_t count, float* to) {
  update(from, count, to, [=](Floats x, Floats) { return x * factor; });
}

void add(const float* mask, int64_t count, float* scores) {
  update(mask, count, scores, [](Floats addend, Floats score) { return score + addend; });
}

void hide(const int32_t* flags, int64_t count, float* scores) {
  update(flags, count, scores,
         [](Ints flag, Floats score) { return flag != 0 ? score : splat(-__builtin_inff()); });
}

void exponentiate(float* scores, int64_t count, float* largest_and_sum) {
  const auto at = [=](int64_t i) {
    return i + kWidth <= count ? load(scores + i) : load_rest(scores + i, count - i, -kInfinity);
  };
  Floats lanes = splat(-kInfinity), sums{};
  for (int64_t i = 0; i < count; i += kWidth) lanes = max(lanes, at(i));
  const float largest = fold_lanes(lanes, [](auto a, auto b) { return max(a, b); });
  const float shift = largest == -kInfinity ? 0 : largest;
  for (int64_t i = 0; i < count; i += kWidth) {
    const Floats weights = exp_of_nonpositive(at(i) - shift);
    sums += weights;
    i + kWidth <= count ? store(scores + i, weights) : store_first(scores + i, weights, count - i);
  }
  largest_and_sum[0] = largest;
  largest_and_sum[1] = sum_lanes(sums);
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(AttentionLoops, {dot_keys, scale, add, hide, exponentiate})
