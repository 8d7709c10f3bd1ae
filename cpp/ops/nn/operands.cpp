#include "ops/nn/operands.h"

#include "ir/builder.h"
#include "ir/layout.h"
#include "ir/primitives.h"

namespace sardonyx::ops {

Value with_rank(Value value, std::string_view name, int rank) {
  require(!value || value.rank() == rank, name, " must have rank ", rank, ", got ", value);
  return value;
}

Value with_rank_at_least(Value value, std::string_view name, int rank) {
  require(!value || value.rank() >= rank, name, " must have rank ", rank, " or more, got ", value);
  return value;
}

Value with_shape(Value value, std::string_view name, const Dims& shape) {
  require(!value || value.shape() == shape, name, " must have shape ", shape, ", got ", value);
  return value;
}

Value broadcastable(Value value, std::string_view name, const Dims& shape) {
  if (!value) return value;
  const int extra = static_cast<int>(shape.size()) - value.rank();
  bool fits = extra >= 0;
  for (int axis = 0; fits && axis < value.rank(); ++axis) {
    const Dim extent = value.dim(axis);
    fits = extent.is(1) || extent == shape[extra + axis] || extent == 1;
  }
  require(fits, name, " must broadcast to ", shape, ", got ", value);
  return value;
}

Value single_element(Value value, std::string_view name) { return value ? only_element(value, name) : value; }

int64_t positive_integer(const Node& node, std::string_view name, std::optional<int64_t> fallback) {
  const int64_t number = node.integer(name, fallback);
  require(number >= 1 && number <= kMaxAttribute, name, " must be from 1 to ", kMaxAttribute, ", got ",
          number);
  return number;
}

Shape integer_list(const Node& node, std::string_view name, int count, int64_t least) {
  Shape list = node.integers(name);
  if (list.empty()) list.assign(count, least);
  require(std::ssize(list) == count, name, " must have ", count, " elements, got ", list);
  for (const int64_t number : list) {
    require(number >= least && number <= kMaxAttribute, name, " must be from ", least, " to ", kMaxAttribute,
            ", got ", list);
  }
  return list;
}

Axes axis_range(int64_t first, int64_t end) {
  Axes axes;
  for (int64_t axis = first; axis < end; ++axis) axes.push_back(axis);
  return axes;
}

Dims spatial_shape(Value x) { return {x.shape().begin() + 2, x.shape().end()}; }

Dims joined(Dims front, const Dims& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Value positions_along(Dim count, int64_t axis, int rank) { return along_axis(arange(count), axis, rank); }

Value add_channel_bias(Value y, Value bias) {
  if (!bias) return y;
  return y + along_axis(cast(with_shape(bias, "the bias", {y.dim(1)}), y.dtype()), 1, y.rank());
}

Value clamp_to(Value whole, DType dtype) {
  // A cast to 32 or 64 bits clamps by itself.
  const int bits = info(dtype).bits;
  if (bits >= 32) return cast(whole, dtype);
  const int lowest = is_signed_integer(dtype) ? -(1 << (bits - 1)) : 0;
  return cast(clamp(whole, lowest, lowest + (1 << bits) - 1), dtype);
}

Value saturate(Value x, DType dtype) {
  return is_integer(dtype) ? clamp_to(round(x), dtype) : cast(x, dtype);
}

Value by_parts(Value x, const std::function<Value(Value)>& function) {
  if (!is_complex(x.dtype())) return function(x);
  const Value parts = components(x);
  const Values results = {function(select(parts, -1, 0)), function(select(parts, -1, 1))};
  Builder& builder = Builder::current();
  const Value whole = builder.result(x.dtype(), results[0].shape());
  const Value places = components(whole);
  builder.emit({.primitive = std::make_shared<Copy>(),
                .inputs = results,
                .outputs = {select(places, -1, 0), select(places, -1, 1)}});
  return whole;
}

}  // namespace sardonyx::ops
