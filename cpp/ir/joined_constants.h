// Constant matrices side by side, without a second copy of them.
#pragma once

#include <vector>

#include "ir/constant.h"

namespace sardonyx::ir {

// The parts have one dtype, and the same extents but along `axis`, which is 0 or 1. The result takes over
// their elements, and is shared for as long as someone holds it.
std::shared_ptr<const Constant> join_constants(const std::vector<std::shared_ptr<const Constant>>& parts,
                                               int axis);

}  // namespace sardonyx::ir
