// Attention: softmax(scale * Q K^T + mask) V without the whole matrix of scores, which a target may decline.
#pragma once

#include <functional>
#include <optional>

#include "ir/graph.h"

namespace sardonyx::ir {

// inputs: query[B, H, S, D], key[B, G, T, D] and value[B, G, T, E], floats with one compute_type, where query
// head h uses key head h / (H / G); scale, a scalar of that compute_type; and, each of which may be absent:
// bias[B, H, S, T], a float to add; mask[B, H, S, T], either a float to add after that or a bool that is
// false where the score is -inf; and sinks[H] of the compute_type, one more score in each row that takes its
// share of the weight and has no value.
// sizes: none, or one offset that makes it causal: query s sees the keys t <= s + offset.
// outputs[0]: [B, S, H, E] in compute_type, so that merging the heads is a view. With T = 0 it is zero.
struct Attention final : Primitive {
  enum Input : uint8_t { kQuery, kKey, kValue, kScale, kBias, kMask, kSinks };

  // If positive, each scaled score becomes softcap * tanh(score / softcap).
  double softcap = 0;
  // A row whose softmax is NaN, as when all its scores are -inf, has zero weights instead.
  bool zero_nan_rows = false;
  std::string_view name() const override { return "Attention"; }
  std::string attributes() const override;
  bool takes_epilogue() const override { return true; }
};

// How far the scores [B, H, S, T] have come.
enum class ScoreStage : uint8_t { Scaled, Capped, Masked, Weights };

struct AttentionOptions {
  Value scale;  // one float; absent for 1
  double softcap = 0;
  Value bias, mask;  // may be absent; they broadcast to [B, H, S, T]
  Value sinks;       // may be absent; broadcasts to [H]
  std::optional<Dim> causal_offset;
  bool zero_nan_rows = false;
  // If set, the whole matrix of scores is built, and at each stage this may look at it or replace it.
  std::function<Value(ScoreStage, Value)> visit;
};

// The mask may be absent.
Value add_mask(Value scores, Value mask);

// Gives [B, H, S, E] in compute_type: the primitive, or its decomposition where the target declines it.
Value attention(Value query, Value key, Value value, const AttentionOptions& options);
// The primitive, or nothing.
Value try_attention(Value query, Value key, Value value, const AttentionOptions& options);

}  // namespace sardonyx::ir
