// Matrix products, which Conv and QuantizedMatMul use too.
#pragma once

#include "targets/cuda/primitives/library_epilogue.h"

namespace sardonyx::cuda {

struct ProductShape {
  int64_t matrices, rows, columns, depth;
  int64_t matrix_step, row_step;  // in positions of the result

  // Whether there is enough work to pay for a library's call and a separate epilogue. Small models then never
  // wait for a library to load.
  bool is_worth_a_library() const;
};

// A factor of Multiply. `batch` has the first element of each matrix.
Part matrices_part(Dispatch& dispatch, const Argument& batch, int64_t line_stride, int64_t depth_stride);

void enqueue_product(Dispatch& dispatch, std::string_view file, const Part& left, const Part& right,
                     const ProductShape& shape, const Expression& epilogue, const Launch& launch);

// A few rows a[..., K] by `columns` columns of `weights`, one of the types in kernels/vectors.cu, of which a
// thread takes `lanes` at a time.
void enqueue_vectors(Dispatch& dispatch, const Argument& a, const Part& weights, int64_t columns, int lanes,
                     const Expression& epilogue, const Launch& launch);

// A node's product with its epilogue, by whichever way suits the sizes.
class Product {
 public:
  Product(const ir::Node& node, DType a, DType b);

  void upload(Stream& stream) { library_.upload(stream); }
  // a[batch..., M, K] by b[batch..., K, N], into the launch's result.
  void enqueue(const Launch& launch, Dispatch& dispatch, const Argument& a, const Argument& b,
               bool allows_tf32) const;
  const Expression& epilogue() const { return epilogue_; }

 private:
  struct Factors;

  void enqueue_dots(const Launch& launch, Dispatch& dispatch, const Factors& factors) const;
  bool enqueue_library(const Launch& launch, Dispatch& dispatch, const Factors& factors, bool in_tf32) const;

  const Expression& epilogue_;
  const Expression& products_;
  DType common_;  // a dtype that holds both factors, and that libraries multiply; Undefined if there is none
  LibraryEpilogue library_;
};

}  // namespace sardonyx::cuda
