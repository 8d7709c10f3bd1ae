// The fusions that ONNX Runtime's optimisers write into a model: GELUs, normalizations, and products with an
// activation.
#include "ir/fused/rows.h"
#include "ops/activations.h"
#include "ops/microsoft/inputs.h"
#include "ops/nn/normalization.h"

namespace sardonyx::ops {
namespace {

Value biased_input(const Node& node) {
  return plus_bias(widen(floats(node.input(0), "X")), node.optional_input(1));
}

template <bool kByTanh>
Results biased_gelu(Node& node) {
  return cast(gelu(biased_input(node), kByTanh), node.input(0).dtype());
}

Results quick_gelu(Node& node) {
  const Value x = biased_input(node);
  return cast(x * sigmoid(x * node.real("alpha")), node.input(0).dtype());
}

Value inverse_deviation(const Moments& row, double epsilon) { return 1.0 / sqrt(row.variance + epsilon); }

Results simplified_layer_normalization(Node& node) {
  const Value x = stashed(node, floats(node.input(0), "X"));
  const Value scale = floats(node.input(1), "the scale");
  const int axis = x.axis(node.integer("axis"));
  const double epsilon = node.real("epsilon");
  const Value y =
      cast(scale_and_shift(normalize(x, axis, epsilon, /*center=*/false), scale, {}), scale.dtype());
  if (!node.wants(1)) return y;
  const Moments row = moments(x, axis_range(axis, x.rank()), /*center=*/false);
  return {y, cast(inverse_deviation(row, epsilon), node.working_type(node.dtype("stash_type")))};
}

// Without centring there is no beta, and the bias takes its place among the inputs.
template <bool kCenter>
Results skip_layer_normalization(Node& node) {
  const Value x = with_rank_at_least(floats(node.input(0), "the input"), "the input", 1);
  const Value skip = broadcastable(floats(node.input(1), "skip"), "skip", x.shape());
  const Value sum =
      plus_bias(widen(x) + cast(skip, compute_type(x.dtype())), node.optional_input(kCenter ? 4 : 3));
  const double epsilon = node.real("epsilon");
  const Value y = scale_and_shift(normalize(sum, -1, epsilon, kCenter), floats(node.input(2), "gamma"),
                                  kCenter ? floats(node.optional_input(3), "beta") : Value());
  Values results = {cast(y, x.dtype()), {}, {}, cast(sum, x.dtype())};
  if (node.wants(1) || node.wants(2)) {
    const Moments row = moments(sum, {-1}, kCenter);
    const DType dtype = node.working_type(DType::Float32);
    results[1] = kCenter ? cast(row.mean, dtype) : zeros(row.variance.shape(), dtype);
    results[2] = cast(inverse_deviation(row, epsilon), dtype);
  }
  return results;
}

Results embed_layer_normalization(Node& node) {
  const Value tokens = with_rank(indices(node.input(0), "input_ids"), "input_ids", 2);
  const Value words = with_rank(floats(node.input(2), "word_embedding"), "word_embedding", 2);
  const auto embed = [&](int index, std::string_view name, Value ids) {
    const Value table = with_rank(floats(node.input(index), name), name, 2);
    with_shape(table, name, {table.dim(0), words.dim(1)});
    return cast(take(table, ids, 0), compute_type(words.dtype()));
  };
  const Value positions =
      broadcastable(indices(node.optional_input(8), "position_ids"), "position_ids", tokens.shape());
  Value sum = embed(2, "word_embedding", tokens) +
              embed(3, "position_embedding", positions ? positions : arange(tokens.dim(1)));
  if (const Value segments =
          with_shape(indices(node.optional_input(1), "segment_ids"), "segment_ids", tokens.shape())) {
    sum = sum + embed(4, "segment_embedding", segments);
  }
  const Value y = scale_and_shift(normalize(sum, -1, node.real("epsilon")), floats(node.input(5), "gamma"),
                                  floats(node.input(6), "beta"));
  const Value mask = with_shape(indices(node.optional_input(7), "the mask"), "the mask", tokens.shape());
  const Value lengths =
      mask ? reduce(Reduction::Sum, equal(mask, 1), {1}) : zeros({tokens.dim(0)}, DType::Int32);
  return {cast(y, words.dtype()), lengths, cast(sum, words.dtype())};
}

// A transposed batch is stored as [rows, batch..., columns].
Results fused_matmul(Node& node) {
  const auto operand = [&](int index, const std::string& name) {
    Value x = floats(node.input(index), name);
    if (node.flag("transBatch" + name)) x = move_axis(with_rank_at_least(x, name, 3), 0, -2);
    return node.flag("trans" + name) && x.rank() > 1 ? swap_axes(x, -1, -2) : x;
  };
  const Value a = operand(0, "A");
  return cast(matmul(a, operand(1, "B")) * node.real("alpha"), a.dtype());
}

Value activated(const Node& node, Value x, const std::vector<double>& parameters) {
  const auto parameter = [&](size_t index) {
    require(index < parameters.size(), "the activation ", node.text("activation"), " needs ", index + 1,
            " parameters or more, got ", parameters);
    return parameters[index];
  };
  if (node.text("activation", "").empty()) return x;
  switch (node.choice("activation",
                      {"Relu", "Tanh", "Sigmoid", "LeakyRelu", "Clip", "HardSigmoid", "HardSwish"})) {
    case 0: return maximum(x, 0);
    case 1: return tanh(x);
    case 2: return sigmoid(x);
    case 3: return where(less(x, 0), x * parameter(0), x);
    case 4: return clamp(x, parameter(0), parameter(1));
    case 5: return clamp(x * parameter(0) + parameter(1), 0, 1);
    default: return x * clamp(x / 6 + 0.5, 0, 1);
  }
}

// The node has the inputs and the attributes of a standard operator, and more.
Value as_standard(Node& node, std::string_view op_type) {
  for (const Value input : node.inputs()) floats(input, "every input");
  return find_operator("", op_type)->lower(node).values[0];
}

Results fused_conv(Node& node) {
  Value y = as_standard(node, "Conv");
  if (const Value residual = with_shape(node.optional_input(3), "Z", y.shape())) y = y + residual;
  return cast(activated(node, widen(y), node.reals("activation_params")), y.dtype());
}

Results fused_gemm(Node& node) {
  const Value y = as_standard(node, "Gemm");
  std::vector<double> parameters;
  for (const char* name : {"activation_alpha", "activation_beta"}) {
    if (node.has(name)) parameters.push_back(node.real(name));
  }
  return cast(activated(node, widen(y), parameters), y.dtype());
}

const Family kMicrosoftFusedFamily(kMicrosoft,
                                   {{"Gelu", biased_gelu<false>},
                                    {"BiasGelu", biased_gelu<false>},
                                    {"FastGelu", biased_gelu<true>},
                                    {"QuickGelu", quick_gelu},
                                    {"SkipLayerNormalization", skip_layer_normalization<true>},
                                    {"SkipSimplifiedLayerNormalization", skip_layer_normalization<false>},
                                    {"EmbedLayerNormalization", embed_layer_normalization},
                                    {"FusedMatMul", fused_matmul},
                                    {"FusedConv", fused_conv},
                                    {"FusedGemm", fused_gemm}});
const Family kInDefaultDomain("", {{"SimplifiedLayerNormalization", simplified_layer_normalization}});

}  // namespace
}  // namespace sardonyx::ops
