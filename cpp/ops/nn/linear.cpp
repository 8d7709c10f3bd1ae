// Matrix products: MatMul and Gemm.
#include <cmath>

#include "ops/nn/operands.h"

namespace sardonyx::ops {
namespace {

Results matrix_product(Node& node) {
  const Value a = with_rank_at_least(node.input(0), "A", 1);
  const Value b = with_rank_at_least(node.input(1), "B", 1);
  require(a.dim(-1) == b.dim(b.rank() == 1 ? 0 : -2), "inner sizes differ: A is ", a, ", B is ", b);
  return cast(matmul(a, b), a.dtype());
}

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

const Family kFamily("", {{"MatMul", matrix_product}, {"Gemm", gemm}});

}  // namespace
}  // namespace sardonyx::ops
