// Reductions, scans, selection, products and sliding windows.
#include <algorithm>

#include "ir/builder.h"
#include "ir/layout.h"
#include "ir/primitives.h"

namespace sardonyx::ir {
namespace {

DType accumulator_for(Value x) {
  require(x.kind() == ObjectKind::Tensor && is_real(x.dtype()), "expected real numbers, got ", x);
  return compute_type(x.dtype());
}

DType accumulator_for(Value a, Value b) {
  require(accumulator_for(a) == accumulator_for(b), "the factors must have one dtype, got ", a, " and ", b);
  return compute_type(a.dtype());
}

// Integer shape arithmetic, such as the product of a shape; absent if x is not known.
Value reduce_on_host(Reduction op, Value x, const Dims& kept) {
  if (!is_integer(x.dtype()) || op == Reduction::Mean) return {};
  const auto elements = known_elements(x);
  if (!elements || elements->empty()) return {};
  const ScalarOp combine = op == Reduction::Sum       ? ScalarOp::Add
                           : op == Reduction::Product ? ScalarOp::Multiply
                           : op == Reduction::Max     ? ScalarOp::Maximum
                                                      : ScalarOp::Minimum;
  const size_t length = elements->size() / product(kept).hint();
  std::vector<Scalar> results;
  for (size_t i = 0; i < elements->size(); ++i) {
    const Scalar element = cast((*elements)[i], compute_type(x.dtype()));
    if (i % length == 0) {
      results.push_back(element);
    } else {
      results.back() = ir::apply(combine, {results.back(), element});
    }
  }
  return from_scalars(compute_type(x.dtype()), hints(kept), std::move(results));
}

Value reduce_axes(Reduction op, Value x, const Axes& axes, bool keep_axes, bool last_of_ties) {
  const bool gives_position = op == Reduction::ArgMax || op == Reduction::ArgMin;
  const DType accumulator = accumulator_for(x);
  std::vector<int> reduced = normalize_axes(axes, x.rank());
  std::sort(reduced.begin(), reduced.end());
  Axes order = memory_order({x});
  std::stable_partition(order.begin(), order.end(), [&](int64_t axis) {
    return !std::binary_search(reduced.begin(), reduced.end(), axis);
  });
  const Value arranged = transpose(x, order);
  const Dims kept(arranged.shape().begin(), arranged.shape().end() - std::ssize(reduced));

  Value result = gives_position ? Value() : reduce_on_host(op, arranged, kept);
  if (!result) {
    auto primitive = std::make_shared<Reduce>();
    primitive->op = op;
    primitive->axes = static_cast<int>(reduced.size());
    primitive->last_of_ties = last_of_ties;
    result = Builder::current().emit(std::move(primitive), {arranged},
                                     gives_position ? DType::Int64 : accumulator, kept);
  }
  while (result.rank() < x.rank()) result = unsqueeze(result, -1);
  result = transpose(result, inverse(order));
  for (size_t i = reduced.size(); !keep_axes && i-- > 0;) result = squeeze(result, reduced[i]);
  return result;
}

// The channels-last shape of the result of sliding over x[N, C, spatial...].
Dims slid_shape(Value x, const Sliding& sliding, Dim channels) {
  const size_t spatial = x.rank() - 2;
  require(x.rank() >= 3 && sliding.strides.size() == spatial && sliding.dilations.size() == spatial &&
              sliding.pads_before.size() == spatial && sliding.positions.size() == spatial,
          "expected a batch axis, a channel axis and ", sliding.strides.size(), " spatial axes, got ", x);
  // Kernels multiply these by positions without checking.
  constexpr int64_t kLargestStep = INT32_MAX;
  Dims shape = {x.dim(0)};
  for (size_t axis = 0; axis < spatial; ++axis) {
    for (const int64_t step : {sliding.strides[axis], sliding.dilations[axis]}) {
      require(step >= 1 && step <= kLargestStep, "strides and dilations must be from 1 to 2^31 - 1, got ",
              sliding.strides, " and ", sliding.dilations);
    }
    const Dim pad = sliding.pads_before[axis];
    require(pad <= kLargestStep && pad >= -kLargestStep, "a pad of ", pad, " is too large");
    require(sliding.positions[axis] >= 0, "the window does not fit ", x);
    shape.push_back(sliding.positions[axis]);
  }
  shape.push_back(channels);
  return shape;
}

}  // namespace

Value reduce(Reduction op, Value x, const Axes& axes, bool keep_axes) {
  return axes.empty() ? cast(x, accumulator_for(x)) : reduce_axes(op, x, axes, keep_axes, false);
}

Value arg_reduce(Reduction op, Value x, int64_t axis, bool keep_axis, bool last_of_ties) {
  require(x.dim(axis) > 0, "axis ", axis, " of ", x, " has no element to choose");
  return reduce_axes(op, x, {axis}, keep_axis, last_of_ties);
}

Value prefix(Reduction op, Value x, int64_t axis, bool exclusive) {
  auto primitive = std::make_shared<Prefix>();
  primitive->op = op;
  primitive->exclusive = exclusive;
  const DType accumulator = accumulator_for(x);
  const Axes order = memory_order({x});
  const int64_t place = inverse(order)[x.axis(axis)];
  const Value arranged = transpose(x, order);
  const Value result = Builder::current().result(accumulator, arranged.shape());
  Builder::current().emit({.primitive = std::move(primitive),
                           .inputs = {move_axis(arranged, place, -1)},
                           .outputs = {move_axis(result, place, -1)}});
  return transpose(result, inverse(order));
}

std::pair<Value, Value> top_k(Value x, int64_t axis, Dim k, bool largest) {
  accumulator_for(x);
  require(k >= 0 && k <= x.dim(axis), "k must be from 0 to ", x.dim(axis), " for axis ", axis, " of ", x,
          ", got ", k);
  auto primitive = std::make_shared<TopK>();
  primitive->largest = largest;
  const Value rows = move_axis(x, axis, -1);
  Dims shape = rows.shape();
  shape.back() = k;
  Builder& builder = Builder::current();
  const Values outputs = {builder.result(x.dtype(), shape), builder.result(DType::Int64, shape)};
  builder.emit({.primitive = std::move(primitive), .inputs = {rows}, .outputs = outputs});
  return {move_axis(outputs[0], -1, axis), move_axis(outputs[1], -1, axis)};
}

Value matmul(Value a, Value b) {
  require(a.rank() > 0 && b.rank() > 0, "the factors must not be scalars: A is ", a, ", B is ", b);
  require(a.dim(-1) == b.dim(b.rank() == 1 ? 0 : -2), "inner sizes differ: A is ", a, ", B is ", b);
  if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, 1)), -1);
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, 0), b), -2);

  const Dims batch =
      broadcast_shapes({a.shape().begin(), a.shape().end() - 2}, {b.shape().begin(), b.shape().end() - 2});
  const auto batched = [&](Dim rows, Dim columns) {
    Dims shape = batch;
    shape.insert(shape.end(), {rows, columns});
    return shape;
  };
  const Dim inner = b.dim(-2).is_static() ? b.dim(-2) : a.dim(-1);
  return Builder::current().emit(
      std::make_shared<MatMul>(),
      {broadcast_to(a, batched(a.dim(-2), inner)), broadcast_to(b, batched(inner, b.dim(-1)))},
      accumulator_for(a, b), batched(a.dim(-2), b.dim(-1)));
}

