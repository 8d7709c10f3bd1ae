// The patterns that begin with DequantizeLinear.
#pragma once

#include "ir/graph.h"

namespace sardonyx::passes {

// A rule for rewrite(), on a MatMul, a Conv or a Gather.
ir::Value match_quantized(const ir::Node& node);

}  // namespace sardonyx::passes
