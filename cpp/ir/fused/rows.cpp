#include "ir/fused/rows.h"

#include <numeric>

#include "ir/build.h"
#include "ir/builder.h"

namespace sardonyx::ir {

std::string Normalize::attributes() const {
  return cat("axes=", axes, center ? " centered" : "", " epsilon=", epsilon);
}

Value softmax(Value x, int64_t axis, bool logarithm) {
  require(is_float(x.dtype()), "expected floats, got ", x);
  Builder& builder = Builder::current();
  auto primitive = std::make_shared<Softmax>();
  primitive->logarithm = logarithm;
  const Value rows = move_axis(x, axis, -1);
  if (builder.accepts(*primitive, {rows})) {
    return move_axis(builder.emit(std::move(primitive), {rows}, compute_type(x.dtype()), rows.shape()), -1,
                     axis);
  }
  const Value shifted = widen(x) - reduce(Reduction::Max, x, {axis}, true);
  const Value raised = exp(shifted);
  const auto sum = [&](Value terms) { return reduce(Reduction::Sum, terms, {axis}, true); };
  if (!logarithm) return raised / sum(raised);
  // The largest terms are counted apart, or they would swallow a small remainder.
  const Value largest = equal(shifted, 0);
  return shifted -
         map(ScalarOp::Log1p, {sum(where(largest, 0, raised)) + cast(sum(largest) - 1, raised.dtype())});
}

Value normalize(Value x, int64_t first_axis, double epsilon, bool center) {
  require(is_float(x.dtype()), "expected floats, got ", x);
  Builder& builder = Builder::current();
  Axes axes(x.rank() - x.axis(first_axis));
  std::iota(axes.begin(), axes.end(), x.axis(first_axis));
  auto primitive = std::make_shared<Normalize>();
  primitive->axes = static_cast<int>(axes.size());
  primitive->center = center;
  primitive->epsilon = epsilon;
  if (builder.accepts(*primitive, {x})) {
    return builder.emit(std::move(primitive), {x}, compute_type(x.dtype()), x.shape());
  }
  const Value deviation = center ? widen(x) - reduce(Reduction::Mean, x, axes, true) : widen(x);
  return deviation / sqrt(reduce(Reduction::Mean, deviation * deviation, axes, true) + epsilon);
}

}  // namespace sardonyx::ir
