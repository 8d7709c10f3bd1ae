// Operators that read or write elements at positions that are data.
#include <cmath>

#include "ops/node.h"

namespace sardonyx::ops {
namespace {

// Where an operator's indices point, as gather() and scatter() want it.
struct Addressing {
  Dims shape;  // of the addressed elements
  std::function<Value(Value)> view;
  Values indices;
};

// Makes `x` [shape..., indexed axes...], given that it lines up with `shape` already.
Value spread(Value x, Dims shape) {
  shape.insert(shape.end(), x.shape().begin() + std::ssize(shape), x.shape().end());
  return broadcast_to(x, shape);
}

// Each index replaces its own position along one axis.
Addressing along(Value data, Value indices, int axis) {
  require(indices.rank() == data.rank(), "indices must have as many axes as ", data, ", got ", indices);
  for (int other = 0; other < data.rank(); ++other) {
    require(other == axis || indices.dim(other) <= data.dim(other), "indices must fit in ", data,
            " along every axis but ", axis, ", got ", indices);
  }
  const auto view = [indices, axis](Value x) {
    for (int other = 0; other < x.rank(); ++other) {
      if (other != axis) x = slice(x, other, 0, indices.dim(other));
    }
    return spread(unsqueeze(move_axis(x, axis, -1), axis), indices.shape());
  };
  return {indices.shape(), view, {indices}};
}

// The last axis of `tuples` holds positions along the axes of `data` that follow its batch axes.
Addressing by_tuples(Value data, Value tuples, int64_t batch_axes) {
  require(batch_axes >= 0 && batch_axes < std::min(data.rank(), tuples.rank()),
          "data and indices must have more than ", batch_axes,
          " axes, and batch_dims must not be negative, got ", data, " and ", tuples);
  for (int axis = 0; axis < batch_axes; ++axis) {
    require(data.dim(axis) == tuples.dim(axis), "the batch axes differ: data is ", data, ", indices is ",
            tuples);
  }
  const int64_t length = tuples.dim(-1).pin();
  require(length <= data.rank() - batch_axes, "index tuples into ", data, " may have at most ",
          data.rank() - batch_axes, " entries, got ", tuples);
  Dims shape(tuples.shape().begin(), tuples.shape().end() - 1);
  const int64_t tuple_axes = std::ssize(shape) - batch_axes;
  shape.insert(shape.end(), data.shape().begin() + batch_axes + length, data.shape().end());
  Values indices;
  for (int64_t i = 0; i < length; ++i) {
    Value index = select(tuples, -1, i);
    while (index.rank() < std::ssize(shape)) index = unsqueeze(index, -1);
    indices.push_back(index);
  }
  // An empty tuple addresses everything.
  if (length == 0) indices.push_back(full(shape, 0, DType::Int64));
  const auto view = [=](Value x) {
    for (int64_t i = 0; i < length; ++i) x = move_axis(x, batch_axes, -1);
    for (int64_t i = 0; i < tuple_axes; ++i) x = unsqueeze(x, batch_axes);
    return spread(length == 0 ? unsqueeze(x, -1) : x, shape);
  };
  return {shape, view, indices};
}

Value read_at(const Addressing& at, Value data) { return gather(at.view(data), at.indices); }

Value write_at(const Addressing& at, Value data, Value updates, Reduction op = Reduction::Replace) {
  return scatter(data, at.view, at.indices, broadcast_to(updates, at.shape), op);
}

// The element that was there counts once. No sum may overflow where the mean itself does not.
Value scatter_mean(const Addressing& at, Value data, Value updates) {
  const DType dtype = data.dtype();
  require(is_float(dtype) || is_integer(dtype), "reduction 'mean' takes integers and floats, got ", data);
  const auto sum = [&](const std::function<Value(Value)>& term) {
    return write_at(at, term(data), term(updates), Reduction::Sum);
  };
  const Value count = sum([](Value x) { return full(x.shape(), 1, DType::Int64); });
  if (is_float(dtype)) {
    const auto mean = [&](double scale) {
      return sum([=](Value x) { return cast(x, DType::Float64) * scale; }) / cast(count, DType::Float64) /
             scale;
    };
    const Value plain = mean(1);
    return dtype == DType::Float64 ? where(less(abs(plain), INFINITY), plain, mean(0x1p-64))
                                   : cast(plain, dtype);
  }
  const auto divide_down = [&](Value total) { return (total - modulo(total, count)) / count; };
  if (size_of(dtype) < 8) return cast(divide_down(sum([](Value x) { return cast(x, DType::Int64); })), dtype);
  constexpr int64_t kHalf = int64_t{1} << 32;
  const Value high = sum([](Value x) { return cast(map(ScalarOp::ShiftRight, {x, 32}), DType::Int64); });
  const Value low = sum([](Value x) { return cast(x & (kHalf - 1), DType::Int64); });
  return cast(divide_down(high) * kHalf + divide_down(modulo(high, count) * kHalf + low), dtype);
}

Value scatter_with_reduction(const Node& node, const Addressing& at) {
  const Value data = node.input(0), updates = node.input(2);
  require(updates.shape() == at.shape, "updates must have shape ", at.shape, ", got ", updates);
  using enum Reduction;
  constexpr Reduction kReductions[] = {Replace, Sum, Product, Max, Min, Mean};
  Reduction op = kReductions[node.choice("reduction", {"none", "add", "mul", "max", "min", "mean"})];
  if (op == Mean) return scatter_mean(at, data, updates);
  require(
      op == Replace || is_real(data.dtype()) || (is_complex(data.dtype()) && (op == Sum || op == Product)),
      "reduction '", node.text("reduction", ""), "' is not defined on ", data);
  if (data.dtype() == DType::Bool) op = op == Sum ? Max : op == Product ? Min : op;
  return write_at(at, data, updates, op);
}

Addressing along_attribute_axis(const Node& node) {
  return along(node.input(0), node.input(1), node.input(0).axis(node.integer("axis", 0)));
}

Results gather_op(Node& node) { return take(node.input(0), node.input(1), node.integer("axis", 0)); }

Results gather_elements(Node& node) { return read_at(along_attribute_axis(node), node.input(0)); }

Results gather_nd(Node& node) {
  return read_at(by_tuples(node.input(0), node.input(1), node.integer("batch_dims", 0)), node.input(0));
}

Results scatter_elements(Node& node) { return scatter_with_reduction(node, along_attribute_axis(node)); }

Results scatter_nd(Node& node) {
  return scatter_with_reduction(node, by_tuples(node.input(0), node.input(1), 0));
}

// One number per row of a batch, lined up with `x`.
Value per_row(Value numbers, Value x, int batch_axis, std::string_view name) {
  require(numbers.rank() == 1 && numbers.dim(0) == x.dim(batch_axis), name, " must have shape [",
          x.dim(batch_axis), "], got ", numbers);
  return along_axis(numbers, batch_axis, x.rank());
}

Results tensor_scatter(Node& node) {
  const Value cache = node.input(0), update = node.input(1);
  const int axis = cache.axis(node.integer("axis", -2));
  require(axis != 0, "axis must not be the batch axis");
  const Dim capacity = cache.dim(axis);
  Dims expected = cache.shape();
  if (update.rank() == cache.rank()) expected[axis] = update.dim(axis);
  require(update.shape() == expected && expected[axis] <= capacity, "update must be shaped as ", cache,
          " and no longer along axis ", axis, ", got ", update);
  const bool circular = node.choice("mode", {"linear", "circular"}) == 1;
  Value position = along_axis(arange(update.dim(axis)), axis, cache.rank());
  if (node.optional_input(2)) {
    const Value first = per_row(node.input(2), cache, 0, "write_indices");
    // A negative index does not count from the end here, so it is moved out of range.
    position = circular ? modulo(modulo(first, capacity) + position, capacity)
                        : where(less(first, 0), first - capacity, first) + position;
  }
  return write_at(along(cache, broadcast_to(position, expected), axis), cache, update);
}

Results reverse_sequence(Node& node) {
  const Value x = node.input(0);
  const int64_t time = node.integer("time_axis", 0), batch = node.integer("batch_axis", 1);
  require(x.rank() >= 2, "the input must have at least 2 axes, got ", x);
  require((time == 0 && batch == 1) || (time == 1 && batch == 0),
          "time_axis and batch_axis must be 0 and 1 in either order, got ", time, " and ", batch);
  const Value length = per_row(node.input(1), x, batch, "sequence_lens");
  const Value step = along_axis(arange(x.dim(time)), time, x.rank());
  // A length that is negative or too long gives an index out of range.
  const Value source = where(less(step, length) | less(length, 0), length - 1 - step, step);
  return read_at(along(x, broadcast_to(source, x.shape()), time), x);
}

const Family kIndexingFamily("", {
                                     {"Gather", gather_op},
                                     {"GatherElements", gather_elements},
                                     {"GatherND", gather_nd},
                                     {"ReverseSequence", reverse_sequence},
                                     {"Scatter", scatter_elements},
                                     {"ScatterElements", scatter_elements},
                                     {"ScatterND", scatter_nd},
                                     {"TensorScatter", tensor_scatter},
                                 });

}  // namespace
}  // namespace sardonyx::ops
