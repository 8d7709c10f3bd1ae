// The scalar functions on Numbers.
#include "core/number.h"

#include <utility>

#include "core/scalar.h"

namespace sardonyx {
namespace {

// In the order of ScalarOp.
constexpr std::string_view kNames[] = {
    "load",    "constant",   "accumulator", "cast",     "negate", "abs",        "sign",        "not",
    "floor",   "ceil",       "round",       "truncate", "sqrt",   "exp",        "expm1",       "log",
    "log1p",   "sin",        "cos",         "tan",      "asin",   "acos",       "atan",        "sinh",
    "cosh",    "tanh",       "asinh",       "acosh",    "atanh",  "erf",        "denominator", "sigmoid",
    "gelu",    "add",        "subtract",    "multiply", "divide", "remainder",  "modulo",      "power",
    "minimum", "maximum",    "and",         "or",       "xor",    "shift_left", "shift_right", "equal",
    "less",    "less_equal", "random",      "select",
};
constexpr int kOpCount = static_cast<int>(ScalarOp::Select) + 1;
static_assert(std::size(kNames) == kOpCount);

template <ScalarOp op, class T>
T call([[maybe_unused]] T a, [[maybe_unused]] T b) {
  if constexpr (!has_scalar_function(op, std::is_floating_point_v<T>)) {
    return 0;
  } else if constexpr (op < ScalarOp::Add) {
    return apply_scalar<op>(a);
  } else {
    return static_cast<T>(apply_scalar<op>(a, b));
  }
}

template <class T, int... kOps>
Number evaluate_as(ScalarOp op, Number a, Number b, std::integer_sequence<int, kOps...>) {
  static constexpr T (*kFunctions[])(T, T) = {call<static_cast<ScalarOp>(kOps), T>...};
  const auto function = kFunctions[static_cast<int>(op)];
  if constexpr (std::is_floating_point_v<T>) {
    const double result = function(static_cast<T>(a.real()), static_cast<T>(b.real()));
    return {compute_type(a.dtype), std::bit_cast<int64_t>(result)};
  } else {
    return {compute_type(a.dtype),
            static_cast<int64_t>(function(static_cast<T>(a.bits), static_cast<T>(b.bits)))};
  }
}

Number evaluate_widened(ScalarOp op, Number a, Number b) {
  constexpr auto kOps = std::make_integer_sequence<int, kOpCount>();
  switch (compute_type(a.dtype)) {
    case DType::Int64: return evaluate_as<int64_t>(op, a, b, kOps);
    case DType::Int32: return evaluate_as<int32_t>(op, a, b, kOps);
    case DType::UInt64: return evaluate_as<uint64_t>(op, a, b, kOps);
    case DType::UInt32: return evaluate_as<uint32_t>(op, a, b, kOps);
    case DType::Float32: return evaluate_as<float>(op, a, b, kOps);
    default: return evaluate_as<double>(op, a, b, kOps);
  }
}

}  // namespace

int arity(ScalarOp op) {
  if (op < ScalarOp::Cast) return 0;
  return op < ScalarOp::Add ? 1 : op < ScalarOp::Select ? 2 : 3;
}

std::string_view name_of(ScalarOp op) { return kNames[static_cast<int>(op)]; }

bool is_defined_on(ScalarOp op, DType dtype) {
  using enum ScalarOp;
  if (dtype == DType::String) return op < Cast || op == Equal || op == Select;
  if (!is_real(dtype)) return false;
  if (op <= Cast || op == Select) return true;
  if (op == Random) return dtype == DType::UInt64;
  if (dtype == DType::Bool) {
    return op == Not || op == Add || op == Multiply || (op >= Minimum && op <= Xor) || op >= Equal;
  }
  return has_scalar_function(op, is_float(dtype));
}

Number evaluate(ScalarOp op, std::span<const Number> arguments) {
  if (op == ScalarOp::Select) return arguments[arguments[0].bits ? 1 : 2];
  const Number a = arguments.front();
  if (op == ScalarOp::Not && a.dtype == DType::Bool) return {DType::Bool, a.bits ^ 1};
  const Number result = evaluate_widened(op, a, arguments.back());
  if (op >= ScalarOp::Equal && op <= ScalarOp::LessEqual) return {DType::Bool, result.bits != 0};
  return result.dtype == a.dtype ? result : convert(result, a.dtype, {.saturate = false});
}

}  // namespace sardonyx
