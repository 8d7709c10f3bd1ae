// Exact products of uint8 rows with constant int8 weights, four steps of depth at a time.
//
// x86 adds neighbouring byte products in 16 bits, and saturates. That cannot happen where two neighbouring
// weights sum to at most 128 in size. So the few pairs that sum to more are cut down to that, and what was
// cut off is multiplied apart.
#pragma once

#include "targets/cpu/gemm/types.h"

namespace sardonyx::cpu {

extern const WeightRule kUnsaturatedPairs;

}  // namespace sardonyx::cpu
