// Operators whose weights are quantized while their activations are floats.
#include <numeric>

#include "ir/fused/quantized_matmul.h"
#include "ops/microsoft/products.h"
#include "ops/nn/recurrent.h"

namespace sardonyx::ops {

Value scaled_product(const Quantized& a, const Quantized& b, Value bias) {
  const Value a_zero = row_parameter(bytes(a.zero_point, "a_zero_point"), "a_zero_point", a.codes, b.codes);
  const Value b_zero =
      column_parameter(bytes(b.zero_point, "b_zero_point"), "b_zero_point", a.codes, b.codes);
  const Value sums = cast(centred_matmul(a.codes, a_zero, b.codes, b_zero), DType::Float32);
  const Value factor =
      cast(row_parameter(floats(a.scale, "a_scale"), "a_scale", a.codes, b.codes), DType::Float32) *
      cast(column_parameter(floats(b.scale, "b_scale"), "b_scale", a.codes, b.codes), DType::Float32);
  // ONNX Runtime's optimizer moves an Add's operand here with its leading axes of one.
  while (bias && bias.rank() > 1 && bias.dim(0) == 1) bias = squeeze(bias, 0);
  return plus_bias(sums * factor, bias);
}

namespace {

int code_bits(const Node& node) {
  const int64_t bits = node.integer("bits");
  require(bits == 2 || bits == 4 || bits == 8, "bits must be 2, 4 or 8, got ", bits);
  return static_cast<int>(bits);
}

// MatMulNBits without its bias. accuracy_level is the least precision that A may be reduced to, so keeping
// all of it meets every level.
Value block_quantized_product(const Node& node, Value a, int64_t columns, int64_t depth) {
  const int bits = code_bits(node);
  const int64_t block = positive_integer(node, "block_size");
  require(block >= 16 && (block & (block - 1)) == 0, "block_size must be a power of two from 16 up, got ",
          block);
  const int64_t blocks = (depth + block - 1) / block;
  require(node.input(1).dtype() == DType::UInt8, "B must be uint8, got ", node.input(1));
  const Value packed = shaped(node.input(1), "B", {columns, blocks, block * bits / 8});
  const Value codes = regroup_bits(packed, 8, bits, block);
  const Value scales = shaped(floats(node.input(2), "the scales"), "the scales", {columns, blocks});

  Value zero_points = node.optional_input(3);
  if (!zero_points) {
    zero_points = full({columns, blocks}, 1 << (bits - 1), DType::UInt8);
  } else if (zero_points.dtype() == DType::UInt8) {
    zero_points = regroup_bits(shaped(zero_points, "the zero points", {columns, (blocks * bits + 7) / 8}), 8,
                               bits, blocks);
  } else {
    zero_points = shaped(floats(zero_points, "the zero points"), "the zero points", {columns, blocks});
  }
  const auto rows = [&](Value x) { return slice(flatten(x, 1, 2), 1, 0, depth); };
  const auto times = [&](Value weights) {
    return matmul(a, swap_axes(cast(weights, compute_type(a.dtype())), 0, 1));
  };
  if (const Value owners = with_rank(indices(node.optional_input(4), "g_idx"), "g_idx", 1)) {
    require(owners.dim(0) >= depth, "g_idx must have ", depth, " elements or more, got ", owners);
    const Value used = slice(owners, 0, 0, depth);
    return times(dequantize(rows(codes), take(scales, used, 1), take(zero_points, used, 1)));
  }
  ir::QuantizedMatMul how;
  how.codes_per_byte = 8 / bits;
  how.block = block;
  how.may_round_input = node.integer("accuracy_level") == 4;
  if (const Value y = try_quantized_matmul(how, a, flatten(packed, 1, 2), scales, zero_points)) return y;
  return times(rows(dequantize(codes, unsqueeze(scales, 2), unsqueeze(zero_points, 2))));
}

void check_matmul_n_bits(const Declaration& node) {
  refuse_if(node.flag("weight_prepacked"), "weight_prepacked");
}

Results matmul_n_bits(Node& node) {
  const int64_t level = node.integer("accuracy_level");
  require(level >= 0 && level <= 4, "accuracy_level must be from 0 to 4, got ", level);
  const int64_t depth = positive_integer(node, "K");
  const int64_t columns = positive_integer(node, "N");
  const Value a = with_rank_at_least(floats(node.input(0), "A"), "A", 1);
  require(a.dim(-1) == depth, "A must end in an axis of K = ", depth, ", got ", a);
  const DType wide = compute_type(a.dtype());
  Dims shape = a.shape();
  shape.back() = columns;
  // Empty weights stand for a projection that is left out.
  const Value y =
      node.input(1).size() == 0 ? zeros(shape, wide) : block_quantized_product(node, a, columns, depth);
  return cast(plus_bias(y, node.optional_input(5)), a.dtype());
}

// Only the rows that are gathered are dequantized. An index that is out of range gives zeros.
Results gather_block_quantized(Node& node) {
  const Value data = node.input(0);
  const Value scales = with_rank(floats(node.input(2), "the scales"), "the scales", data.rank());
  const Value zero_points = with_rank(node.optional_input(3), "the zero points", data.rank());
  const int axis = data.axis(node.integer("gather_axis"));
  const int quantized_axis = data.axis(node.integer("quantize_axis"));
  const bool packed = data.dtype() == DType::UInt8;
  const int bits = packed ? code_bits(node) : 8;
  require(is_real(data.dtype()) && size_of(data.dtype()) == 1 &&
              (!zero_points || zero_points.dtype() == data.dtype()),
          "the data and its zero points must have one quantized type, got ", data);
  require(bits == 8 || (axis != quantized_axis && axis != data.rank() - 1),
          "packed data cannot be gathered along its last or its quantized axis");
  Dims shape = data.shape();
  shape.back() = shape.back() * (8 / bits);
  const int64_t block = node.integer("block_size") == 0 ? max(shape[quantized_axis], 1).pin()
                                                        : positive_integer(node, "block_size");
  shape[quantized_axis] = ceil_divide(shape[quantized_axis], block);
  broadcastable(scales, "the scales", shape);

  const Value given = cast(indices(node.input(1), "the indices"), DType::Int64);
  const Value wrapped =
      flatten(unsqueeze(where(less(given, 0), given + data.dim(axis), given), 0), 0, given.rank());
  const Value rows = clamp(wrapped, 0, data.dim(axis) - 1);
  const Value parameter_rows = axis == quantized_axis ? rows / block : rows;
  const Value codes = take(data, rows, axis);
  const Value scale = take(broadcast_to(scales, shape), parameter_rows, axis);
  Value zero_point = packed ? full(scale.shape(), 1 << (bits - 1), data.dtype()) : Value();
  if (zero_points) {
    shape.back() = ceil_divide(shape.back() * bits, 8);
    zero_point = regroup_bits(take(with_shape(zero_points, "the zero points", shape), parameter_rows, axis),
                              8, bits, scale.dim(-1));
  }
  const Value unpacked = regroup_bits(codes, 8, bits, codes.dim(-1) * (8 / bits));
  const Value y =
      in_blocks(unpacked, scale, zero_point, quantized_axis, axis == quantized_axis ? 1 : block, dequantize);
  const Value found = where(along_axis(equal(rows, wrapped), axis, y.rank()), y, 0);
  return unflatten(cast(found, node.working_type(scales.dtype())), axis, given.shape());
}

// MatMulBnb4 on its packed codes. Absent where the target declines.
Value try_level_product(Value a, Value bytes, Value scales, const std::vector<float>& levels, int64_t columns,
                        int64_t depth, int64_t block) {
  ir::QuantizedMatMul how;
  how.codes_per_byte = 2;
  how.block = std::gcd(block, depth);  // the model's blocks run on from one row into the next
  how.levels = levels;
  if (how.block % 2 != 0) return {};
  require(a.rank() >= 1 && a.dim(-1) == depth, "A must end in an axis of K = ", depth, ", got ", a);
  const Dims shape = {columns, depth / how.block};
  const Value repeated =
      flatten(broadcast_to(unsqueeze(scales, 1), {scales.dim(0), block / how.block}), 0, 1);
  // Exchanging neighbours in A spares a copy of the weights with the halves of their bytes exchanged.
  const Value exchanged = reshape(flip(unflatten(a, -1, {depth / 2, 2}), -1), a.shape());
  return try_quantized_matmul(how, exchanged, reshape(bytes, {columns, depth / 2}),
                              reshape(slice(repeated, 0, 0, product(shape)), shape),
                              zeros(shape, DType::UInt8));
}

// bitsandbytes' two formats: a code picks one of 16 levels, which a block's largest magnitude scales. The
// high half of a byte comes first.
Results matmul_bnb4(Node& node) {
  const std::vector<float> levels[] = {
      {0, 1 / 192.f, 2 / 3.f, 1, 1 / 3.f, 0.5, 1 / 6.f, 0.25, -0.f, -1 / 192.f, -2 / 3.f, -1, -1 / 3.f, -0.5,
       -1 / 6.f, -0.25},
      {-1, -0.6961928f, -0.52507305f, -0.39491749f, -0.28444138f, -0.18477343f, -0.091050036f, 0, 0.0795803f,
       0.1609302f, 0.2461123f, 0.33791524f, 0.44070983f, 0.562617f, 0.72295684f, 1}};
  const int64_t format = node.integer("quant_type");
  require(format == 0 || format == 1, "quant_type must be 0 for FP4 or 1 for NF4, got ", format);
  const int64_t depth = positive_integer(node, "K"), columns = positive_integer(node, "N");
  const int64_t block = positive_integer(node, "block_size"), count = depth * columns;
  const Value a = floats(node.input(0), "A");
  require(node.input(1).dtype() == DType::UInt8, "B must be uint8, got ", node.input(1));
  const Value bytes = shaped(node.input(1), "B", {(count + 1) / 2});
  const Value scales = shaped(floats(node.input(2), "absmax"), "absmax", {ceil_divide(count, block)});
  if (const Value y = node.flag("transB")
                          ? try_level_product(a, bytes, scales, levels[format], columns, depth, block)
                          : Value())
    return cast(y, a.dtype());
  const Value codes = slice(flatten(flip(regroup_bits(unsqueeze(bytes, 1), 8, 4, 2), 1), 0, 1), 0, 0, count);
  const Value weights = in_blocks(
      take(constant(Tensor::of(DType::Float32, {16}, levels[format])), cast(codes, DType::Int32), 0), scales,
      {}, 0, block, dequantize);
  const Value b = cast(reshape(weights, {columns, depth}), compute_type(a.dtype()));
  return cast(matmul(a, node.flag("transB") ? swap_axes(b, 0, 1) : b), a.dtype());
}

Value byte_matrix(const Node& node, int index, std::string_view name) {
  return with_rank_at_least(bytes(node.input(index), name), name, 1);
}

Results dynamic_quantize_matmul(Node& node) {
  const Value a = with_rank_at_least(floats(node.input(0), "A"), "A", 1);
  const Value y = scaled_product(quantize_dynamically(cast(a, DType::Float32)),
                                 {byte_matrix(node, 1, "B"), node.input(2), node.optional_input(3)},
                                 node.optional_input(4));
  return cast(y, node.working_type(a.dtype()));
}

Results matmul_integer_to_float(Node& node) {
  const Quantized a{byte_matrix(node, 0, "A"), node.input(2), node.optional_input(4)};
  const Value y = scaled_product(a, {byte_matrix(node, 1, "B"), node.input(3), node.optional_input(5)},
                                 node.optional_input(6));
  return cast(y, node.working_type(a.scale.dtype()));
}

// The activations stay in floating point, where ONNX Runtime rounds them to 8 bits at every step.
Results dynamic_quantize_lstm(Node& node) {
  const DType wide = compute_type(floats(node.input(0), "X").dtype());
  const auto weights = [&](int index, std::string_view name, int scale_at) {
    const Value codes = swap_axes(with_rank(bytes(node.input(index), name), name, 3), 1, 2);
    const auto parameter = [&](Value value) {
      const Dims shape = {codes.dim(0), value.rank() == 2 ? codes.dim(1) : 1, 1};
      return shaped(value, cat("the scale and the zero point of ", name), shape);
    };
    return cast(dequantize(codes, parameter(node.input(scale_at)), parameter(node.input(scale_at + 1))),
                wide);
  };
  const Value input_weights = weights(1, "W", 8);
  return recurrent_layer(node, Cell::LongShortTerm, input_weights, weights(2, "R", 10));
}

const AttributeSchemas kBlockAttributes = {
    {"K", kInt, kRequired}, {"N", kInt, kRequired}, {"block_size", kInt, kRequired}};

const VendorFamily kMicrosoftQuantizedWeightsFamily(
    kMicrosoft,
    {{"MatMulNBits", matmul_n_bits,
      kBlockAttributes + AttributeSchemas{{"accuracy_level", 0}, {"bits", 4}, {"weight_prepacked", 0}},
      1 << 2 | 1 << 3, check_matmul_n_bits},
     {"MatMulBnb4", matmul_bnb4,
      kBlockAttributes +
          AttributeSchemas{{"quant_type", kInt, kRequired}, {"training_mode", 0}, {"transB", 1}},
      1 << 2},
     {"GatherBlockQuantized",
      gather_block_quantized,
      {{"bits", 4}, {"block_size", 128}, {"gather_axis", 0}, {"quantize_axis", 1}},
      kAllInputs},
     {"DynamicQuantizeMatMul", dynamic_quantize_matmul, {}, kAllInputs},
     {"MatMulIntegerToFloat", matmul_integer_to_float, {}, kAllInputs},
     {"DynamicQuantizeLSTM",
      dynamic_quantize_lstm,
      {{"activation_alpha", kFloats},
       {"activation_beta", kFloats},
       {"activations", kTexts},
       {"clip", kFloat},
       {"direction", "forward"},
       {"hidden_size", kInt},
       {"input_forget", 0}},
      kAllInputs << 8}});

}  // namespace
}  // namespace sardonyx::ops
