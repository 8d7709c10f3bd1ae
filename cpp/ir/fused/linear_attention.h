// LinearAttention: a matrix of state for each head, written and read token by token. A target may decline it.
#pragma once

#include <array>

#include "ir/graph.h"

namespace sardonyx::ir {

// For H states of K x V numbers and T tokens. In the order of the primitive's inputs, which share one
// compute_type as their dtype. Neighbouring heads share one of fewer queries, keys or states.
struct LinearAttentionInputs {
  Value query;      // [B, Q, T, K]; one of Q and H divides the other
  Value key;        // [B, G, T, K]; G divides H
  Value value;      // [B, H, T, V]
  Value state;      // [B, H, K, V]
  Value retention;  // may be absent; broadcasts to [B, H, T, K]
  Value rate;       // may be absent; broadcasts to [B, H, T]
};

// For each token: state *= retention; state += key x (rate * (value - key . state)), or key x value without a
// rate; output = query . state.
// outputs: [B, T, max(Q, H), V]; the last state; and perhaps every state, [B, T, H, K, V].
struct LinearAttention final : Primitive {
  bool keep_states = false;
  std::string_view name() const override { return "LinearAttention"; }
  std::string attributes() const override { return keep_states ? "keep_states" : ""; }
};

// Takes any floats. The first result is [B, max(Q, H), T, V], and the last is absent unless it is asked for.
// Emits the primitive or, where the target declines it, every token in turn.
std::array<Value, 3> linear_attention(LinearAttentionInputs inputs, bool keep_states);

}  // namespace sardonyx::ir
