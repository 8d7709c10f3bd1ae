// Matrix products: MatMul, Gemm and GroupedMatMul.
#include <cmath>

#include "ops/nn/routing.h"

namespace sardonyx::ops {
namespace {

Results mat_mul(Node& node) { return cast(matmul(node.input(0), node.input(1)), node.input(0).dtype()); }

// Integers stay integers under a whole factor, so that they are exact and wrap.
Value scaled(Value x, double factor) {
  if (factor == 1) return x;
  return is_float(x.dtype()) ? x * factor : x * static_cast<int64_t>(factor);
}

bool is_whole(double number) { return std::abs(number) < 0x1p62 && number == std::trunc(number); }

// From version 29, A may have any rank but 0. Before version 7, C broadcasts only when asked to.
Results gemm(Node& node) {
  Value a =
      node.version() >= 29 ? with_rank_at_least(node.input(0), "A", 1) : with_rank(node.input(0), "A", 2);
  Value b = with_rank(node.input(1), "B", 2);
  if (node.flag("transA") && a.rank() > 1) a = swap_axes(a, -1, -2);
  if (node.flag("transB")) b = swap_axes(b, 0, 1);
  require(a.dim(-1) == b.dim(0), "inner sizes differ: A is ", a, ", B is ", b,
          node.flag("transA") || node.flag("transB") ? ", after transposing" : "");
  Value y = matmul(a, b);
  const Value c = node.optional_input(2);
  (node.flag("broadcast", true) ? broadcastable : with_shape)(c, "C", y.shape());

  const double alpha = node.real("alpha");
  const double beta = node.real("beta");
  if (is_integer(y.dtype()) && !(is_whole(alpha) && (!c || is_whole(beta)))) y = cast(y, DType::Float64);
  y = scaled(y, alpha);
  if (c && beta != 0) y = y + scaled(cast(c, y.dtype()), beta);
  return cast(y, a.dtype());
}

Results grouped_matrix_product(Node& node) {
  const Value input = with_rank(node.input(0), "the input", 2);
  Value weights = with_rank(node.input(1), "the weights", 3);
  if (node.flag("transB")) weights = swap_axes(weights, 1, 2);
  require(input.dim(1) == weights.dim(1), "inner sizes differ: the input is ", input, ", the weights are ",
          node.input(1));
  const Dim per_row = with_rank(node.input(2), "group_indices", 2).dim(1);
  const Value choices =
      cast(with_shape(node.input(2), "group_indices", {input.dim(0), per_row}), DType::Int64);
  const Value bias = with_shape(node.optional_input(3), "the bias", {weights.dim(0), weights.dim(2)});

  const Dims shape = {input.dim(0), per_row, weights.dim(2)};
  Value y = full(shape, 0, compute_type(input.dtype()));
  if (weights.size() != 0) {
    const Routing routing(node, choices, weights.dim(0).pin());
    y = routing.collect(routing.by_group(routing.dispatch(input), [&](Value rows, int64_t group) {
      return matmul(rows, select(weights, 0, group));
    }));
  }
  return cast(bias ? y + widen(take(bias, choices, 0)) : y, input.dtype());
}

const Family kLinearFamily("",
                           {{"MatMul", mat_mul}, {"Gemm", gemm}, {"GroupedMatMul", grouped_matrix_product}});

}  // namespace
}  // namespace sardonyx::ops
