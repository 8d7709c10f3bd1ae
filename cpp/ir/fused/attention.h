// Attention: softmax(scale * Q K^T + mask) V without the whole matrix of scores, which a target may decline.
#pragma once

#include <functional>
#include <optional>

#include "ir/graph.h"

namespace sardonyx::ir {

// inputs: query[B, H, S, D], key[B, G, T, D] and value[B, G, T, E], floats with one compute_type, where query
// head h uses key head h / (H / G); scale, a scalar of that compute_type; and perhaps mask[B, H, S, T],
// either a float to add or a bool that is false where the score is -inf.
// sizes: none, or one offset that makes it causal: query s sees the keys t <= s + offset.
// outputs[0]: [B, S, H, E] in compute_type, so that merging the heads is a view. With T = 0 it is zero.
struct Attention final : Primitive {
  // A row whose softmax is NaN, as when all its scores are -inf, has zero weights instead.
  bool zero_nan_rows = false;
  std::string_view name() const override { return "Attention"; }
  std::string attributes() const override { return zero_nan_rows ? "zero_nan_rows" : ""; }
  bool takes_epilogue() const override { return true; }
};

// How far the scores [B, H, S, T] have come.
enum class ScoreStage : uint8_t { Scaled, Capped, Masked, Weights };

struct AttentionOptions {
  Value scale;  // one float; absent for 1
  Value mask;   // may be absent; broadcasts to [B, H, S, T]
  std::optional<Dim> causal_offset;
  bool zero_nan_rows = false;
  // If set, the whole matrix of scores is built, and at each stage this may look at it or replace it.
  std::function<Value(ScoreStage, Value)> visit;
};

// The mask may be absent.
Value add_mask(Value scores, Value mask);

// Gives [B, H, S, E] in compute_type: the primitive, or its decomposition where the target declines it.
Value attention(Value query, Value key, Value value, const AttentionOptions& options);

}  // namespace sardonyx::ir
