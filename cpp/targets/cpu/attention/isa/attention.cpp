#include "targets/cpu/attention/isa/attention.h"

#include "targets/cpu/gemm/isa/tiling.h"
#include "targets/cpu/reduce/isa/combine.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kWidth = kLanes<float>;

// A tile of keys by rows fills sixteen registers.
constexpr int kKeysTogether = 4, kRowsTogether = 3;
// In each stream, so many keys ahead are on their way from memory.
constexpr int kKeysAhead = 2;

template <class Math>
struct ScoreKeys {
  static constexpr bool kWritesScores = true;

  template <int kRows, int kKeys>
  SARDONYX_VECTOR_INLINE static void step(FewRows queries, const std::byte* key, const CacheRows& keys,
                                          int64_t apart, FewRows scores) {
    constexpr int64_t kStep = kWidth * sizeof(typename Math::Weight);
    Floats sums[kRows][kKeysTogether] = {};
    for (const std::byte* end = key + keys.bytes; key != end; key += kStep, queries.data += kWidth) {
      Floats parts[kRows];
      SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) parts[r] = load(queries.data + r * queries.pitch);
      SARDONYX_UNROLLED for (int k = 0; k < kKeys; ++k) {
        const Floats elements = Math::load_weights(key + k * apart * keys.pitch);
        SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) multiply_add(sums[r][k], parts[r], elements);
      }
    }
    SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
      const Floats totals = sum_each(sums[r]);
      SARDONYX_UNROLLED for (int k = 0; k < kKeys; ++k) scores.data[r * scores.pitch + k * apart] = totals[k];
    }
  }
};

template <class Math>
struct MixValues {
  static constexpr bool kWritesScores = false;

  template <int kRows, int kKeys>
  SARDONYX_VECTOR_INLINE static void step(FewRows weights, const std::byte* value, const CacheRows& values,
                                          int64_t apart, FewRows sums) {
    constexpr int64_t kStep = kWidth * sizeof(typename Math::Weight);
    Floats factors[kRows][kKeys];
    SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
      SARDONYX_UNROLLED for (int k = 0; k < kKeys; ++k) {
        factors[r][k] = splat(weights.data[r * weights.pitch + k * apart]);
      }
    }
    for (const std::byte* end = value + values.bytes; value != end; value += kStep, sums.data += kWidth) {
      Floats totals[kRows];
      SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) totals[r] = load(sums.data + r * sums.pitch);
      SARDONYX_UNROLLED for (int k = 0; k < kKeys; ++k) {
        const Floats elements = Math::load_weights(value + k * apart * values.pitch);
        SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) multiply_add(totals[r], factors[r][k], elements);
      }
      SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) store(sums.data + r * sums.pitch, totals[r]);
    }
  }
};

// One head's rows of the tile at `first`.
SARDONYX_VECTOR_INLINE void prefetch_keys(const CacheRows& cache, int64_t head, int64_t first) {
  const int64_t apart = cache.count / kKeysTogether;
  if (first >= apart || head >= cache.heads) return;
  const std::byte* const row = cache.data + first * cache.pitch + head * cache.head_pitch;
  for (int64_t i = 0; i < cache.bytes; i += kCacheLine) {
    SARDONYX_UNROLLED for (int k = 0; k < kKeysTogether; ++k)
        __builtin_prefetch(row + k * apart * cache.pitch + i);
  }
}

// Heads vary fastest, which is the order in memory of a cache that grows in place.
template <class Pass, int kKeys>
SARDONYX_VECTOR_INLINE void step_heads(FewRows from, int64_t rows, const CacheRows& cache,
                                       const CacheRows& upcoming, int64_t first, FewRows to) {
  const int64_t apart = cache.count / kKeysTogether, ahead = first + kKeysAhead;
  const std::byte* data = cache.data + first * cache.pitch;
  (Pass::kWritesScores ? to : from).data += first;
  for (int64_t head = 0; head < cache.heads; ++head, data += cache.head_pitch) {
    if (kKeys > 1)
      ahead < apart ? prefetch_keys(cache, head, ahead) : prefetch_keys(upcoming, head, ahead - apart);
    for (int64_t left = rows, count = 0; left > 0; left -= count) {
      count = left == kRowsTogether + 1 ? left / 2 : min<int64_t>(left, kRowsTogether);
      with_constant<kRowsTogether>(
          count, [&]<int kRows>() __attribute__((always_inline)) {
            Pass::template step<kRows, kKeys>(from, data, cache, apart, to);
          });
      from.data += count * from.pitch;
      to.data += count * to.pitch;
    }
  }
}

// A tile has a key from each quarter, because several streams from memory are quicker than one.
template <class Pass>
void pass_over(FewRows from, int64_t rows, CacheRows cache, CacheRows upcoming, FewRows to) {
  const int64_t apart = cache.count / kKeysTogether;
  for (int64_t t = 0; t < apart; ++t) step_heads<Pass, kKeysTogether>(from, rows, cache, upcoming, t, to);
  for (int64_t t = apart * kKeysTogether; t < cache.count; ++t)
    step_heads<Pass, 1>(from, rows, cache, upcoming, t, to);
}

template <class Math, bool kAvailable = true>
constexpr DecodingLoops decoding_loops() {
  if constexpr (kAvailable) return {pass_over<ScoreKeys<Math>>, pass_over<MixValues<Math>>};
  return {};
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

void cap(float limit, int64_t count, float* scores) {
  update(scores, count, scores, [=](Floats x, Floats) { return tanh(x / limit) * limit; });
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
  const float largest = largest_lane(lanes);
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

SARDONYX_EXPORT_LOOPS(AttentionLoops, {kWidth, decoding_loops<PlainMath<float>>(),
                                       decoding_loops<BFloat16Math, kWidensInRegisters>(),
                                       decoding_loops<Float16Math, kWidensInRegisters>(), scale, cap, add,
                                       hide, exponentiate})
