// Finds the equal rows of a host tensor.
#pragma once

#include "core/tensor.h"

namespace sardonyx::ops {

// One-dimensional int64 tensors.
struct Groups {
  Tensor first_rows;
  Tensor group_of_row;
  Tensor sizes;
};

// Rows run along the first axis of a dense tensor. Groups come in ascending order if `sorted`, and else in
// order of first appearance. All NaNs are one value, which is the largest.
Groups group_rows(const Tensor& rows, bool sorted);

}  // namespace sardonyx::ops
