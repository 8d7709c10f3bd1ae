#include "ops/fractions.h"

namespace sardonyx::ops {

using namespace ir;

Value Fraction::rounds_to(Scalar single) const { return equal(cast(quotient(), DType::Float32), single); }

Fraction intended_fraction(Scalar number) {
  const Value x = scalar(cast(number, DType::Float64));
  if (number.dtype() != DType::Float32) return {x, scalar(1, DType::Float64)};
  const Value denominator = map(ScalarOp::Denominator, {x});
  return {where(equal(denominator, 0), x, round(x * denominator)), maximum(denominator, 1)};
}

}  // namespace sardonyx::ops
