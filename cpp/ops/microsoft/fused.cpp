// The fusions that ONNX Runtime's optimisers write into a model: GELUs, normalizations, and products with an
// activation.
#include "ir/fused/rows.h"
#include "ops/activations.h"
#include "ops/microsoft/inputs.h"
#include "ops/nn/normalization.h"
#include "ops/nn/quantization.h"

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

// `decode(index, elements)` makes floats of elements of the input at that index.
Results embed_and_normalize(const Node& node, Value positions, DType dtype,
                            const std::function<Value(int, Value)>& decode) {
  const Value tokens = with_rank(indices(node.input(0), "input_ids"), "input_ids", 2);
  const auto embed = [&](int index, std::string_view name, Value ids) {
    const Value table = with_rank(node.input(index), name, 2);
    with_shape(table, name, {table.dim(0), node.input(2).dim(-1)});
    return cast(decode(index, take(table, ids, 0)), compute_type(dtype));
  };
  broadcastable(indices(positions, "position_ids"), "position_ids", tokens.shape());
  Value sum = embed(2, "word_embedding", tokens) +
              embed(3, "position_embedding", positions ? positions : arange(tokens.dim(1)));
  if (const Value segments =
          with_shape(indices(node.optional_input(1), "segment_ids"), "segment_ids", tokens.shape())) {
    sum = sum + embed(4, "segment_embedding", segments);
  }
  const Value y = scale_and_shift(normalize(sum, -1, node.real("epsilon")), decode(5, node.input(5)),
                                  decode(6, node.input(6)));
  const Value mask = with_shape(indices(node.optional_input(7), "the mask"), "the mask", tokens.shape());
  const Value lengths =
      mask ? reduce(Reduction::Sum, equal(mask, 1), {1}) : zeros({tokens.dim(0)}, DType::Int32);
  return {cast(y, dtype), lengths, cast(sum, dtype)};
}

Results embed_layer_normalization(Node& node) {
  return embed_and_normalize(node, node.optional_input(8), floats(node.input(2), "word_embedding").dtype(),
                             [](int, Value x) { return floats(x, "each table, gamma and beta"); });
}

// The scales of inputs 2 to 6 follow the mask, and their zero points follow those.
Results quantized_embed_layer_normalization(Node& node) {
  return embed_and_normalize(node, {}, node.working_type(DType::Float32), [&](int index, Value x) {
    return dequantize(bytes(x, "each table, gamma and beta"),
                      single_element(floats(node.input(index + 6), "a scale"), "a scale"),
                      single_element(bytes(node.input(index + 11), "a zero point"), "a zero point"));
  });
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

// The standard operator that the attribute `activation` names.
Value activated(const Node& node, Value x, const std::vector<double>& parameters) {
  if (node.text("activation", "").empty()) return x;
  // In the order of how many parameters they take.
  const int rank = node.choice(
      "activation", {"Relu", "Tanh", "Sigmoid", "HardSwish", "Softplus", "Softsign", "LeakyRelu", "Elu",
                     "ThresholdedRelu", "Clip", "HardSigmoid", "Selu", "ScaledTanh", "ParametricSoftplus"});
  const size_t count = rank < 6 ? 0 : rank < 9 ? 1 : 2;
  const std::string op_type = node.text("activation");
  require(parameters.size() >= count, "the activation ", op_type, " needs ", count,
          " parameters or more, got ", parameters);
  const std::string names[] = {op_type == "Clip" ? "min" : "alpha", op_type == "Clip"   ? "max"
                                                                    : op_type == "Selu" ? "gamma"
                                                                                        : "beta"};
  std::vector<Node::Setting> settings;
  for (size_t i = 0; i < count; ++i) settings.emplace_back(names[i], parameters[i]);
  return cast(node.lower_as(op_type, 6, {widen(x)}, settings)[0], x.dtype());
}

// The node has the inputs and the attributes of a standard operator, and more.
Value as_standard(const Node& node, std::string_view op_type) {
  for (const Value input : node.inputs()) floats(input, "every input");
  return node.lower_as(op_type, 11, node.inputs())[0];
}

Results fused_conv(Node& node) {
  Value y = as_standard(node, "Conv");
  if (const Value residual = with_shape(node.optional_input(3), "Z", y.shape())) y = y + residual;
  return activated(node, y, node.reals("activation_params"));
}

Results fused_gemm(Node& node) {
  std::vector<double> parameters;
  for (const char* name : {"activation_alpha", "activation_beta", "activation_gamma"}) {
    if (node.has(name)) parameters.push_back(node.real(name));
  }
  return activated(node, as_standard(node, "Gemm"), parameters);
}

const VendorFamily kMicrosoftFusedFamily(
    kMicrosoft,
    {{"Gelu", biased_gelu<false>},
     {"BiasGelu", biased_gelu<false>},
     {"FastGelu", biased_gelu<true>},
     {"QuickGelu", quick_gelu, {{"alpha", 1.702}}},
     {"SkipLayerNormalization", skip_layer_normalization<true>, {{"epsilon", 1e-12}}},
     {"SkipSimplifiedLayerNormalization", skip_layer_normalization<false>, {{"epsilon", 1e-12}}},
     {"EmbedLayerNormalization", embed_layer_normalization, {{"epsilon", 1e-12}, {"mask_index_type", kInt}}},
     {"QEmbedLayerNormalization", quantized_embed_layer_normalization, {{"epsilon", 1e-12}}, kAllInputs},
     {"FusedMatMul", fused_matmul,
      product_attributes() + AttributeSchemas{{"transBatchA", 0}, {"transBatchB", 0}}},
     {"TransposeMatMul", fused_matmul, product_attributes()},
     {"FusedConv", fused_conv,
      convolution_attributes() + AttributeSchemas{{"activation", kText}, {"activation_params", kFloats}}},
     {"FusedGemm", fused_gemm,
      product_attributes() + AttributeSchemas{{"activation", kText},
                                              {"activation_alpha", kFloat},
                                              {"activation_beta", kFloat},
                                              {"activation_gamma", kFloat},
                                              {"beta", 1.0}}}});
const VendorFamily kInDefaultDomain("", {{"SimplifiedLayerNormalization",
                                          simplified_layer_normalization,
                                          {{"axis", -1}, {"epsilon", 1e-5}, {"stash_type", 1}}}});

}  // namespace
}  // namespace sardonyx::ops
