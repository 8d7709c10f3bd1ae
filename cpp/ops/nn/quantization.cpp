// Linear quantization, and the products and convolutions of quantized tensors.
#include "ops/nn/quantization.h"

#include "ops/nn/window.h"

namespace sardonyx::ops {
namespace {

Value single(Value x) { return cast(x, DType::Float32); }

}  // namespace

Value quantize(Value scaled, Value zero_point, DType dtype, CastMode mode) {
  scaled = widen(scaled);
  if (!is_integer(dtype))
    return cast(zero_point ? scaled + cast(zero_point, scaled.dtype()) : scaled, dtype, mode);
  const Value whole = round(scaled);
  return clamp_to(is_zero(zero_point) ? whole : whole + cast(zero_point, whole.dtype()), dtype);
}

Value dequantize(Value x, Value scale, Value zero_point) {
  return single(centred(x, zero_point, DType::Float32)) * single(scale);
}

Quantized quantize_dynamically(Value x) {
  const Axes all = axis_range(0, x.rank());
  const Value low = minimum(reduce(Reduction::Min, x, all), 0);
  const Value high = maximum(reduce(Reduction::Max, x, all), 0);
  const Value scale = where(equal(low, high), 1, (high - low) / 255);
  const Value zero_point = saturate(-low / scale, DType::UInt8);
  return {quantize(widen(x) / scale, zero_point, DType::UInt8), scale, zero_point};
}

Value row_parameter(Value parameter, std::string_view name, Value a, Value b) {
  if (!parameter || parameter.size() == 1) return single_element(parameter, name);
  Dims shape = as_left_matrix(a).shape();
  shape.back() = 1;
  return without_vector_axes(broadcastable(as_right_matrix(parameter), name, shape), a, b);
}

Value column_parameter(Value parameter, std::string_view name, Value a, Value b) {
  if (!parameter || parameter.size() == 1) return single_element(parameter, name);
  Dims shape = as_right_matrix(b).shape();
  shape[shape.size() - 2] = 1;
  return without_vector_axes(broadcastable(parameter, name, shape), a, b);
}

// Whole blocks are an axis of their own, along which the parameters broadcast. A shorter last one is apart.
Value in_blocks(Value x, Value scale, Value zero_point, int axis, int64_t block,
                const Elementwise& function) {
  Dims shape = x.shape();
  shape[axis] = ceil_divide(x.dim(axis), block);
  with_shape(scale, "the scale", shape);
  const auto stretch = [&](Dim first, Dim count, Dim size) {
    const auto blocks = [&](Value parameter) {
      return parameter ? unsqueeze(slice(parameter, axis, first, count), axis + 1) : parameter;
    };
    const Value part = unflatten(slice(x, axis, first * block, count * size), axis, {count, size});
    return flatten(function(part, blocks(scale), blocks(zero_point)), axis, axis + 1);
  };
  const Dim whole = x.dim(axis) / block;
  const Dim rest = x.dim(axis) % block;
  if (whole == 0) return rest == 0 ? function(x, scale, zero_point) : stretch(0, 1, rest);
  return rest == 0 ? stretch(0, whole, block)
                   : concat({stretch(0, whole, block), stretch(whole, 1, rest)}, axis);
}

namespace {

// Lines the node's scale and zero point up with its input: per tensor, per axis or per block.
Value with_parameters(const Node& node, const Elementwise& function) {
  const Value x = node.input(0);
  const Value scale = node.input(1);
  const Value zero_point = node.optional_input(2);
  const int64_t axis = node.integer("axis", 1);
  const int64_t block = node.integer("block_size", 0);
  require(block >= 0, "block_size must not be negative, got ", block);
  if (scale.rank() <= 1 && scale.size() == 1) {
    return function(x, single_element(scale, "the scale"), single_element(zero_point, "the zero point"));
  }
  with_shape(zero_point, "the zero point", scale.shape());
  if (block > 0) return in_blocks(x, scale, zero_point, x.axis(axis), block, function);
  const auto aligned = [&](Value parameter) {
    return parameter ? along_axis(parameter, axis, x.rank()) : parameter;
  };
  return function(x, aligned(with_shape(scale, "the scale", {x.dim(axis)})), aligned(zero_point));
}

// The scale's type sets the precision of the division. Two of them cannot hold a quotient.
DType division_type(const Node& node) {
  const DType scale = node.input(1).dtype();
  const DType dtype = node.dtype("precision", scale == DType::Int32        ? DType::Float64
                                              : scale == DType::Float8E8M0 ? DType::Float32
                                                                           : scale);
  require(is_float(dtype), "precision must be a floating-point type, got ", dtype);
  return dtype;
}

Results quantize_linear(Node& node) {
  const Value given = node.optional_input(2);
  const DType dtype = node.dtype("output_dtype", given ? given.dtype() : DType::UInt8);
  require(!given || given.dtype() == dtype, "output_dtype is ", dtype, ", but the zero point is ", given);
  require(is_integer(dtype) ? info(dtype).bits <= 16 : is_float(dtype) && info(dtype).bits <= 8,
          "output_dtype must be a quantized type, got ", dtype);
  const DType division = division_type(node);
  const CastMode mode{.saturate = node.flag("saturate", true)};
  return with_parameters(node, [&](Value x, Value scale, Value zero_point) {
    return quantize(cast(x, division) / cast(scale, division), zero_point, dtype, mode);
  });
}

Results dequantize_linear(Node& node) {
  const DType dtype = node.dtype("output_dtype", node.input(1).dtype());
  require(is_float(dtype) && info(dtype).bits >= 16,
          "output_dtype must be float32, float16 or bfloat16, got ", dtype);
  return with_parameters(node, [&](Value x, Value scale, Value zero_point) {
    return cast(dequantize(x, scale, zero_point), node.working_type(dtype));
  });
}

Results dynamic_quantize_linear(Node& node) {
  const Quantized y = quantize_dynamically(single(node.input(0)));
  return {y.codes, y.scale, y.zero_point};
}

Value quantized_product(const Node& node, int a_at, int a_zero_at, int b_at, int b_zero_at) {
  Value a = with_rank_at_least(node.input(a_at), "A", 1);
  Value b = with_rank_at_least(node.input(b_at), "B", 1);
  const Value a_zero = row_parameter(node.optional_input(a_zero_at), "the zero point of A", a, b);
  const Value b_zero = column_parameter(node.optional_input(b_zero_at), "the zero point of B", a, b);
  if (is_float(a.dtype()) && !is_float(b.dtype())) b = single(b);
  if (is_float(b.dtype()) && !is_float(a.dtype())) a = single(a);
  return centred_matmul(a, a_zero, b, b_zero);
}

Results matmul_integer(Node& node) { return quantized_product(node, 0, 2, 1, 3); }

Results qlinear_matmul(Node& node) {
  const Value sums = single(quantized_product(node, 0, 2, 3, 5));
  const Value a = node.input(0);
  const Value b = node.input(3);
  const Value factor = single(row_parameter(node.input(1), "a_scale", a, b)) *
                       single(column_parameter(node.input(4), "b_scale", a, b)) /
                       single(single_element(node.input(6), "y_scale"));
  return quantize(sums * factor, single_element(node.input(7), "y_zero_point"), node.input(7).dtype());
}

// One number, or one for each filter of `weights`, lined up with `axis` of a tensor of their rank.
Value filter_parameter(Value parameter, std::string_view name, Value weights, int axis) {
  if (!parameter || parameter.size() == 1) return single_element(parameter, name);
  return along_axis(with_shape(parameter, name, {weights.dim(0)}), axis, weights.rank());
}

Value quantized_convolution(const Node& node, int x_at, int x_zero_at, int weights_at, int weights_zero_at) {
  const Value x = node.input(x_at);
  const Value weights = node.input(weights_at);
  const int64_t groups = positive_integer(node, "group", 1);
  const Window window = convolution_window(node, x, weights, groups);
  const Value x_zero = single_element(node.optional_input(x_zero_at), "x_zero_point");
  const Value weights_zero =
      filter_parameter(node.optional_input(weights_zero_at), "w_zero_point", weights, 0);
  return centred_conv(x, x_zero, weights, weights_zero, window.sliding, groups);
}

Results conv_integer(Node& node) { return quantized_convolution(node, 0, 2, 1, 3); }

Results qlinear_conv(Node& node) {
  const Value sums =
      single(add_channel_bias(quantized_convolution(node, 0, 2, 3, 5), node.optional_input(8)));
  const Value factor = single(single_element(node.input(1), "x_scale")) *
                       single(filter_parameter(node.input(4), "w_scale", node.input(3), 1)) /
                       single(single_element(node.input(6), "y_scale"));
  return quantize(sums * factor, single_element(node.input(7), "y_zero_point"), node.input(7).dtype());
}

const Family kQuantizationFamily("", {{"QuantizeLinear", quantize_linear, kAllInputs},
                                      {"DequantizeLinear", dequantize_linear, kAllInputs},
                                      {"DynamicQuantizeLinear", dynamic_quantize_linear, kAllInputs},
                                      {"MatMulInteger", matmul_integer},
                                      {"ConvInteger", conv_integer},
                                      {"QLinearMatMul", qlinear_matmul, kAllInputs},
                                      {"QLinearConv", qlinear_conv, kAllInputs}});

}  // namespace
}  // namespace sardonyx::ops
