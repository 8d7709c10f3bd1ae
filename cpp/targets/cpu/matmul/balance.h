// Powers of two that bring every row and column of a constant matrix to about 1, as a paired product needs.
#pragma once

#include "targets/cpu/matmul/panels.h"

namespace sardonyx::cpu {

// A unit undoes its scale. Both are 0 for a row or column of zeros.
struct Balance {
  std::vector<float> depth_scales, depth_units;
  std::vector<float> column_scales, column_units, column_surpluses;  // for whole panels
};

// Of one matrix in panels of kPairedColumns. Null unless it is finite and, once balanced, dense: the error
// of a paired product is relative to a whole row of A, which a sparse column mostly does not read.
std::shared_ptr<const Balance> balance_of(const Panels& panels, const FactorTypes& types, ThreadPool& pool);

}  // namespace sardonyx::cpu
