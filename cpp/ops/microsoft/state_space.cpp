// ONNX Runtime's layers that carry a state of fixed size: linear attention and causal convolution, over a
// batch or over sequences that are packed end to end.
#include "ir/fused/linear_attention.h"
#include "ops/activations.h"
#include "ops/microsoft/inputs.h"
#include "ops/nn/attention.h"

namespace sardonyx::ops {
namespace {

// Bit 0 says that the state decays, and bit 1 that an update has a rate.
int update_rule(const Declaration& node) {
  return node.choice("update_rule", {"linear", "gated", "delta", "gated_delta"});
}

// The output, scaled, as [B, T, heads, V]; and the last state.
std::pair<Value, Value> scaled_linear_attention(const Node& node, const LinearAttentionInputs& inputs) {
  const Dim heads = inputs.state.dim(1), query_heads = inputs.query.dim(1), key_heads = inputs.key.dim(1);
  require(key_heads > 0 && query_heads > 0 && heads % key_heads == 0 &&
              max(heads, query_heads) % min(heads, query_heads) == 0,
          "the heads of the query, the key and the value must divide one another, got ", query_heads, ", ",
          key_heads, " and ", heads);
  const auto [output, state, unused] = linear_attention(inputs, /*keep_states=*/false);
  const double scale = node.real("scale");
  const Value width = cast(scalar(max(inputs.query.dim(3), 1)), output.dtype());
  return {swap_axes(scale != 0 ? output * scale : output / sqrt(width), 1, 2), state};
}

// Unlike the standard one, kv_num_heads counts the values, and the keys may have fewer heads.
Results microsoft_linear_attention(Node& node) {
  const int64_t heads = positive_integer(node, "kv_num_heads");
  const Value query =
      split_heads(floats(node.input(0), "the query"), "the query", positive_integer(node, "q_num_heads"));
  const Dim batch = query.dim(0), length = query.dim(2), width = query.dim(3);
  const auto per_token = [&](int index, std::string_view name) {
    const Value x = with_rank(floats(node.input(index), name), name, 3);
    return with_shape(x, name, {batch, length, x.dim(2)});
  };
  const Value key = per_token(1, "the key");
  require(width > 0 && key.dim(2) > 0 && key.dim(2) % width == 0, "the key must have heads of ", width,
          ", got ", key);
  LinearAttentionInputs inputs{query, split_heads(key, "the key", key.dim(2) / width),
                               split_heads(per_token(2, "the value"), "the value", heads)};
  const Dims state_shape = {batch, heads, width, inputs.value.dim(3)};
  const Value past = with_shape(floats(node.optional_input(3), "past_state"), "past_state", state_shape);
  inputs.state = past ? past : zeros(state_shape, query.dtype());
  if (update_rule(node) & 1)
    inputs.retention = exp(widen(split_heads(per_token(4, "decay"), "decay", heads)));
  if (update_rule(node) & 2) inputs.rate = swap_axes(per_token(5, "beta"), 1, 2);
  const auto [y, state] = scaled_linear_attention(node, inputs);
  return {flatten(cast(y, query.dtype()), 2, 3), cast(state, inputs.state.dtype())};
}

// Calls `layer(sequence, first token, tokens)` for each of the sequences whose bounds are `offsets`, and
// joins each of its two results along their first axis.
Results by_sequence(const Node& node, Value offsets, Dim total,
                    const std::function<Values(int64_t, Dim, Dim)>& layer) {
  const Dims bounds = node.read_dims(with_rank(indices(offsets, "the offsets"), "the offsets", 1));
  bool is_ordered = bounds.size() > 1 && bounds[0] == 0 && bounds.back() == total;
  for (size_t i = 1; i < bounds.size(); ++i) is_ordered = is_ordered && bounds[i - 1] <= bounds[i];
  if (!is_ordered)
    fail(ErrorKind::Input, "the offsets of the sequences must rise from 0 to ", total, ", got ", bounds);
  Values outputs, states;
  for (int64_t i = 0; i + 1 < std::ssize(bounds); ++i) {
    const Values results = layer(i, bounds[i], bounds[i + 1] - bounds[i]);
    outputs.push_back(results[0]);
    states.push_back(results[1]);
  }
  return {concat(outputs, 0), concat(states, 0)};
}

// GatedDeltaNet's decay, in logarithms, as [tokens, heads, 1 or width].
Value delta_net_decay(const Node& node, Dim tokens, Dim heads, Dim width, DType dtype) {
  const auto per_head = [&](int index, std::string_view name, Dim rows) {
    const Value x = wide_input(node, index, name, dtype);
    return shaped(x, name, {rows, heads, x.size() == rows * heads ? 1 : width});
  };
  const Value given = per_head(4, "decay", tokens);
  const int activation = node.choice("gate_activation", {"none", "softplus", "qwen", "sigmoid", "kda"});
  if (activation == 0) return given;
  const Value rate = exp(per_head(7, "a_log", 1)), biased = given + per_head(8, "dt_bias", 1);
  return activation <= 2 ? -rate * softplus(biased) : node.real("gate_lower_bound") * sigmoid(rate * biased);
}

// The inputs of every token, as [tokens, heads, ...], and the states as [B, heads, K, V] if they are given.
LinearAttentionInputs delta_net_inputs(const Node& node, Value query) {
  LinearAttentionInputs all{query};
  if (const Value state = with_rank(floats(node.optional_input(6), "initial_state"), "initial_state", 4))
    all.state = swap_axes(state, 2, 3);
  const Dim tokens = query.dim(0);
  if (node.optional_input(1)) {
    const Value value = with_rank(floats(node.input(2), "the value"), "the value", node.input(0).rank());
    all.key = shaped(floats(node.input(1), "the key"), "the key", query.shape());
    all.value = shaped(value, "the value", {tokens, value.dim(-2), value.dim(-1)});
  } else {
    require(bool(all.state), "a packed query needs initial_state");
    const Dim width = all.state.dim(2), values = all.state.dim(1) * all.state.dim(3),
              keys = (query.dim(1) - values) / 2;
    all.query = unflatten(slice(query, 1, 0, keys), 1, {keys / width, width});
    all.key = unflatten(slice(query, 1, keys, keys), 1, {keys / width, width});
    all.value = unflatten(slice(query, 1, keys * 2, query.dim(1) - keys * 2), 1,
                          {all.state.dim(1), all.state.dim(3)});
  }
  const Dim heads = all.value.dim(1);
  const DType wide = compute_type(query.dtype());
  if (node.flag("qk_l2_norm")) {
    for (Value* x : {&all.query, &all.key})
      *x = widen(*x) / sqrt(reduce(Reduction::Sum, square(widen(*x)), {2}, /*keep_axes=*/true) + 1e-6);
  }
  if (update_rule(node) & 1) all.retention = exp(delta_net_decay(node, tokens, heads, all.key.dim(2), wide));
  if (update_rule(node) & 2) {
    const Value beta = shaped(wide_input(node, 5, "beta", wide), "beta", {tokens, heads});
    all.rate = node.choice("beta_activation", {"none", "sigmoid"}) == 1 ? sigmoid(beta) : beta;
  }
  return all;
}

Results gated_delta_net(Node& node) {
  const Value given = floats(node.input(0), "the query");
  const int token_axes = given.rank() - (node.optional_input(1) ? 2 : 1);
  require(token_axes == 1 || token_axes == 2, "the query must have one or two axes of tokens, got ", given);
  const LinearAttentionInputs all = delta_net_inputs(node, flatten(given, 0, token_axes - 1));
  const Value offsets = node.optional_input(3);
  require(offsets || all.state || token_axes == 2, "it needs cu_seqlens or initial_state");
  const Dim total = all.query.dim(0);
  const Dim batch = offsets ? offsets.size() - 1 : token_axes == 2 ? given.dim(0) : all.state.dim(0);
  const Dims state_shape = {batch, all.value.dim(1), all.key.dim(2), all.value.dim(2)};
  const DType state_type = node.working_type(DType::Float32);
  const Value states = all.state ? with_shape(all.state, "initial_state, transposed,", state_shape)
                                 : zeros(state_shape, state_type);

  const auto layer = [&](Value state, Dim first, Dim tokens) -> Values {
    const auto part = [&](Value x) {
      return x ? swap_axes(unflatten(slice(x, 0, first, tokens), 0, {state.dim(0), tokens / state.dim(0)}), 1,
                           2)
               : x;
    };
    const auto [y, last] = scaled_linear_attention(
        node, {part(all.query), part(all.key), part(all.value), state, part(all.retention), part(all.rate)});
    return {flatten(cast(y, given.dtype()), 0, 1), swap_axes(cast(last, states.dtype()), 2, 3)};
  };
  const Values results = !offsets ? layer(states, 0, total)
                                  : by_sequence(node, offsets, total, [&](int64_t i, Dim first, Dim tokens) {
                                      return layer(slice(states, 0, i, 1), first, tokens);
                                    }).values;
  return {unflatten(results[0], 0, {given.shape().begin(), given.shape().begin() + token_axes}), results[1],
          zeros({batch, 0}, state_type)};
}

// The standard operator, on x[B, channels, L].
Values causal_conv(const Node& node, Value x, Value bias, Value past) {
  return node.lower_as("CausalConvWithState", 29,
                       {floats(x, "the input"), floats(node.input(1), "the weight"), floats(bias, "the bias"),
                        floats(past, "the state")});
}

Results microsoft_causal_conv(Node& node) {
  const Value x = with_rank_at_least(node.input(0), "the input", 3);
  const Value past = with_rank(node.optional_input(3), "past_state", x.rank());
  if (!node.flag("channels_last")) return causal_conv(node, x, node.optional_input(2), past);
  const auto channels_first = [](Value all) { return all ? swap_axes(flatten(all, 2, -1), 1, 2) : all; };
  Values results = causal_conv(node, channels_first(x), node.optional_input(2), channels_first(past));
  for (Value& result : results)
    result = unflatten(swap_axes(result, 1, 2), 2, {x.shape().begin() + 2, x.shape().end()});
  return results;
}

Results varlen_causal_conv(Node& node) {
  const Value x = with_rank(node.input(0), "the input", 2);
  const Value states = with_rank(node.input(4), "initial_state", 3);
  require(states.dim(0) + 1 == node.input(2).size(), "initial_state must have a row for each sequence, got ",
          states);
  Results all = by_sequence(node, node.input(2), x.dim(0), [&](int64_t i, Dim first, Dim tokens) -> Values {
    const Values results = causal_conv(node, unsqueeze(swap_axes(slice(x, 0, first, tokens), 0, 1), 0),
                                       node.optional_input(3), slice(states, 0, i, 1));
    return {swap_axes(squeeze(results[0], 0), 0, 1), results[1]};
  });
  all.values.push_back(zeros({states.dim(0), 0, x.dim(1)}, x.dtype()));
  return all;
}

// These serve speculative decoding, or exist for ONNX Runtime's CUDA kernels alone.
void check_state(const Declaration& node) {
  for (const char* name :
       {"state_window", "state_update_capacity", "state_length", "input_channels", "input_channel_offset"})
    refuse_if(node.flag(name), name);
  refuse_if(node.integer("state_channels_last", -1) != -1, "state_channels_last");
  refuse_if(node.integer("ndim", 1) != 1, "an ndim other than 1");
  refuse_if(node.op_type() == "VarlenCausalConvWithState" && node.has_input(6), "kernel_delta");
}

const AttributeSchemas kLinearAttributes = {
    {"chunk_size", 64}, {"scale", 0.0}, {"update_rule", "gated_delta"}};
const AttributeSchemas kCausalConvAttributes = {
    {"activation", "none"}, {"dilation", 1}, {"state_update_capacity", 0}};

const VendorFamily kMicrosoftStateSpaceFamily(
    kMicrosoft,
    {{"LinearAttention", microsoft_linear_attention,
      kLinearAttributes + AttributeSchemas{{"kv_num_heads", kInt, kRequired},
                                           {"q_num_heads", kInt, kRequired},
                                           {"state_window", 0}},
      0, check_state},
     {"GatedDeltaNet", gated_delta_net,
      kLinearAttributes + AttributeSchemas{{"beta_activation", "none"},
                                           {"gate_activation", "none"},
                                           {"gate_lower_bound", -5.0},
                                           {"qk_l2_norm", 0},
                                           {"state_update_capacity", 0}},
      1 << 7 | 1 << 8, check_state},
     {"CausalConvWithState", microsoft_causal_conv,
      kCausalConvAttributes + AttributeSchemas{{"channels_last", 0},
                                               {"input_channel_offset", 0},
                                               {"input_channels", 0},
                                               {"ndim", 1},
                                               {"state_channels_last", -1},
                                               {"state_length", 0},
                                               {"state_window", 0}},
      0, check_state},
     {"VarlenCausalConvWithState", varlen_causal_conv,
      kCausalConvAttributes + AttributeSchemas{{"delta_offset", 0}, {"group_size", 1}}, 0, check_state}});

}  // namespace
}  // namespace sardonyx::ops
