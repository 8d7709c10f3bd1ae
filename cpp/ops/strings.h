// Conversions between numbers and text.
#pragma once

#include "ir/build.h"

namespace sardonyx::ops {

// ONNX's Cast where `x` or `to` is string. Text that is not a number is an InputError.
ir::Value cast_strings(ir::Value x, DType to, CastMode mode = {});

}  // namespace sardonyx::ops
