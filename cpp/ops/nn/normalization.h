// What the normalizations of every domain share.
#pragma once

#include "ops/nn/operands.h"

namespace sardonyx::ops {

// y * scale + bias in the dtype of y, which they must broadcast to. The bias is optional.
Value scale_and_shift(Value y, Value scale, Value bias);

// Over `axes`, which are kept, in compute_type. Without `center` the mean is taken as 0, and is absent.
struct Moments {
  Value mean;
  Value variance;
};
Moments moments(Value x, const Axes& axes, bool center = true);

// x, in the node's stash_type if that is wider than what kernels compute it in.
Value stashed(const Node& node, Value x);

}  // namespace sardonyx::ops
