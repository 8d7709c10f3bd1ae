// Recognises zero points that change nothing, which quantizers write out for each channel.
#pragma once

#include "ir/value.h"

namespace sardonyx::ir {

// Whether it is absent, or a constant that is 0 everywhere.
bool is_zero(Value zero_point);

}  // namespace sardonyx::ir
