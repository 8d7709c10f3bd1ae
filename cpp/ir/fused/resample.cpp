#include "ir/fused/resample.h"

#include <cmath>

#include "ir/builder.h"

namespace sardonyx::ir {
namespace {

Dims without_last(const Dims& shape, int count) { return {shape.begin(), shape.end() - count}; }

Dims followed_by(Dims shape, std::span<const Dim> more) {
  shape.insert(shape.end(), more.begin(), more.end());
  return shape;
}

// Gathers every choice of taps along leading axes of its own, which are then reduced.
Value decompose(Value data, const std::vector<Taps>& axes, Reduction op, const Dims& points) {
  const int count = static_cast<int>(axes.size());
  const int rank = count + static_cast<int>(points.size());
  const double nothing = op == Reduction::Max ? -HUGE_VAL : 0;
  if (data.size() == 0) return full(points, nothing, data.dtype());

  Values positions;
  Value weight = scalar(1, data.dtype());
  Value inside = scalar(1, DType::Bool);
  Axes tap_axes;
  for (int axis = 0; axis < count; ++axis) {
    const auto spread = [&](Value table) {
      while (table.rank() <= rank) table = unsqueeze(table, 0);
      return squeeze(swap_axes(table, axis, -1), -1);
    };
    const Value position = spread(axes[axis].positions);
    const Value nearest = clamp(position, 0, data.dim(axis - count) - 1);
    positions.push_back(nearest);
    inside = inside & equal(position, nearest);
    weight = weight * spread(axes[axis].weights);
    tap_axes.push_back(axis);
  }
  while (data.rank() < rank + count) data = unsqueeze(data, 0);
  const Value tapped = gather(data, positions);
  // Finite data stays in the product, because it is the slope with respect to the weight.
  const Value reached = where(equal(weight, 0) & ~less(abs(tapped), HUGE_VAL), 0, tapped);
  return reduce(op, where(inside, weight * reached, nothing), tap_axes);
}

}  // namespace

Value resample(Value data, const std::vector<Taps>& axes, Reduction op) {
  const int count = static_cast<int>(axes.size());
  data = widen(data);
  Dims points = without_last(data.shape(), count);
  std::vector<Taps> tables;
  for (const Taps& taps : axes) {
    tables.push_back({cast(taps.positions, DType::Int64), cast(taps.weights, data.dtype())});
    points = broadcast_shapes(points, without_last(taps.positions.shape(), 1));
    points = broadcast_shapes(points, without_last(taps.weights.shape(), 1));
  }
  Values inputs = {broadcast_to(data, followed_by(points, std::span(data.shape()).last(count)))};
  for (const Taps& taps : tables) {
    const Dims shape = followed_by(points, std::span(taps.positions.shape()).last(1));
    inputs.push_back(broadcast_to(taps.positions, shape));
    inputs.push_back(broadcast_to(taps.weights, shape));
  }
  auto primitive = std::make_shared<Resample>();
  primitive->op = op;
  Builder& builder = Builder::current();
  if (!builder.accepts(*primitive, inputs)) return decompose(data, tables, op, points);
  return builder.emit(std::move(primitive), std::move(inputs), data.dtype(), points);
}

}  // namespace sardonyx::ir
