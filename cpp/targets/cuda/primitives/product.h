// The tiled matrix product, which Conv uses too.
#pragma once

#include "targets/cuda/dispatch.h"

namespace sardonyx::cuda {

struct ProductShape {
  int64_t matrices, rows, columns, depth;
  int64_t matrix_step, row_step;  // in positions of the result

  // Whether there is enough work to pay for a library's call and a separate epilogue. Small models then never
  // wait for a library to load.
  bool is_worth_a_library() const;
};

bool libraries_take(DType a, DType b);

// A factor of Multiply. `batch` has the first element of each matrix.
Part matrices_part(Dispatch& dispatch, const Argument& batch, int64_t line_stride, int64_t depth_stride);

void enqueue_product(Dispatch& dispatch, std::string_view file, const Part& left, const Part& right,
                     const ProductShape& shape, const Expression& epilogue, const Launch& launch);

}  // namespace sardonyx::cuda
