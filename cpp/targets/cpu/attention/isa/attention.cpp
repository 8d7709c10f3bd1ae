#include "targets/cpu/attention/isa/attention.h"

#include "targets/cpu/gemm/isa/tile.h"
#include "targets/cpu/reduce/isa/combine.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kWidth = kLanes<float>;

// Enough independent sums to hide their latency, and few enough prefetches at once that none is dropped.
constexpr int kKeysTogether = 4;
// So many keys ahead are on their way from memory.
constexpr int kKeysAhead = 8;

template <class Math>
struct ScoreKeys {
  template <int kKeys>
  SARDONYX_VECTOR_INLINE static void step(FewRows queries, int64_t rows, CacheRows keys, int64_t first,
                                          FewRows scores) {
    constexpr int64_t kStep = kWidth * sizeof(typename Math::Weight);
    const std::byte* const key = keys.data + first * keys.pitch;
    for (int64_t r = 0; r < rows; ++r) {
      Floats sums[kKeys] = {};
      const float* query = queries.data + r * queries.pitch;
      for (int64_t i = 0; i < keys.bytes; i += kStep, query += kWidth) {
        const Floats part = load(query);
        SARDONYX_UNROLLED for (int k = 0; k < kKeys; ++k) {
          sums[k] = fma(part, Math::load_weights(key + k * keys.pitch + i), sums[k]);
        }
      }
      SARDONYX_UNROLLED for (int k = 0; k < kKeys; ++k) {
        scores.data[r * scores.pitch + first + k] =
            fold_butterfly(sums[k], [](Floats a, Floats b) { return a + b; });
      }
    }
  }
};

template <class Math>
struct MixValues {
  template <int kKeys>
  SARDONYX_VECTOR_INLINE static void step(FewRows weights, int64_t rows, CacheRows values, int64_t first,
                                          FewRows sums) {
    constexpr int64_t kStep = kWidth * sizeof(typename Math::Weight);
    const std::byte* const value = values.data + first * values.pitch;
    for (int64_t r = 0; r < rows; ++r) {
      Floats factors[kKeys];
      SARDONYX_UNROLLED for (int k = 0; k < kKeys; ++k) {
        factors[k] = splat(weights.data[r * weights.pitch + first + k]);
      }
      float* sum = sums.data + r * sums.pitch;
      for (int64_t i = 0; i < values.bytes; i += kStep, sum += kWidth) {
        Floats total = load(sum);
        SARDONYX_UNROLLED for (int k = 0; k < kKeys; ++k) {
          total = fma(factors[k], Math::load_weights(value + k * values.pitch + i), total);
        }
        store(sum, total);
      }
    }
  }
};

// One head's share of the keys from `first`, which run on into `upcoming`. The shares follow the order of
// memory, so that the hardware sees one stream and joins in.
SARDONYX_VECTOR_INLINE void prefetch_keys(const CacheRows& cache, const CacheRows& upcoming, int64_t share,
                                          int64_t first) {
  for (int64_t piece = share * kKeysTogether; piece < (share + 1) * kKeysTogether; ++piece) {
    int64_t key = first + piece / cache.heads;
    const CacheRows& source = key < cache.count ? cache : upcoming;
    if (key >= cache.count) key -= cache.count;
    if (key >= source.count) return;
    const std::byte* row = source.data + key * source.pitch + piece % cache.heads * source.head_pitch;
    for (int64_t i = 0; i < source.bytes; i += kCacheLine) __builtin_prefetch(row + i);
  }
}

// Heads vary fastest, which is the order in memory of a cache that grows in place.
template <class Pass, int kKeys>
SARDONYX_VECTOR_INLINE void step_heads(FewRows from, int64_t rows, const CacheRows& cache,
                                       const CacheRows& upcoming, int64_t first, FewRows to) {
  CacheRows own = cache;
  for (int64_t head = 0; head < cache.heads; ++head) {
    if (kKeys == kKeysTogether) prefetch_keys(cache, upcoming, head, first + kKeysAhead);
    Pass::template step<kKeys>(from, rows, own, first, to);
    own.data += cache.head_pitch;
    from.data += rows * from.pitch;
    to.data += rows * to.pitch;
  }
}

template <class Pass>
void pass_over(FewRows from, int64_t rows, CacheRows cache, CacheRows upcoming, FewRows to) {
  int64_t t = 0;
  for (; t + kKeysTogether <= cache.count; t += kKeysTogether)
    step_heads<Pass, kKeysTogether>(from, rows, cache, upcoming, t, to);
  for (; t < cache.count; ++t) step_heads<Pass, 1>(from, rows, cache, upcoming, t, to);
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

SARDONYX_EXPORT_LOOPS(AttentionLoops, {kWidth, decoding_loops<PlainMath<float>>(),
                                       decoding_loops<BFloat16Math, kWidensInRegisters>(),
                                       decoding_loops<Float16Math, kWidensInRegisters>(), scale, cap, add,
                                       hide, exponentiate})
