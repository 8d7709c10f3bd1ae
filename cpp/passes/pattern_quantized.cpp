// Products, convolutions and look-ups that read the result of DequantizeLinear read its codes instead.
#include <algorithm>

#include "ir/builder.h"
#include "ir/finite.h"
#include "ir/fused/quantized_matmul.h"
#include "ir/zero_points.h"
#include "passes/matching.h"

namespace sardonyx::passes {

using namespace ir;

namespace {

// Up to so many, constant folding dequantizes the codes once and for all.
constexpr int64_t kMostFoldedCodes = 4096;
// So many products of two centred bytes cannot overflow an int32.
constexpr int64_t kDeepestIntegerSum = INT32_MAX / (255 * 255);
// Within these, a weight's scale times an int32 or an input's scale is a normal float32. A dead channel's
// scale can be tiny.
constexpr double kLeastWeightScale = 0x1p-100, kLeastInputScale = 0x1p-26, kMostScale = 0x1p60;

// DequantizeLinear computes in float32, and then rounds to its result's type.
Value before_narrowing(Value x) { return is_narrow_float(x.dtype()) ? before_cast(x) : x; }

bool is_large_constant(Value codes) {
  return codes.storage().constant && product(codes.storage().shape).hint() > kMostFoldedCodes;
}

// Dequantized constant weights, with `axis` split into blocks along which the parameters do not vary.
Dequantized in_blocks(Value x, int axis) {
  if (!producer_of<Map>(x) || !x.dim(axis).is_static()) return {};
  const int64_t extent = x.dim(axis).hint();
  Shape candidates = hints(x.storage().shape);
  candidates.insert(candidates.begin(), extent);
  for (const int64_t block : candidates) {
    if (block < 2 || extent % block != 0) continue;
    const Dequantized found = dequantized(before_narrowing(unflatten(x, axis, {extent / block, block})));
    if (found && is_large_constant(found.codes) && is_broadcast(found.scale, axis + 1) &&
        is_broadcast(found.zero_point, axis + 1)) {
      return found;
    }
  }
  return {};
}

bool varies_only_along(Value x, int kept_axis) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis != kept_axis && !is_broadcast(x, axis)) return false;
  }
  return true;
}

bool is_byte(DType dtype) { return is_integer(dtype) && size_of(dtype) == 1; }

// Small zero points have already been cast to float32, on the host.
bool holds_codes(Value zero_point, DType dtype) {
  if (zero_point.dtype() == dtype) return true;
  const auto elements = known_elements(unbroadcast(zero_point));
  return elements && std::all_of(elements->begin(), elements->end(), [&](Scalar element) {
           return element.is_static() && convert(element.hint(), dtype, {}).real() == element.hint().real();
         });
}

// A Conv's weights that a reshape had to copy, as when ConvTranspose joins its phases to the filters.
Dequantized copied_filters(Value weights) {
  const Node* copy = producer_of<Copy>(weights);
  const Value dense = move_axis(weights, -1, 1);
  if (!copy || copy->inputs.size() != 1 || !is_whole(copy->outputs[0]) || !is_whole(dense)) return {};
  const Dequantized source = dequantized(copy->inputs[0]);
  if (!source || !is_static(dense) || dense.size() == 0 ||
      !holds_codes(source.zero_point, source.codes.dtype()))
    return {};
  const Dim filters = weights.dim(0);
  const auto by_filter = [&](Value x) {
    while (x.size() > filters && is_broadcast(x, x.rank() - 1)) x = select(x, -1, 0);
    if (x.size() != filters) return Value();
    return broadcast_to(along_axis(reshape(x, {filters}), 0, weights.rank()), weights.shape());
  };
  const Value zeros =
      broadcast_to(cast(unbroadcast(source.zero_point), source.codes.dtype()), source.codes.shape());
  const Value scale = by_filter(source.scale), zero_point = by_filter(zeros);
  if (!scale || !zero_point) return {};
  return {move_axis(reshape(source.codes, dense.shape()), 1, -1), scale, zero_point};
}

