// The parts of attention that are not a matrix product or a softmax.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sardonyx::cpu {

// Keys or values of some heads, each dense, where they lie. Sizes are in bytes.
struct CacheRows {
  const std::byte* data = nullptr;
  int64_t pitch = 0;
  int64_t bytes = 0;  // of a row
  int64_t count = 0;
  int64_t heads = 0;
  int64_t head_pitch = 0;
};

// A few rows of float32, `pitch` elements apart.
struct FewRows {
  float* data;
  int64_t pitch;
};

// With few queries these beat a matrix product, which would transpose the keys. Keys and values are whole
// vectors. Each head meets the next `rows` rows. Each loop fetches the `upcoming` rows into the cache as it
// goes.
struct DecodingLoops {
  // scores[r][t] = queries[r] . keys[t]
  void (*score)(FewRows queries, int64_t rows, CacheRows keys, CacheRows upcoming, FewRows scores);
  // sums[r] += weights[r][t] * values[t], over all t
  void (*mix)(FewRows weights, int64_t rows, CacheRows values, CacheRows upcoming, FewRows sums);
};

struct AttentionLoops {
  int lanes;
  // By the cache's dtype. The narrow ones are null where the instruction set cannot widen them cheaply.
  DecodingLoops float32, bfloat16, float16;
  // to[i] = from[i] * factor; they may be the same.
  void (*scale)(const float* from, float factor, int64_t count, float* to);
  void (*cap)(float limit, int64_t count, float* scores);  // limit * tanh(score / limit)
  void (*add)(const float* mask, int64_t count, float* scores);
  // Sets the scores whose flag is 0 to -inf.
  void (*hide)(const int32_t* flags, int64_t count, float* scores);
  // Turns scores into e^(score - largest), and writes the largest and the sum of those. If all are -inf, each
  // gives 0.
  void (*exponentiate)(float* scores, int64_t count, float* largest_and_sum);
};

}  // namespace sardonyx::cpu
