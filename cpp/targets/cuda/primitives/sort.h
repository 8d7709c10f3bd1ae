// The sort behind TopK and Scatter.
#pragma once

#include "targets/cuda/dispatch.h"

namespace sardonyx::cuda {

// Gives SortEntry[rows, kept]: the first of each row's `length` positions, in the order of `keys`.
const std::byte* enqueue_sort(Dispatch& dispatch, const Part& keys, int64_t rows, int64_t length,
                              int64_t kept);

}  // namespace sardonyx::cuda
