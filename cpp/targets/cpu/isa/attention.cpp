#include "targets/cpu/isa/attention.h"

#include "targets/cpu/isa/simd.h"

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

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(AttentionLoops, {dot_keys, scale, add, hide})
