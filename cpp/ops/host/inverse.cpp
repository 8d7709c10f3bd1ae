// ONNX Runtime's Inverse, by Gauss-Jordan elimination with partial pivoting in float64.
#include <algorithm>
#include <cmath>

#include "ops/microsoft/inputs.h"

namespace sardonyx::ops {
namespace {

// Reduces the row-major `matrix` to the identity, and does the same to `result`. A singular one gives
// infinities or NaNs.
void invert(double* matrix, double* result, int64_t n) {
  std::fill_n(result, n * n, 0.0);
  for (int64_t i = 0; i < n; ++i) result[i * n + i] = 1;
  for (int64_t column = 0; column < n; ++column) {
    int64_t best = column;
    for (int64_t row = column; row < n; ++row) {
      if (std::abs(matrix[row * n + column]) > std::abs(matrix[best * n + column])) best = row;
    }
    const double pivot = matrix[best * n + column];
    for (double* const side : {matrix, result}) {
      if (best != column) std::swap_ranges(side + column * n, side + (column + 1) * n, side + best * n);
      for (int64_t j = 0; j < n; ++j) side[column * n + j] /= pivot;
    }
    for (int64_t row = 0; row < n; ++row) {
      if (row == column) continue;
      const double factor = matrix[row * n + column];
      for (double* const side : {matrix, result}) {
        for (int64_t j = 0; j < n; ++j) side[row * n + j] -= factor * side[column * n + j];
      }
    }
  }
}

void inverses(std::span<const Tensor> inputs, std::span<const Tensor> outputs, StringPool&) {
  const int64_t n = inputs[0].shape.back();
  const std::span<const double> all = inputs[0].elements<double>();
  std::vector<double> matrix;
  for (int64_t at = 0; at < std::ssize(all); at += n * n) {
    matrix.assign(all.begin() + at, all.begin() + at + n * n);
    invert(matrix.data(), &outputs[0].elements<double>()[at], n);
  }
}

Results matrix_inverse(Node& node) {
  const Value x = floats(node.input(0), "X");
  require(x.rank() >= 2 && x.dim(-1) == x.dim(-2), "the input must be square matrices, got ", x);
  return cast(on_host("Inverse", {cast(x, DType::Float64)}, {{DType::Float64, x.shape()}}, inverses)[0],
              x.dtype());
}

const VendorFamily kHostInverseFamily(kMicrosoft, {{"Inverse", matrix_inverse}});

}  // namespace
}  // namespace sardonyx::ops
