// Matrix products: MatMul, Gemm and GroupedMatMul.
#include <cmath>

#include "ops/nn/operands.h"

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

// The rows of input[M, K] that choose each of weights[G, K, N] are brought together, so that a matrix is read
// once, and only if it is chosen. Gives [M * S, N], for the flattened choices[M, S].
Value multiply_by_choice(const Node& node, Value input, Value weights, Value choices, Dim per_row) {
  const Dim count = choices.dim(0);
  const int64_t groups = weights.dim(0).pin();
  const auto whole = [](Value x) { return x; };
  const Value tally = scatter(full({groups}, 0, DType::Int64), whole, {choices},
                              full({count}, 1, DType::Int64), Reduction::Sum);
  const Dims sizes =
      node.read_dims(concat({tally, reduce(Reduction::Min, choices, {0}, /*keep_axes=*/true)}, 0));
  if (sizes.back() < 0)
    fail(ErrorKind::Input, "group_indices must be from 0 to ", groups - 1, ", got ", sizes.back());

  const Value order = top_k(choices, 0, count, /*largest=*/false).second;
  const Value rows = take(input, order / per_row, 0);
  Values products;
  Dim start = 0;
  for (int64_t group = 0; group < groups; ++group) {
    products.push_back(matmul(slice(rows, 0, start, sizes[group]), select(weights, 0, group)));
    start = start + sizes[group];
  }
  return take(concat(products, 0), scatter(full({count}, 0, DType::Int64), whole, {order}, arange(count)), 0);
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
  if (weights.size() != 0)
    y = reshape(multiply_by_choice(node, input, weights, flatten(choices, 0, 1), per_row), shape);
  return cast(bias ? y + widen(take(bias, choices, 0)) : y, input.dtype());
}

const Family kLinearFamily("",
                           {{"MatMul", mat_mul}, {"Gemm", gemm}, {"GroupedMatMul", grouped_matrix_product}});

}  // namespace
}  // namespace sardonyx::ops
