// The parts of attention that are not a matrix product or a softmax.
#pragma once

#include <cstdint>

namespace sardonyx::cpu {

struct AttentionLoops {
  // scores[t] = query . keys[t], for `count` keys that lie `pitch` elements apart. With few queries this
  // beats transposing the keys for a product.
  void (*dot_keys)(const float* query, const float* keys, int64_t pitch, int64_t depth, int64_t count,
                   float* scores);
  // to[i] = from[i] * factor; they may be the same.
  void (*scale)(const float* from, float factor, int64_t count, float* to);
  void (*add)(const float* mask, int64_t count, float* scores);
  // Sets the scores whose flag is 0 to -inf.
  void (*hide)(const int32_t* flags, int64_t count, float* scores);
  // Turns scores into e^(score - largest), and writes the largest and the sum of those. If all are -inf, each
  // gives 0.
  void (*exponentiate)(float* scores, int64_t count, float* largest_and_sum);
};

}  // namespace sardonyx::cpu