// Integer codes with one scale, or one for each position along `axis`.
Dequantized as_integers(Value x, int axis) {
  const Dequantized found = axis == 0 && producer_of<Copy>(x) ? copied_filters(x) : dequantized(x);
  const bool fits = found && is_byte(found.codes.dtype()) && varies_only_along(found.scale, axis) &&
                    varies_only_along(found.zero_point, axis) &&
                    holds_codes(found.zero_point, found.codes.dtype());
  return fits ? found : Dequantized();
}

Value integer_sums(const Node& node, const Dequantized& x, const Dequantized& weights) {
  const auto zero_of = [](const Dequantized& y) { return cast(unbroadcast(y.zero_point), y.codes.dtype()); };
  const Value x_zero = reshape(zero_of(x), {}), result = node.outputs[0];
  if (const Conv* how = node.as<Conv>()) {
    const auto channels_first = [](Value y) { return move_axis(y, -1, 1); };
    const Sliding sliding{how->strides, how->dilations, node.sizes,
                          Dims(result.shape().begin() + 1, result.shape().end() - 1)};
    return move_axis(centred_conv(channels_first(x.codes), x_zero, channels_first(weights.codes),
                                  channels_first(zero_of(weights)), sliding, how->groups),
                     1, -1);
  }
  // Taking the zero points off afterwards needs the sums of the columns, which only a constant has at hand.
  Value matrix = weights.codes;
  while (matrix.rank() > 2 && is_broadcast(matrix, 0)) matrix = select(matrix, 0, 0);
  return follows_from_constants(matrix) ? centred_matmul(x.codes, x_zero, matrix, zero_of(weights))
                                        : matmul(centred(x.codes, x.zero_point, DType::Int16),
                                                 centred(weights.codes, weights.zero_point, DType::Int16));
}

// The node on integers, if its first input has one scale and its second has one for each result's last axis.
Value match_integers(const Node& node, int column_axis, Dim depth) {
  if (!depth.is_static() || depth.hint() > kDeepestIntegerSum) return {};
  const Dequantized x = as_integers(node.inputs[0], -1);
  const Dequantized weights = x ? as_integers(node.inputs[1], column_axis) : Dequantized();
  if (!weights || x.codes.size() == 0 || weights.codes.size() == 0) return {};
  const Value scale = unbroadcast(x.scale), scales = unbroadcast(weights.scale);
  const Value columns = reshape(scales, {scales.size()});
  // No step may overflow or vanish where the result does not.
  const bool fits = is_known_within(columns, kLeastWeightScale, kMostScale);
  const DType dtype = fits ? DType::Float32 : DType::Float64;
  const Value sums = cast(integer_sums(node, x, weights), dtype);
  if (fits && is_known_within(scale, kLeastInputScale, kMostScale))
    return sums * (cast(scale, dtype) * cast(columns, dtype));
  return cast(sums * cast(columns, dtype) * cast(scale, dtype), DType::Float32);
}

// The product of 8-bit floats themselves, with their scales taken out of the sums.
Value match_float8(const Node& node) {
  const std::optional<ByteTypes> preferred = Builder::current().preferred_bytes();
  const auto as_float8 = [](Value x, int axis) {
    if (is_narrow_float(x.dtype()) && !is_rounded_result(x)) return Dequantized();
    const Dequantized found = dequantized(before_narrowing(x));
    const bool fits = found && is_float(found.codes.dtype()) && found.codes.size() > 0 &&
                      varies_only_along(found.scale, axis) && is_zero(found.zero_point);
    return fits ? found : Dequantized();
  };
  const Dequantized x = preferred && preferred->takes_float8 ? as_float8(node.inputs[0], -1) : Dequantized();
  const Dequantized weights = x ? as_float8(node.inputs[1], node.inputs[1].rank() - 1) : Dequantized();
  if (!weights) return {};
  return matmul(x.codes, weights.codes) * cast(unbroadcast(x.scale), DType::Float32) *
         cast(unbroadcast(weights.scale), DType::Float32);
}

