// Reductions and running totals.
#include <cmath>
#include <numeric>

#include "ops/node.h"

namespace sardonyx::ops {
namespace {

using enum Reduction;

// The reduction that a node asks for, ready to apply to its input or to a function of it.
struct Reducer {
  Axes axes;
  bool keep_axes;

  explicit Reducer(Node& node) : keep_axes(node.flag("keepdims")) {
    axes = pin(node.dims_input_or_attribute(1, "axes").value_or(Dims()));
    if (axes.empty() && !node.flag("noop_with_empty_axes")) {
      axes.resize(node.input(0).rank());
      std::iota(axes.begin(), axes.end(), 0);
    }
  }
  Value operator()(Reduction op, Value x) const { return reduce(op, x, axes, keep_axes); }
};

template <Value (*kFormula)(const Reducer&, Value)>
Results reduction(Node& node) {
  return cast(kFormula(Reducer(node), node.input(0)), node.input(0).dtype());
}

Value as_real(Value x) { return is_float(x.dtype()) ? widen(x) : cast(x, DType::Float64); }

template <Reduction kOp>
Value plain(const Reducer& over, Value x) {
  return over(kOp, x);
}
// No sum of integers may overflow where their mean does not. It is rounded toward zero.
Value mean(const Reducer& over, Value x) {
  if (!is_integer(x.dtype())) return over(Mean, x);
  if (size_of(x.dtype()) < 8) return over(Mean, cast(x, DType::Int64));
  Dim count = 1;
  for (const int axis : normalize_axes(over.axes, x.rank())) count = count * x.dim(axis);
  const Value rests = over(Sum, map(ScalarOp::Remainder, {x, count})), excess = modulo(rests, count);
  const Value below = over(Sum, x / count) + (rests - excess) / count;
  return below + cast(less(below, 0) & greater(excess, 0), x.dtype());
}

Value l1(const Reducer& over, Value x) { return over(Sum, abs(x)); }
Value l2(const Reducer& over, Value x) { return sqrt(over(Sum, as_real(x) * as_real(x))); }
Value sum_square(const Reducer& over, Value x) { return over(Sum, widen(x) * widen(x)); }
Value log_sum(const Reducer& over, Value x) { return log(over(Sum, as_real(x))); }

Value log_sum_exp(const Reducer& over, Value x) {
  x = as_real(x);
  // Subtracting an infinite peak would make NaN of a result that is that infinity.
  Value peak = reduce(Max, x, over.axes, /*keep_axes=*/true);
  peak = where(less(abs(peak), INFINITY), peak, 0);
  const Value total = over(Sum, exp(x - peak));
  return log(total) + reshape(peak, total.shape());
}

template <Reduction kOp>
Results position(Node& node) {
  return arg_reduce(kOp, node.input(0), node.integer("axis"), node.flag("keepdims"),
                    node.flag("select_last_index"));
}

template <Reduction kOp>
Results cumulative(Node& node) {
  const Value x = node.input(0);
  const int64_t axis = node.read_dim(node.input(1)).pin();
  const auto oriented = [&](Value value) { return node.flag("reverse") ? flip(value, axis) : value; };
  return cast(oriented(prefix(kOp, oriented(x), axis, node.flag("exclusive"))), x.dtype());
}

Results log_cum_sum_exp(Node& node) {
  return cast(prefix(LogSumExp, node.input(0), node.integer("axis")), node.input(0).dtype());
}

const Family kReductionsFamily("", {
                                       {"ArgMax", position<ArgMax>},
                                       {"ArgMin", position<ArgMin>},
                                       {"CumProd", cumulative<Product>},
                                       {"CumSum", cumulative<Sum>},
                                       {"LogCumSumExp", log_cum_sum_exp},
                                       {"ReduceL1", reduction<l1>},
                                       {"ReduceL2", reduction<l2>},
                                       {"ReduceLogSum", reduction<log_sum>},
                                       {"ReduceLogSumExp", reduction<log_sum_exp>},
                                       {"ReduceMax", reduction<plain<Max>>},
                                       {"ReduceMean", reduction<mean>},
                                       {"ReduceMin", reduction<plain<Min>>},
                                       {"ReduceProd", reduction<plain<Product>>},
                                       {"ReduceSum", reduction<plain<Sum>>},
                                       {"ReduceSumSquare", reduction<sum_square>},
                                   });

}  // namespace
}  // namespace sardonyx::ops
