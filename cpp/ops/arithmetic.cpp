// Elementwise mathematics, comparison and logic.
#include <cmath>

#include "ops/node.h"

namespace sardonyx::ops {
namespace {

using enum ScalarOp;

// Before opset 7 only B broadcasts, when asked to, and `axis` says where its axes line up with A's.
Value second_operand(Node& node) {
  const Value a = node.input(0);
  Value b = node.input(1);
  if (node.version() >= 7) return b;
  if (!node.flag("broadcast")) {
    require(a.shape() == b.shape(), "without broadcast=1 the shapes must be equal, got ", a, " and ", b);
  } else if (node.has("axis") && b.rank() > 0) {
    for (int trailing = a.rank() - a.axis(node.integer("axis")) - b.rank(); trailing > 0; --trailing)
      b = unsqueeze(b, -1);
  }
  return broadcast_to(b, a.shape());
}

template <ScalarOp kOp>
Results unary(Node& node) {
  return map(kOp, {node.input(0)});
}

template <ScalarOp kOp>
Results binary(Node& node) {
  return map(kOp, {node.input(0), second_operand(node)});
}

template <ScalarOp kOp>
Results reversed(Node& node) {
  return map(kOp, {second_operand(node), node.input(0)});
}

// Every input combined, rounding once.
Value combined(Node& node, ScalarOp op) {
  const bool widens = op == Add && node.inputs().size() > 2;
  Value result = widens ? widen(node.input(0)) : node.input(0);
  for (int i = 1; i < std::ssize(node.inputs()); ++i)
    result = map(op, {result, cast(node.input(i), result.dtype())});
  return result;
}

template <ScalarOp kOp>
Results variadic(Node& node) {
  return cast(combined(node, kOp), node.input(0).dtype());
}

Results mean(Node& node) {
  Value sum = widen(node.input(0));
  for (int i = 1; i < std::ssize(node.inputs()); ++i) sum = sum + widen(node.input(i));
  return cast(sum / node.inputs().size(), node.input(0).dtype());
}

Results erf(Node& node) {
  const Value x = node.input(0);
  return is_float(x.dtype()) ? map(Erf, {x}) : cast(map(Erf, {cast(x, DType::Float64)}), x.dtype());
}

Results pow(Node& node) {
  const Value base = node.input(0);
  const Value exponent = second_operand(node);
  const DType dtype = base.dtype();
  if (const auto known = uniform_constant(exponent); known && (known->real() == 2 || known->real() == 3)) {
    const Value x = broadcast_to(base, broadcast_shapes(base.shape(), exponent.shape()));
    return known->real() == 2 ? x * x : cast(widen(x) * widen(x) * widen(x), dtype);
  }
  if (exponent.dtype() == dtype) return power(base, exponent);
  if (is_integer(dtype) && is_integer(exponent.dtype())) {
    // Unsigned arithmetic wraps to the same bits, and keeps an exponent above 2^63 positive.
    const DType wide = exponent.dtype() == DType::UInt64 ? DType::UInt64 : DType::Int64;
    return cast(power(cast(base, wide), cast(exponent, wide)), dtype);
  }
  // float32 serves where it holds both exactly.
  const bool fits = compute_type(dtype) == DType::Float32 &&
                    (size_of(exponent.dtype()) <= 2 || exponent.dtype() == DType::Float32);
  const DType wide = fits ? DType::Float32 : DType::Float64;
  return cast(power(cast(base, wide), cast(exponent, wide)), dtype);
}

Results mod(Node& node) {
  const int64_t fmod = node.integer("fmod");
  require(fmod == 0 || fmod == 1, "fmod must be 0 or 1, got ", fmod);
  return map(fmod ? Remainder : Modulo, {node.input(0), node.input(1)});
}

Results bit_shift(Node& node) {
  const bool left = node.choice("direction", {"LEFT", "RIGHT"}) == 0;
  return map(left ? ShiftLeft : ShiftRight, {node.input(0), node.input(1)});
}

Results is_inf(Node& node) {
  const Value x = widen(node.input(0));
  const bool negative = node.flag("detect_negative");
  const bool positive = node.flag("detect_positive");
  if (!negative && !positive) return full(x.shape(), 0, DType::Bool);
  return negative && positive ? equal(abs(x), INFINITY) : equal(x, positive ? INFINITY : -INFINITY);
}

// Before opset 11 the bounds are attributes.
Results clip(Node& node) {
  Value x = node.input(0);
  const auto bound = [&](int index, std::string_view name) {
    const Value given = node.input_or_attribute(index, name);
    require(!given || given.size() == 1, name, " must be a scalar, got ", given);
    return given ? reshape(given, {}) : given;
  };
  if (const Value low = bound(1, "min")) x = maximum(x, low);
  if (const Value high = bound(2, "max")) x = minimum(x, high);
  return x;
}

const Family kArithmeticFamily(
    "",
    {
        {"Abs", unary<Abs>},
        {"Acos", unary<Acos>},
        {"Acosh", unary<Acosh>},
        {"Add", binary<Add>},
        {"And", binary<And>},
        {"Asin", unary<Asin>},
        {"Asinh", unary<Asinh>},
        {"Atan", unary<Atan>},
        {"Atanh", unary<Atanh>},
        {"BitShift", bit_shift},
        {"BitwiseAnd", binary<And>},
        {"BitwiseNot", unary<Not>},
        {"BitwiseOr", binary<Or>},
        {"BitwiseXor", binary<Xor>},
        {"Ceil", unary<Ceil>},
        {"Clip", clip},
        {"Cos", unary<Cos>},
        {"Cosh", unary<Cosh>},
        {"Div", binary<Divide>},
        {"Equal", binary<Equal>},
        {"Erf", erf},
        {"Exp", unary<Exp>},
        {"Expm1", unary<Expm1>},
        {"Floor", unary<Floor>},
        {"Greater", reversed<Less>},
        {"GreaterOrEqual", reversed<LessEqual>},
        {"IsInf", is_inf},
        {"IsNaN", [](Node& node) -> Results { return is_nan(node.input(0)); }},
        {"Less", binary<Less>},
        {"LessOrEqual", binary<LessEqual>},
        {"Log", unary<Log>},
        {"Log1p", unary<Log1p>},
        {"Max", variadic<Maximum>},
        {"Mean", mean},
        {"Min", variadic<Minimum>},
        {"Mod", mod},
        {"Mul", binary<Multiply>},
        {"Neg", unary<Negate>},
        {"Not", unary<Not>},
        {"Or", binary<Or>},
        {"Pow", pow},
        {"Reciprocal", [](Node& node) -> Results { return 1 / node.input(0); }},
        {"Round", unary<Round>},
        {"Sigmoid", unary<Sigmoid>},
        {"Sign", unary<Sign>},
        {"Sin", unary<Sin>},
        {"Sinh", unary<Sinh>},
        {"Sqrt", unary<Sqrt>},
        {"Sub", binary<Subtract>},
        {"Sum", variadic<Add>},
        {"Tan", unary<Tan>},
        {"Tanh", unary<Tanh>},
        {"Where", [](Node& node) -> Results { return where(node.input(0), node.input(1), node.input(2)); }},
        {"Xor", binary<Xor>},
    });

}  // namespace
}  // namespace sardonyx::ops
