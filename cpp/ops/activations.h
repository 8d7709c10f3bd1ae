// Activation formulas that other operators use too. They take and give a compute type.
#pragma once

#include "ir/build.h"

namespace sardonyx::ops {

ir::Value softplus(ir::Value x);
ir::Value gelu(ir::Value x, bool by_tanh);

}  // namespace sardonyx::ops
