// Finds out, while a graph is built, whether a weight holds an infinity or a NaN.
#pragma once

#include "ir/value.h"

namespace sardonyx::ir {

// Also looks through what a few nodes make of constants, such as dequantized or normalized weights. False of
// all that depends on an input. x is a float tensor with at least one axis.
bool is_known_finite(Value x);

}  // namespace sardonyx::ir
