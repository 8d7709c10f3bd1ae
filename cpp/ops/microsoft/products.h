// The product of two tensors of bytes, as floats.
#pragma once

#include "ops/microsoft/inputs.h"
#include "ops/nn/quantization.h"

namespace sardonyx::ops {

// In float32. The parameters are for the rows of a and the columns of b. The bias is optional.
Value scaled_product(const Quantized& a, const Quantized& b, Value bias);

}  // namespace sardonyx::ops
