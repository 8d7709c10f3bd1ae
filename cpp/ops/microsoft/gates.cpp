// The gates, norms and mixes that ONNX Runtime fuses for hybrid and multi-stream language models.
#include "ir/fused/rows.h"
#include "ops/activations.h"
#include "ops/microsoft/inputs.h"

namespace sardonyx::ops {
namespace {

Value rms_normalized(const Node& node, Value x) {
  return normalize(x, -1, node.real("epsilon"), /*center=*/false);
}

Results gated_add(Node& node) {
  const Value x = with_rank_at_least(floats(node.input(0), "X"), "X", 1);
  Value gate = floats(node.input(2), "the gate");
  if (const Value weight = floats(node.optional_input(3), "gate_weight"))
    gate = cast(sigmoid(widen(cast(matmul(gate, weight), x.dtype()))), x.dtype());
  Dims rows = x.shape();
  rows.back() = 1;
  return x + with_shape(node.input(1), "Y", x.shape()) * with_shape(gate, "the gate", rows);
}

Results gated_rms_norm(Node& node) {
  const Value x = with_rank_at_least(floats(node.input(0), "X"), "X", 1);
  const DType wide = compute_type(x.dtype());
  const Value scale = with_rank(wide_input(node, 1, "the scale", wide), "the scale", 1);
  const auto by_head = [&](Value all) {
    return unflatten(all, -1, {x.dim(-1) / scale.dim(0), scale.dim(0)});
  };
  const Value gate = by_head(with_shape(wide_input(node, 2, "the gate", wide), "the gate", x.shape()));
  const Value factor =
      node.choice("activation", {"silu", "swish", "sigmoid"}) == 2 ? sigmoid(gate) : silu(gate);
  return flatten(cast(rms_normalized(node, by_head(x)) * scale * factor, x.dtype()), -2, -1);
}

Results linear_attention_gate(Node& node) {
  const Value a = with_rank_at_least(floats(node.input(0), "a"), "a", 1);
  const auto per_head = [&](int index, std::string_view name) {
    return with_shape(wide_input(node, index, name, compute_type(a.dtype())), name, {a.dim(-1)});
  };
  const Value decay =
      cast(per_head(2, "decay_scale") * softplus(widen(a) + per_head(1, "dt_bias")), a.dtype());
  if (!node.wants(1)) return decay;
  return {decay, cast(sigmoid(with_shape(wide_input(node, 3, "b"), "b", a.shape())), a.dtype())};
}

// It rounds after each of its three steps.
Results scaled_silu(Node& node) {
  const Value x = floats(node.input(0), "X");
  const DType wide = compute_type(x.dtype());
  const Value scale = node.optional_input(1)
                          ? single_element(wide_input(node, 1, "the scale", wide), "the scale")
                          : scalar(node.real("alpha"), wide);
  return silu(cast(widen(x) * scale, x.dtype()));
}

Results engram_gate(Node& node) {
  const Value key = with_rank(floats(node.input(0), "the key"), "the key", 4);
  const DType wide = compute_type(key.dtype());
  const auto normed = [&](Value x, int scale_at) {
    const Value scale =
        with_shape(wide_input(node, scale_at, "a scale", wide), "a scale", {key.dim(2), key.dim(3)});
    return rms_normalized(node, x) * scale;
  };
  const Value query = with_shape(wide_input(node, 1, "the query", wide), "the query", key.shape());
  const Value value =
      with_shape(wide_input(node, 2, "the value", wide), "the value", {key.dim(0), key.dim(1), key.dim(3)});
  const Value dot = reduce(Reduction::Sum, normed(key, 3) * normed(query, 4), {3}, /*keep_axes=*/true) /
                    sqrt(cast(scalar(key.dim(3)), wide));
  const Value y = sigmoid(map(ScalarOp::Sign, {dot}) * sqrt(maximum(abs(dot), 1e-6))) * unsqueeze(value, 2);
  return {cast(y, key.dtype()), node.wants(1) ? cast(normed(y, 5), key.dtype()) : Value()};
}

// The first input as [..., branches, width], in its compute_type.
Value branches_of(const Node& node) {
  const Value x = with_rank_at_least(wide_input(node, 0, "the streams"), "the streams", 1);
  if (node.integer("num_branches") == 0) return with_rank_at_least(x, "the streams", 2);
  const int64_t branches = positive_integer(node, "num_branches");
  return unflatten(x, -1, {branches, x.dim(-1) / branches});
}

Value like_streams(const Node& node, Value y) {
  return reshape(cast(y, node.input(0).dtype()), node.input(0).shape());
}

// An input with a number for each branch of each token, or for each element, as it broadcasts to the streams.
Value branch_gates(const Node& node, int index, Value streams) {
  const Value gates = wide_input(node, index, "the mix", streams.dtype());
  Dims shape = streams.shape();
  if (gates.size() != streams.size()) shape.back() = 1;
  return shaped(gates, "the mix", shape);
}

Results branchwise_rms_norm(Node& node) {
  const Value x = branches_of(node);
  if (!node.optional_input(1)) return like_streams(node, rms_normalized(node, x));
  const Value scale = wide_input(node, 1, "the scale", x.dtype());
  const Dims shape = {scale.size() == x.dim(-1) ? 1 : x.dim(-2), x.dim(-1)};
  return like_streams(node, rms_normalized(node, x) * shaped(scale, "the scale", shape));
}

Results hyper_connection_pre_mix(Node& node) {
  const Value streams = branches_of(node);
  const Value sum = reduce(Reduction::Sum, streams * branch_gates(node, 1, streams), {-2});
  return cast(sum * node.real("reduction_scale"), node.input(0).dtype());
}

Results hyper_connection_post_mix(Node& node) {
  Value streams = branches_of(node);
  const Value block =
      with_shape(wide_input(node, 1, "block_output", streams.dtype()), "block_output",
                 joined({streams.shape().begin(), streams.shape().end() - 2}, {streams.dim(-1)}));
  if (node.optional_input(3)) {
    Dims square = streams.shape();
    square.back() = streams.dim(-2);
    const Value mix = with_shape(wide_input(node, 3, "stream_mix", streams.dtype()), "stream_mix", square);
    streams = matmul(swap_axes(mix, -1, -2), streams);
  }
  return like_streams(node, streams + branch_gates(node, 2, streams) * unsqueeze(block, -2));
}

const VendorFamily kMicrosoftGatesFamily(
    kMicrosoft,
    {{"BranchwiseRMSNorm", branchwise_rms_norm, {{"epsilon", 1e-5}, {"num_branches", 0}}},
     {"EngramGate", engram_gate, {{"epsilon", 1e-5}}},
     {"GatedAdd", gated_add},
     {"GatedRMSNorm", gated_rms_norm, {{"activation", "silu"}, {"epsilon", 1e-5}}},
     {"HyperConnectionPostMix", hyper_connection_post_mix, {{"num_branches", 0}}},
     {"HyperConnectionPreMix", hyper_connection_pre_mix, {{"num_branches", 0}, {"reduction_scale", 1.0}}},
     {"LinearAttentionGate", linear_attention_gate, {}, 1 << 1 | 1 << 2},
     {"ScaledSiLU", scaled_silu, {{"alpha", 1.0}}}});

}  // namespace
}  // namespace sardonyx::ops
