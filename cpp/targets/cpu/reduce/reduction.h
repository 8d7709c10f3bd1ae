// What Reduce and Pool both need to know about an ir::Reduction.
#pragma once

#include "ir/build.h"
#include "targets/cpu/reduce/isa/reduce.h"

namespace sardonyx::cpu {

// For Sum, Mean, Product, Max and Min.
Combination combination_of(ir::Reduction op);
// What reducing no elements of this dtype gives, in its compute type.
Number empty_result(ir::Reduction op, DType dtype);

}  // namespace sardonyx::cpu
