// The parts that the attention operators of every domain are made of. Heads are [B, heads, S, width].
#pragma once

#include "ir/fused/attention.h"
#include "ops/nn/operands.h"

namespace sardonyx::ops {

Value split_heads(Value x, std::string_view name, Dim heads);  // of [B, S, heads * width]
Value merge_heads(Value x);
// `fresh` after the optional `past`, along the sequence.
Value after_past(Value past, std::string_view name, Value fresh);

// Masks are bool, or floats to add to the scores; they broadcast to [B, H, S, T], and either may be absent.
Value both_masks(Value a, Value b);

struct Scoring {
  double scale = 0;  // 0: one over the square root of a head's width
  double softcap = 0;
  Value mask;
  Value sinks;
  std::optional<Dim> causal_offset;  // query s sees the keys t <= s + offset, and it is not negative
  // If set, the whole matrix of scores is built, and at each stage this may look at it or replace it.
  std::function<Value(ScoreStage, Value)> visit;
};

inline Dims score_shape(Value query, Dim keys) { return {query.dim(0), query.dim(1), query.dim(2), keys}; }

// Has `attend` leave the scores of one stage in `result`.
inline void show_scores(Scoring& scoring, ScoreStage shown, Value& result) {
  scoring.visit = [&result, shown](ScoreStage stage, Value scores) {
    if (stage == shown) result = scores;
    return scores;
  };
}

// Gives [B, H, S, E] in compute_type. A query that may see no key gives zeros.
Value attend(Value query, Value key, Value value, const Scoring& scoring);

// Turns the first 2 * n elements of each head by angles whose cosines and sines broadcast to [B, heads, S,
// n]. The pairs are neighbours if `interleaved`, and otherwise n apart.
Value rotate_heads(Value x, Value cosines, Value sines, bool interleaved);

}  // namespace sardonyx::ops
