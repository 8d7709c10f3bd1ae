// The number that an exporter meant by a float32 parameter.
//
// 0.7 and 13 / 7 reach a model rounded to float32. The error is harmless in a weight, but a floor or a
// ceiling turns it into a whole element, so sizes and positions are computed from the fraction.
#pragma once

#include "ir/build.h"

namespace sardonyx::ops {

// Of float64 scalars that are known on the host.
struct Fraction {
  ir::Value numerator;
  ir::Value denominator;  // positive

  ir::Value quotient() const { return numerator / denominator; }
  ir::Value rounds_to(ir::Scalar single) const;
};

// The first convergent of a float32's continued fraction that rounds to it. Any other number is taken as it
// is, over 1. Records no guard.
Fraction intended_fraction(ir::Scalar number);

}  // namespace sardonyx::ops
