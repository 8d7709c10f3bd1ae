// The discrete Fourier transform of any length, in O(n log n), from small matrix products.
#pragma once

#include "ir/build.h"

namespace sardonyx::ops {

// x[batch, parts, n] in float32 or float64, where parts is 1 for real signals and 2 for complex ones. Gives
// [batch, 2, n], not divided by n. The length is pinned.
ir::Value fourier_transform(ir::Value x, bool inverse);

}  // namespace sardonyx::ops
