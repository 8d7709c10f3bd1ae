// GELU and SiLU, as exporters spell them out. In a 16-bit type they round once: step by step, 1 + erf(x) and
// 1 + tanh(x) cancel.
#include <array>
#include <cmath>
#include <numbers>
#include <optional>

#include "ir/builder.h"
#include "passes/matching.h"

namespace sardonyx::passes {

using namespace ir;
using enum ScalarOp;

namespace {

// The coefficients of 1, x, x^2 and x^3.
using Cubic = std::array<double, 4>;
// The deepest spelling has a cube in a wider type, and three steps after it.
constexpr int kDeepestCubic = 7;
// Its constants are positive and not far from 1, so that no step of it cancels or overflows before the
// result.
constexpr double kSmallestConstant = 1.0 / 64;
constexpr double kLinear = std::numbers::sqrt2 * std::numbers::inv_sqrtpi, kCubic = 0.044715 * kLinear;

Cubic sum_of(Cubic a, const Cubic& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] += b[i];
  return a;
}

// Absent if it has a higher power.
std::optional<Cubic> product_of(const Cubic& a, const Cubic& b) {
  Cubic result{};
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t j = 0; j < b.size(); ++j) {
      const double term = a[i] * b[j];
      if (term == 0) continue;
      if (i + j >= result.size()) return {};
      result[i + j] += term;
    }
  }
  return result;
}

std::optional<Cubic> as_cubic(Value y, Value x, int depth = kDeepestCubic) {
  if (same(y, x)) return Cubic{0, 1};
  if (const auto number = uniform_constant(y)) {
    const bool is_moderate = number->real() > kSmallestConstant && number->real() < 1 / kSmallestConstant;
    return is_moderate ? std::optional(Cubic{number->real()}) : std::nullopt;
  }
  if (depth == 0) return {};
  if (const Values source = arguments_of(y, Cast); !source.empty()) {
    const bool is_ours = y.dtype() == DType::Float32 || (y.dtype() == x.dtype() && is_rounded_result(y));
    return is_ours ? as_cubic(source[0], x, depth - 1) : std::nullopt;
  }
  for (const ScalarOp op : {Add, Multiply}) {
    const Values sides = arguments_of(y, op);
    if (sides.empty()) continue;
    const auto left = as_cubic(sides[0], x, depth - 1);
    if (!left) return {};
    const auto right = as_cubic(sides[1], x, depth - 1);
    if (!right) return {};
    return op == Add ? sum_of(*left, *right) : product_of(*left, *right);
  }
  return {};
}

bool is_over_root_two(Value y, Value x) {
  if (const Values quotient = arguments_of(y, Divide); !quotient.empty())
    return same(quotient[0], x) && is_constant(quotient[1], std::numbers::sqrt2);
  return either_order(
      y, Multiply, [&](Value a, Value b) { return same(a, x) && is_constant(b, std::numbers::sqrt2 / 2); });
}

// x / 2 * gate, if the gate is 1 + erf(x / sqrt 2) or 1 + tanh(kLinear x + kCubic x^3).
Value gated_half(Value x, Value gate) {
  return either_order(gate, Add, [&](Value odd, Value one) -> Value {
    if (!is_constant(one, 1)) return {};
    if (const Values scaled = arguments_of(odd, Erf); !scaled.empty())
      return is_over_root_two(scaled[0], x) ? map(Gelu, {x}) : Value();
    const Values argument = arguments_of(odd, Tanh);
    const auto [constant, linear, square, cube] =
        argument.empty() ? Cubic{} : as_cubic(argument[0], x).value_or(Cubic{});
    // Each is the product of two constants, which were rounded to the dtype or typed with six digits.
    const double rounding = x.dtype() == DType::BFloat16  ? 0x1p-8
                            : x.dtype() == DType::Float16 ? 0x1p-11
                                                          : 1e-6;
    const auto is_near = [&](double a, double b) { return std::abs(a - b) <= 2 * rounding * b; };
    if (constant != 0 || square != 0 || !is_near(linear, kLinear) || !is_near(cube, kCubic)) return {};
    // (1 + tanh u) / 2 is sigmoid 2u.
    const Value wide = widen(x);
    return cast(wide * sigmoid(wide * (wide * wide * (2 * cube) + 2 * linear)), x.dtype(),
                {.saturate = false});
  });
}

}  // namespace

Value match_gelu(const Node& node) {
  // In float64 an exporter's constants are often float32's, which is another function.
  if (compute_type(node.outputs[0].dtype()) != DType::Float32) return {};
  return either_order(node.outputs[0], Multiply, [](Value pair, Value third) -> Value {
    Values factors = arguments_of(pair, Multiply);
    if (factors.empty()) return {};
    factors.push_back(third);
    for (size_t i = 0; i < 3; ++i) {
      if (!is_constant(factors[i], 0.5)) continue;
      const Value a = factors[(i + 1) % 3], b = factors[(i + 2) % 3], found = gated_half(a, b);
      return found ? found : gated_half(b, a);
    }
    return {};
  });
}

Value match_silu(const Node& node) {
  const DType dtype = node.outputs[0].dtype();
  if (compute_type(dtype) == dtype) return {};  // it rounds no differently, and fuses as it stands
  return either_order(node.outputs[0], Multiply, [&](Value x, Value gate) -> Value {
    const Values argument = arguments_of(gate, Sigmoid);
    if (argument.empty() || !same(argument[0], x)) return {};
    const Value wide = widen(x);
    return cast(wide * sigmoid(wide), dtype, {.saturate = false});
  });
}

}  // namespace sardonyx::passes
