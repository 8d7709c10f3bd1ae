// The operators that ONNX Runtime's static quantizer writes. Each dequantizes, computes and quantizes.
#include "ir/fused/rows.h"
#include "ops/microsoft/inputs.h"
#include "ops/nn/quantization.h"
#include "ops/nn/window.h"

namespace sardonyx::ops {
namespace {

Value scale_at(const Node& node, int index) {
  return cast(single_element(floats(node.input(index), "a scale"), "a scale"), DType::Float32);
}
Value zero_point_at(const Node& node, int index) {
  return single_element(bytes(node.optional_input(index), "a zero point"), "a zero point");
}

// An input is followed by its scale and its zero point.
Value dequantized_input(const Node& node, int index) {
  return dequantize(bytes(node.input(index), "a quantized input"), scale_at(node, index + 1),
                    zero_point_at(node, index + 2));
}

Value quantized_output(const Node& node, int scale, Value y) {
  const Value zero_point = zero_point_at(node, scale + 1);
  return quantize(y / scale_at(node, scale), zero_point, (zero_point ? zero_point : node.input(0)).dtype());
}

Results add(Node& node) {
  return quantized_output(node, 6, dequantized_input(node, 0) + dequantized_input(node, 3));
}
Results multiply(Node& node) {
  return quantized_output(node, 6, dequantized_input(node, 0) * dequantized_input(node, 3));
}
Results logistic(Node& node) { return quantized_output(node, 3, sigmoid(dequantized_input(node, 0))); }

Results qlinear_leaky_relu(Node& node) {
  const Value x = dequantized_input(node, 0);
  return quantized_output(node, 3, where(less(x, 0), x * node.real("alpha"), x));
}

// The attribute `opset` says which version of Softmax this stands for.
Results qlinear_soft_max(Node& node) {
  const Value x = dequantized_input(node, 0);
  const int axis = x.axis(node.integer("axis"));
  const Value rows = node.integer("opset") < 13 ? flatten(x, axis, x.rank() - 1) : x;
  return reshape(quantized_output(node, 3, softmax(rows, axis)), x.shape());
}

Results concatenate_inputs(Node& node) {
  const int count = static_cast<int>(node.inputs().size());
  require(count >= 5 && count % 3 == 2,
          "expected a scale, a zero point and three inputs for each tensor, got ", count, " inputs");
  Values parts;
  for (int index = 2; index < count; index += 3)
    parts.push_back(quantized_output(node, 0, dequantized_input(node, index)));
  return concat(parts, node.integer("axis"));
}

// Averages the codes, so that the input is read as bytes.
Results qlinear_global_average_pool(Node& node) {
  const Value x = with_rank_at_least(bytes(node.input(0), "X"), "X", 3);
  const int first = node.flag("channels_last") ? 1 : 2;
  const Value sums = reduce(Reduction::Sum, x, axis_range(first, first + x.rank() - 2), /*keep_axes=*/true);
  const Value means = cast(sums, DType::Float32) / product(std::span(x.shape()).subspan(first, x.rank() - 2));
  return quantized_output(node, 3, dequantize(means, scale_at(node, 1), zero_point_at(node, 2)));
}

Results qlinear_average_pool(Node& node) {
  const int channels = node.flag("channels_last") ? -1 : 1;
  const Value x = move_axis(with_rank_at_least(dequantized_input(node, 0), "X", 3), channels, 1);
  return move_axis(quantized_output(node, 3, window_means(node, x)), 1, channels);
}

// Without y_scale the result is float32.
Results qlinear_gemm(Node& node) {
  const auto matrix = [&](int index, const std::string& name) {
    const Value x = with_rank(bytes(node.input(index), name), name, 2);
    return node.flag("trans" + name) ? swap_axes(x, 0, 1) : x;
  };
  const Value a = matrix(0, "A");
  const Value b = matrix(3, "B");
  Value sums =
      centred_matmul(a, zero_point_at(node, 2), b,
                     column_parameter(bytes(node.optional_input(5), "b_zero_point"), "b_zero_point", a, b));
  if (const Value c = node.optional_input(6)) sums = sums + broadcastable(c, "C", sums.shape());
  const Value b_scale =
      cast(column_parameter(floats(node.input(4), "b_scale"), "b_scale", a, b), DType::Float32);
  const Value factor = scale_at(node, 1) * node.real("alpha") * b_scale;
  if (!node.optional_input(7))
    return cast(cast(sums, DType::Float32) * factor, node.working_type(DType::Float32));
  return quantize(cast(sums, DType::Float32) * (factor / scale_at(node, 7)), zero_point_at(node, 8),
                  node.input(8).dtype());
}

Results qlinear_where(Node& node) {
  require(node.input(0).dtype() == DType::Bool, "the condition must be bool, got ", node.input(0));
  const Value y = where(node.input(0), dequantized_input(node, 1), dequantized_input(node, 4));
  return quantize(y / scale_at(node, 7), zero_point_at(node, 8), node.input(1).dtype());
}

// A standard operator on a first input that may have its channels last.
Value with_channels_first(const Node& node, std::string_view op_type, bool channels_last) {
  const int channels = channels_last ? -1 : 1;
  Values inputs = node.inputs();
  inputs.at(0) = move_axis(with_rank_at_least(bytes(node.input(0), "x"), "x", 3), channels, 1);
  return move_axis(node.lower_as(op_type, 12, inputs)[0], 1, channels);
}

Results microsoft_qlinear_conv(Node& node) {
  for (const int index : {2, 3, 5, 7}) bytes(node.input(index), "the weights and each zero point");
  for (const int index : {1, 4, 6}) floats(node.input(index), "a scale");
  indices(node.optional_input(8), "B");
  return with_channels_first(node, "QLinearConv", node.flag("channels_last"));
}

Results nhwc_max_pool(Node& node) { return with_channels_first(node, "MaxPool", true); }

// The same as the standard ones, which took in their extra types later.
Results standard(Node& node) { return node.lower_as(node.op_type(), 21, node.inputs()); }

const VendorFamily kMicrosoftQlinearFamily(
    kMicrosoft,
    {{"QLinearAdd", add, {}, kAllInputs},
     {"QLinearMul", multiply, {}, kAllInputs},
     {"QLinearSigmoid", logistic, {}, kAllInputs},
     {"QLinearLeakyRelu", qlinear_leaky_relu, {{"alpha", 0.01}}, kAllInputs},
     {"QLinearSoftmax", qlinear_soft_max, {{"axis", -1}, {"opset", kInt, kRequired}}, kAllInputs},
     {"QLinearConcat", concatenate_inputs, {{"axis", kInt, kRequired}}, kAllInputs},
     {"QLinearWhere", qlinear_where, {}, kAllInputs},
     {"QLinearGlobalAveragePool", qlinear_global_average_pool, {{"channels_last", 0}}, kAllInputs},
     {"QLinearAveragePool", qlinear_average_pool,
      window_attributes() +
          AttributeSchemas{{"ceil_mode", 0}, {"channels_last", 0}, {"count_include_pad", 0}},
      kAllInputs},
     {"QLinearConv", microsoft_qlinear_conv,
      convolution_attributes() + AttributeSchemas{{"channels_last", 0}}, kAllInputs},
     {"NhwcMaxPool", nhwc_max_pool,
      window_attributes() + AttributeSchemas{{"ceil_mode", 0}, {"dilations", kInts}}},
     {"QGemm", qlinear_gemm, product_attributes(), kAllInputs},
     {"QuantizeLinear", standard, {{"axis", 1}}, kAllInputs},
     {"DequantizeLinear", standard, {{"axis", 1}}, kAllInputs}});

}  // namespace
}  // namespace sardonyx::ops
