#include "ops/derivatives.h"

#include <cmath>
#include <numbers>

namespace sardonyx::ops {

using namespace ir;
using enum ScalarOp;

namespace {

Value slope(ScalarOp op, Value x, Value y) {
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  switch (op) {
    case Cast: return scalar(1, x.dtype());
    case Negate: return scalar(-1, x.dtype());
    case Abs: return map(Sign, {x});
    case Sqrt: return 0.5 / y;
    case Exp: return y;
    case Expm1: return exp(x);
    case Log: return 1 / x;
    case Log1p: return 1 / (1 + x);
    case Sin: return map(Cos, {x});
    case Cos: return -map(Sin, {x});
    case Tan: return 1 + y * y;
    case Asin: return 1 / sqrt(1 - x * x);
    case Acos: return -1 / sqrt(1 - x * x);
    case Atan: return 1 / (1 + x * x);
    case Sinh: return map(Cosh, {x});
    case Cosh: return map(Sinh, {x});
    case Tanh: return 1 - y * y;
    case Asinh: return 1 / sqrt(x * x + 1);
    case Acosh: return 1 / sqrt(x * x - 1);
    case Atanh: return 1 / (1 - x * x);
    case Erf: return 2 * inv_sqrtpi * exp(-(x * x));
    case Sigmoid: return y * (1 - y);
    case Gelu: return (1 + map(Erf, {x / sqrt2})) / 2 + x * (inv_sqrtpi / sqrt2) * exp(x * x / -2);
    case Sign:
    case Floor:
    case Ceil:
    case Round:
    case Truncate: return {};
    default: fail(ErrorKind::Unsupported, "cannot differentiate ", name_of(op));
  }
}

}  // namespace

Values chain_rule(ScalarOp op, const Values& x, Value y, Value gradient) {
  const auto routed = [&](Value first) {
    return Values{where(first, gradient, 0), where(first, 0, gradient)};
  };
  switch (op) {
    case Add: return {gradient, gradient};
    case Subtract: return {gradient, -gradient};
    case Multiply: return {gradient * x[1], gradient * x[0]};
    case Divide: return {gradient / x[1], -gradient * y / x[1]};
    case Remainder:
    case Modulo: return {gradient, -gradient * round((x[0] - y) / x[1])};
    case Power:
      return {gradient * where(equal(x[1], 0), 0, x[1] * power(x[0], x[1] - 1)),
              gradient * where(equal(x[0], 0), 0, y * log(x[0]))};
    // A tie goes to the second argument, so that Relu has no slope at 0.
    case Minimum: return routed(less(x[0], x[1]));
    case Maximum: return routed(greater(x[0], x[1]));
    case Select: return {Value(), routed(x[0])[0], routed(x[0])[1]};
    default: break;
  }
  const Value factor = slope(op, x[0], y);
  if (!factor) return {};
  // Where nothing flows back, as from the branch that Select did not take, an infinite slope must not count.
  return {gradient * where(equal(gradient, 0) & ~less(abs(factor), HUGE_VAL), 0, factor)};
}

}  // namespace sardonyx::ops
