// The layers that carry a state of fixed size from one chunk of a sequence to the next: LinearAttention and
// CausalConvWithState.
#include "ir/fused/linear_attention.h"
#include "ops/nn/attention.h"
#include "ops/nn/window.h"

namespace sardonyx::ops {
namespace {

Results linear_attention_operator(Node& node) {
  const int64_t query_heads = positive_integer(node, "q_num_heads");
  const int64_t key_heads = positive_integer(node, "kv_num_heads");
  const bool own_value_heads = node.integer("v_num_heads", 0) != 0;
  const int64_t heads = own_value_heads ? positive_integer(node, "v_num_heads") : key_heads;
  require(own_value_heads ? query_heads == key_heads && heads % key_heads == 0 : query_heads % key_heads == 0,
          "either q_num_heads or v_num_heads may be a multiple of kv_num_heads, got ", query_heads, ", ",
          heads, " and ", key_heads);
  const Value query = split_heads(node.input(0), "the query", query_heads);
  const Dim batch = query.dim(0);
  const Dim length = query.dim(2);
  const Dim width = query.dim(3);
  const Value key = split_heads(with_shape(node.input(1), "the key", {batch, length, width * key_heads}),
                                "the key", key_heads);
  const Value value = split_heads(node.input(2), "the value", heads);
  with_shape(node.input(2), "the value", {batch, length, node.input(2).dim(2)});
  const Value past = with_shape(node.optional_input(3), "past_state", {batch, heads, width, value.dim(3)});

  const int rule = node.choice("update_rule", {"linear", "gated", "delta", "gated_delta"});
  // The two bits of the rule say which of the two gates it has. A gate has `one` or `other` numbers per
  // token.
  const auto gate = [&](int bit, std::string_view name, Dim one, Dim other) {
    const Value given = with_rank(node.optional_input(4 + bit), name, 3);
    require(bool(given) == bool(rule >> bit & 1), "update_rule '", node.text("update_rule"),
            given ? "' forbids " : "' needs ", name);
    return given ? with_shape(given, name, {batch, length, given.dim(2) == other ? other : one}) : given;
  };
  const Value decay = gate(0, "decay", heads, width * heads);
  const Value beta = gate(1, "beta", heads, 1);

  const auto [output, state, states] =
      linear_attention({.query = query,
                        .key = key,
                        .value = value,
                        .state = past ? past : full({batch, heads, width, value.dim(3)}, 0, query.dtype()),
                        .retention = decay ? exp(widen(split_heads(decay, "decay", heads))) : decay,
                        .rate = beta ? swap_axes(beta, 1, 2) : beta},
                       /*keep_states=*/node.wants(2));
  const double scale = node.real("scale");
  const Value scaled =
      scale != 0 ? output * scale : output / sqrt(cast(scalar(max(width, 1)), output.dtype()));
  const DType state_type = past ? past.dtype() : query.dtype();
  return {merge_heads(cast(scaled, query.dtype())), cast(state, state_type),
          states ? cast(states, state_type) : states};
}

Results causal_conv_with_state(Node& node) {
  const Value x = with_rank(node.input(0), "the input", 3);
  const Dim channels = x.dim(1);
  const Dim length = x.dim(2);
  const Value weights = with_shape(node.input(1), "the weight",
                                   {channels, 1, with_rank(node.input(1), "the weight", 3).dim(2)});
  const int64_t taps = kernel_of(node, weights)[0];
  // A single tap has no spacing, however large.
  const int64_t dilation =
      taps == 1 && node.integer("dilation", 1) > 0 ? 1 : positive_integer(node, "dilation", 1);
  const int64_t history = (taps - 1) * dilation;
  const Value past = with_shape(node.optional_input(3), "past_state", {x.dim(0), channels, history});

  const Value samples = past ? concat({past, x}, 2) : x;
  const Sliding sliding{{1}, {dilation}, {past ? 0 : history}, {length}};
  Value y = add_channel_bias(conv(samples, weights, sliding, max(channels, 1).pin()), node.optional_input(2));
  if (node.choice("activation", {"none", "silu", "swish"}) != 0) y = y * sigmoid(y);
  return {cast(y, x.dtype()),
          past ? slice(samples, 2, length, history) : pad(x, {0, 0, history - length}, {0, 0, 0}, 0)};
}

const Family kStateSpaceFamily("", {{"LinearAttention", linear_attention_operator},
                                    {"CausalConvWithState", causal_conv_with_state}});

}  // namespace
}  // namespace sardonyx::ops
