// Finds out, while a graph is built, whether a weight holds an infinity, a NaN or an extreme number.
#pragma once

#include "ir/value.h"

namespace sardonyx::ir {

// Also looks through what a few nodes make of constants, such as dequantized or normalized weights. False of
// all that depends on an input. x is a float tensor with at least one axis.
bool is_known_finite(Value x);
// Whether each element is known to be zero, or of a size within these bounds. It looks at the whole storage.
// Of formulas, the answer becomes a guard.
bool is_known_within(Value x, double least, double most);

}  // namespace sardonyx::ir
