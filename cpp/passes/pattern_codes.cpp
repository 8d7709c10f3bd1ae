// Keeps a quantized model's activations as bytes from layer to layer, with the sign that the target
// multiplies quickest. None of this changes a bit of any result, but that a sum of codes is exact.
#include <algorithm>
#include <cmath>

#include "ir/builder.h"
#include "ir/zero_points.h"
#include "passes/matching.h"

namespace sardonyx::passes {

using namespace ir;

namespace {

// One scale and one zero point for a whole tensor of bytes.
struct Coding {
  DType dtype;
  double scale;
  double zero_point;

  // Counted from the lowest code, which recoding does not change.
  double unsigned_zero_point() const { return zero_point + (dtype == DType::Int8 ? 128 : 0); }
};
struct Coded {
  Value value;  // the codes of a dequantized value, or the floats that are quantized
  Coding coding;
  explicit operator bool() const { return static_cast<bool>(value); }
};

// If x is `op` of something and a number, makes x that something.
std::optional<double> peel(Value& x, ScalarOp op) {
  const Values arguments = arguments_of(x, op);
  const std::optional<Number> number = arguments.empty() ? std::nullopt : uniform_constant(arguments[1]);
  if (!number) return {};
  x = arguments[0];
  return number->real();
}

// With such a scale, dequantizing keeps the order of codes, and quantizing gives them back.
bool is_reversible(const Coding& coding) {
  return coding.scale >= 0x1p-100 && coding.scale <= 0x1p100 &&
         coding.zero_point == std::trunc(coding.zero_point) && coding.unsigned_zero_point() >= 0 &&
         coding.unsigned_zero_point() <= 255;
}

Coded as_dequantized(Value x) {
  const Dequantized found = dequantized(x);
  if (!found || !is_byte_code(found.codes.dtype())) return {};
  const std::optional<Number> scale = uniform_constant(found.scale),
                              zero = uniform_constant(found.zero_point);
  if (!scale || !zero) return {};
  const Coding coding{found.codes.dtype(), scale->real(), zero->real()};
  return {is_reversible(coding) ? found.codes : Value(), coding};
}

Coded as_quantized(Value codes) {
  Value x = before_cast(codes);
  const double lowest = codes.dtype() == DType::Int8 ? -128 : 0;
  if (x.dtype() != DType::Float32 || peel(x, ScalarOp::Minimum) != lowest + 255 ||
      peel(x, ScalarOp::Maximum) != lowest)
    return {};
  const double zero_point = peel(x, ScalarOp::Add).value_or(0);
  const Values rounded = arguments_of(x, ScalarOp::Round);
  if (rounded.empty()) return {};
  x = rounded[0];
  const double scale = peel(x, ScalarOp::Divide).value_or(1);
  return {x, {codes.dtype(), scale, zero_point}};
}

// The inverse of `recoded`.
Value before_recoding(Value codes) {
  Value x = before_cast(codes);
  if (x.dtype() != DType::Int32 || peel(x, ScalarOp::Add) != (codes.dtype() == DType::Int8 ? -128 : 128))
    return {};
  x = before_cast(x);
  return is_byte_code(x.dtype()) && x.dtype() != codes.dtype() ? x : Value();
}

Value with_sign(Value codes, DType dtype) { return codes.dtype() == dtype ? codes : recoded(codes); }

Value dequantize(Value codes, const Coding& coding) {
  const double zero_point = coding.unsigned_zero_point() - (codes.dtype() == DType::Int8 ? 128 : 0);
  return centred(cast(codes, DType::Float32), scalar(zero_point, DType::Float32), DType::Float32) *
         coding.scale;
}

Value quantize_as(Value x, const Coding& coding, DType held);

// The codes of x, if they are at hand, or if x only joins pieces that can be quantized before that.
Value find_codes(Value x, const Coding& coding, DType held) {
  if (const Coded source = as_dequantized(x);
      source && source.coding.scale == coding.scale &&
      source.coding.unsigned_zero_point() == coding.unsigned_zero_point())
    return with_sign(source.value, held);
  const Node* joining = producer_of<Copy>(x);
  if (!joining || x.storage().reads.size() != 1 || joining->written().size() != 1) return {};
  if (std::ranges::none_of(joining->inputs,
                           [](Value piece) { return static_cast<bool>(as_dequantized(piece)); }))
    return {};
  if (std::ranges::any_of(joining->inputs, [](Value piece) { return piece.dtype() != DType::Float32; }))
    return {};
  const Value whole = Builder::current().result(held, x.storage().shape);
  const auto like = [&](Value view) { return strided(whole, view.shape(), view.strides(), view.offset()); };
  Node copy{.primitive = joining->primitive};
  for (size_t i = 0; i < joining->inputs.size(); ++i) {
    copy.inputs.push_back(quantize_as(joining->inputs[i], coding, held));
    copy.outputs.push_back(like(joining->outputs[i]));
  }
  Builder::current().emit(std::move(copy));
  return like(x);
}

// NaN gives the code 0 of coding.dtype, so the sign changes only after the cast.
Value quantize_as(Value x, const Coding& coding, DType held) {
  if (const Value codes = find_codes(x, coding, held)) return codes;
  const bool is_signed = coding.dtype == DType::Int8;
  x = round(x / coding.scale);
  x = clamp(coding.zero_point == 0 ? x : x + coding.zero_point, is_signed ? -128 : 0, is_signed ? 127 : 255);
  return cast(held == coding.dtype ? x : cast(x, DType::Int32) + (is_signed ? 128 : -128), held);
}

// Readers that begin with a Cast will look through a recoding.
bool is_only_cast(const Storage& storage) {
  return std::ranges::all_of(storage.reads, [](Read read) {
    return read.node && read.node->as<Map>() && read.node->program.back().op == ScalarOp::Cast;
  });
}

Value match_bytes(Value codes) {
  if (const Value other = before_recoding(codes)) return before_recoding(other);
  const Coded source = as_quantized(codes);
  if (!source || follows_from_constants(codes)) return {};
  const std::optional<ByteTypes> preferred = Builder::current().preferred_bytes();
  const DType held = preferred && is_only_cast(codes.storage()) ? preferred->a : codes.dtype();
  const Value found = (held == codes.dtype() ? find_codes : quantize_as)(source.value, source.coding, held);
  return found ? with_sign(found, codes.dtype()) : found;
}

// A window without an element would give -inf, which no code stands for.
Value match_max_pool(const Node& node) {
  const Pool& how = *node.as<Pool>();
  const Value x = node.inputs[0], y = node.outputs[0];
  const Coded source = how.op == Reduction::Max ? as_dequantized(x) : Coded();
  if (!source) return {};
  for (int i = 0; i < std::ssize(how.kernel); ++i) {
    if (how.dilations[i] != 1 || x.dim(i + 1) == 0 || node.sizes[i] >= how.kernel[i] ||
        (y.dim(i + 1) - 1) * how.strides[i] - node.sizes[i] >= x.dim(i + 1))
      return {};
  }
  const Value largest =
      Builder::current().emit(node.primitive, {source.value}, DType::Int32, y.shape(), node.sizes);
  return dequantize(cast(largest, source.coding.dtype), source.coding);
}

// As in a global pool. One axis is left alone, for the normalization that it may belong to.
Value match_sum(const Node& node) {
  const Reduce& how = *node.as<Reduce>();
  const bool adds = (how.op == Reduction::Sum || how.op == Reduction::Mean) && how.axes > 1;
  const Coded source = adds ? as_dequantized(node.inputs[0]) : Coded();
  if (!source || follows_from_constants(source.value)) return {};
  const Dim count = product(std::span(source.value.shape()).last(how.axes));
  if (count == 0 || count > INT32_MAX / UINT8_MAX) return {};
  auto summing = std::make_shared<Reduce>();
  summing->axes = how.axes;
  const Value codes = Builder::current().emit(std::move(summing), {source.value},
                                              compute_type(source.coding.dtype), node.outputs[0].shape());
  const Value sum = cast(codes - count * static_cast<int64_t>(source.coding.zero_point), DType::Float32);
  return (how.op == Reduction::Mean ? sum / count : sum) * source.coding.scale;
}

}  // namespace

Value match_codes(const Node& node) {
  if (node.as<Pool>()) return match_max_pool(node);
  if (node.as<Reduce>()) return match_sum(node);
  const Value result = node.outputs[0];
  if (is_byte_code(result.dtype())) return match_bytes(result);
  const Coded source = as_dequantized(result);
  const Value codes = source ? before_recoding(source.value) : Value();
  return codes ? dequantize(codes, source.coding) : codes;
}

}  // namespace sardonyx::passes
