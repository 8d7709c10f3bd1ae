// The little arithmetic that data movement needs, in every dtype: strings and complex numbers too.
#pragma once

#include "ir/build.h"

namespace sardonyx::ops {

// Elements whose bits are all clear: 0, false or the empty string.
ir::Value zeros(const ir::Dims& shape, DType dtype);
// Something real that is nonzero wherever `x` is neither 0 nor the empty string.
ir::Value truth(ir::Value x);
// As where(), for `a` and `b` of any dtype.
ir::Value choose(ir::Value condition, ir::Value a, ir::Value b);
// A view of complex numbers with a last axis for the real and the imaginary part.
ir::Value components(ir::Value x);

// The element of an input that must have just one, without axes.
ir::Value only_element(ir::Value x, std::string_view name);
// The answer of a bool formula, guarded.
inline bool holds(ir::Scalar condition) { return condition.pin().bits != 0; }

}  // namespace sardonyx::ops
