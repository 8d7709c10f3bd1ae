// Det, by Gaussian elimination with partial pivoting in float64.
#include <algorithm>
#include <cmath>

#include "ops/node.h"

namespace sardonyx::ops {
namespace {

// Overwrites the row-major matrix.
double determinant(double* matrix, int64_t n) {
  long double product = 1;  // its wider exponent lets large and small pivots cancel
  for (int64_t column = 0; column < n; ++column) {
    double* top = matrix + column * n;
    double* best = top;
    for (double* row = top; row < matrix + n * n; row += n) {
      if (std::isnan(row[column]) || std::abs(row[column]) > std::abs(best[column])) best = row;
    }
    if (best != top) {
      std::swap_ranges(top, top + n, best);
      product = -product;
    }
    product *= top[column];
    if (top[column] == 0) continue;
    for (double* row = top + n; row < matrix + n * n; row += n) {
      const double factor = row[column] / top[column];
      for (int64_t j = column + 1; j < n; ++j) row[j] -= factor * top[j];
    }
  }
  return static_cast<double>(product);
}

void determinants(std::span<const Tensor> inputs, std::span<const Tensor> outputs, StringPool&) {
  const int64_t n = inputs[0].shape.back();
  const double* next = inputs[0].elements<double>().data();
  std::vector<double> matrix;
  for (double& result : outputs[0].elements<double>()) {
    matrix.assign(next, next + n * n);
    result = determinant(matrix.data(), n);
    next += n * n;
  }
}

Results det(Node& node) {
  const Value x = node.input(0);
  require(x.rank() >= 2 && x.dim(-1) == x.dim(-2), "the input must be square matrices, got ", x);
  const Dims batch(x.shape().begin(), x.shape().end() - 2);
  return cast(on_host("Det", {cast(x, DType::Float64)}, {{DType::Float64, batch}}, determinants)[0],
              x.dtype());
}

const Family kHostDeterminantFamily("", {{"Det", det}});

}  // namespace
}  // namespace sardonyx::ops
