#include "ops/fractions.h"

#include <utility>

namespace sardonyx::ops {

using namespace ir;

namespace {

// Denominators grow at least as the Fibonacci numbers do, so this reaches all those up to 2,584. Much
// further, float32 no longer tells one fraction from the next.
constexpr int kMostTerms = 18;

Value real(Scalar number) { return scalar(cast(number, DType::Float64)); }

}  // namespace

Value Fraction::rounds_to(Scalar single) const { return equal(cast(quotient(), DType::Float32), single); }

Fraction intended_fraction(Scalar number) {
  const Value zero = real(Dim(0)), one = real(Dim(1));
  Fraction intended{real(number), one};
  if (number.dtype() != DType::Float32) return intended;

  // Euclid's algorithm, whose remainders are exact in float64.
  Value dividend = intended.numerator, divisor = one;
  Fraction convergent{one, zero}, previous{zero, one};
  Value found = scalar(0, DType::Bool);
  for (int step = 0; step < kMostTerms; ++step) {
    const Value term = floor(dividend / divisor);
    dividend = std::exchange(divisor, dividend - term * divisor);
    previous = std::exchange(convergent, {term * convergent.numerator + previous.numerator,
                                          term * convergent.denominator + previous.denominator});
    const Value is_first = convergent.rounds_to(number) & ~found;
    intended = {where(is_first, convergent.numerator, intended.numerator),
                where(is_first, convergent.denominator, intended.denominator)};
    found = found | is_first;
    if (const auto known = uniform_constant(found); known && known->bits != 0) break;
  }
  return intended;
}

}  // namespace sardonyx::ops