Value conv(Value x, Value weights, const Sliding& sliding, int64_t groups, int padding) {
  require(weights.rank() == x.rank(), "the weights must have the input's rank: X is ", x, ", W is ", weights);
  Dims shape = slid_shape(x, sliding, weights.dim(0));
  require(groups >= 1 && groups <= kMaxElements && weights.dim(0) % groups == 0 && x.dim(1) % groups == 0 &&
              x.dim(1) / groups == weights.dim(1),
          "channels do not fit ", groups, " group(s): X is ", x, ", W is ", weights);
  auto primitive = std::make_shared<Conv>();
  primitive->strides = sliding.strides;
  primitive->dilations = sliding.dilations;
  primitive->groups = groups;
  primitive->padding = padding;
  return move_axis(
      Builder::current().emit(std::move(primitive), {move_axis(x, 1, -1), move_axis(weights, 1, -1)},
                              accumulator_for(x, weights), std::move(shape), sliding.pads_before),
      -1, 1);
}

Value pool(Reduction op, Value x, const Shape& kernel, const Sliding& sliding) {
  Dims shape = slid_shape(x, sliding, x.dim(1));
  const auto is_valid = [](int64_t extent) { return extent >= 1 && extent <= INT32_MAX; };
  require(kernel.size() == sliding.strides.size() && std::all_of(kernel.begin(), kernel.end(), is_valid),
          "the kernel must have a positive extent for each spatial axis of ", x, ", got ", kernel);
  // Wide planes are pooled as they lie, each as an image of one channel.
  constexpr int64_t kWidePlane = 16;
  if (Builder::current().follows_layout() && is_dense(x) && x.dim(1) > 1 && x.dim(-1) >= kWidePlane) {
    const Value planes = pool(op, unsqueeze(flatten(x, 0, 1), 1), kernel, sliding);
    return unflatten(squeeze(planes, 1), 0, {x.dim(0), x.dim(1)});
  }
  auto primitive = std::make_shared<Pool>();
  primitive->op = op;
  primitive->kernel = kernel;
  primitive->strides = sliding.strides;
  primitive->dilations = sliding.dilations;
  const DType accumulator = accumulator_for(x);
  return move_axis(Builder::current().emit(std::move(primitive), {move_axis(x, 1, -1)},
                                           op == Reduction::ArgMax ? DType::Int64 : accumulator,
                                           std::move(shape), sliding.pads_before),
                   -1, 1);
}

}  // namespace sardonyx::ir