// Weights that DequantizeLinear itself rounded to 16 bits keep their full precision instead.
Value match_weights(const Node& node) {
  Value b = node.inputs[1];
  if (!producer_of<Map>(b) || (is_narrow_float(b.dtype()) && !is_rounded_result(b))) return {};
  while (b.rank() > 2) {
    if (!is_broadcast(b, 0) || b.dim(0) == 0) return {};
    b = select(b, 0, 0);
  }
  // Only now: the guard would give each choice of a mixture's experts a plan of its own.
  if (b.size() == 0) return {};
  b = swap_axes(b, 0, 1);
  const Dequantized weights = in_blocks(b, 1);
  if (!weights) return {};
  // Kernels make signed codes unsigned, which would round a fraction off their zero point.
  if (is_signed_integer(weights.codes.dtype()) && !is_integer(weights.zero_point.dtype()) &&
      !holds_codes(weights.zero_point, weights.codes.dtype()))
    return {};
  const Value codes = try_reshape(weights.codes, b.shape());
  QuantizedMatMul how;
  how.block = weights.codes.dim(2).hint();
  return codes ? try_quantized_matmul(how, node.inputs[0], codes, select(weights.scale, 2, 0),
                                      select(weights.zero_point, 2, 0))
               : codes;
}

// Whether a product takes whole matrices from the table, and more than it has: experts, for a prompt's
// tokens.
bool is_better_read_in_place(const Node& gather) {
  const Value indices = gather.inputs[1];
  const Storage& taken = gather.outputs[0].storage();
  return !taken.is_output() && taken.reads.size() == 1 && taken.reads.begin()->node->as<MatMul>() &&
         indices.rank() > 2 && is_broadcast(indices, indices.rank() - 1) &&
         is_broadcast(indices, indices.rank() - 2) && unbroadcast(indices).size() > gather.inputs[0].dim(-1);
}

// Only the rows that are taken from a table are dequantized.
Value match_table(const Node& node) {
  const Value data = node.inputs[0];
  if (node.inputs.size() != 2 || data.rank() < 2 || !producer_of<Map>(data)) return {};
  if (data.strides().back().is(0)) return {};
  Value indices = node.inputs[1];
  if (is_better_read_in_place(node)) return {};
  Dequantized table = dequantized(before_narrowing(data));
  // Blocks lie along a row, or along either axis of a matrix.
  for (int axis = data.rank() - 2; !table && axis >= std::max(data.rank() - 3, 0); --axis) {
    table = in_blocks(data, axis);
    if (table) indices = unflatten(indices, axis, {table.codes.dim(axis), table.codes.dim(axis + 1)});
  }
  if (!table || !is_large_constant(table.codes)) return {};
  if (indices.size() == 0 || table.codes.strides().back().is(0)) return {};
  const auto taken = [&](Value x) {
    return cast(gather(unbroadcast(x), {unbroadcast(indices)}), DType::Float32);
  };
  const auto parameter = [&](Value x) {
    return is_broadcast(x, x.rank() - 1) ? cast(select(x, -1, 0), DType::Float32) : taken(x);
  };
  const Value rows = (taken(table.codes) - parameter(table.zero_point)) * parameter(table.scale);
  return reshape(broadcast_to(cast(rows, data.dtype()), indices.shape()), node.outputs[0].shape());
}

}  // namespace

Value match_quantized(const Node& node) {
  if (node.as<Gather>()) return match_table(node);
  const Value b = node.inputs[1];
  if (node.as<Conv>()) return match_integers(node, 0, product(std::span(b.shape()).subspan(1)));
  if (const Value integers = match_integers(node, b.rank() - 1, b.dim(-2))) return integers;
  const Value float8 = match_float8(node);
  return float8 ? float8 : match_weights(node);
}

}  // namespace sardonyx::passes
