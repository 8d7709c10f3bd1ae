// Operators that make a tensor from attributes, a shape or a few numbers.
#include <cmath>

#include "ir/constant.h"
#include "ops/elements.h"
#include "ops/fractions.h"
#include "ops/node.h"

namespace sardonyx::ops {
namespace {

Results constant_op(Node& node) {
  Values forms;
  const auto offer = [&](Tensor tensor) { forms.push_back(constant(std::move(tensor))); };
  for (const char* name : {"value", "sparse_value"}) {
    if (node.has(name)) forms.push_back(constant(node.tensor(name)));
  }
  if (node.has("value_int")) forms.push_back(scalar(Dim(node.integer("value_int"))));
  if (node.has("value_float")) forms.push_back(scalar(node.real("value_float"), DType::Float32));
  if (node.has("value_string")) offer(Tensor::of_strings({}, {node.text("value_string")}));
  if (node.has("value_ints")) {
    const auto& numbers = node.integers("value_ints");
    offer(Tensor::of(DType::Int64, {std::ssize(numbers)}, numbers));
  }
  if (node.has("value_floats")) {
    const auto& numbers = node.reals("value_floats");
    offer(Tensor::of(DType::Float32, {std::ssize(numbers)},
                     std::vector<float>(numbers.begin(), numbers.end())));
  }
  if (node.has("value_strings")) {
    const auto& texts = node.texts("value_strings");
    offer(Tensor::of_strings({std::ssize(texts)}, texts));
  }
  require(forms.size() == 1, "expected exactly one value attribute, got ", forms.size());
  return forms[0];
}

Results constant_of_shape(Node& node) {
  const Dims shape = node.read_dims(node.input(0));
  for (const Dim extent : shape) require(extent >= 0, "extents must not be negative, got shape ", shape);
  if (!node.has("value")) return full(shape, 0, DType::Float32);
  return broadcast_to(only_element(constant(node.tensor("value")), "value"), shape);
}

Dim integer_range_length(Dim start, Dim limit, Dim delta) {
  require(delta != 0, "delta must not be 0");
  const bool rises = delta > 0;
  if (rises ? limit < start : start < limit) return 0;
  const Dim distance = rises ? limit - start : start - limit;
  const Dim stride = rises ? delta : -delta;
  if (distance >= 0 && distance <= kMaxElements && stride > 0 && stride <= kMaxElements) {
    return ceil_divide(distance, stride);
  }
  // A distance across most of int64 only fits without a sign.
  if (distance == 0) return 0;
  const Scalar last = cast(Scalar(distance - 1), DType::UInt64);
  return apply(ScalarOp::Divide, {last, cast(Scalar(stride), DType::UInt64)}).dim() + 1;
}

Dim real_range_length(const Node& node, Scalar start, Scalar limit, Scalar delta) {
  const auto real = [](Scalar number) { return scalar(cast(number, DType::Float64)); };
  const auto is_whole = [](Scalar number) {
    return holds(apply(ScalarOp::Equal, {apply(ScalarOp::Floor, {number}), number}));
  };
  Value steps = (real(limit) - real(start)) / real(delta);
  if (delta.dtype() == DType::Float32 && !(is_whole(start) && is_whole(limit) && is_whole(delta))) {
    // 0.3 / 0.1 is a little over 3 only because both were rounded to float32, and that adds no element.
    const auto intended = [](Scalar number) { return intended_fraction(number).quotient(); };
    steps = minimum(steps, (intended(limit) - intended(start)) / intended(delta));
  }
  require(holds(node.read(less(steps, kMaxElements) & greater(steps, -INFINITY))[0]),
          "(limit - start) / delta must be finite and below 2^48, got ", node.read(steps)[0].hint().real());
  return max(node.read_dim(ceil(steps)), 0);
}

Results range(Node& node) {
  const DType dtype = node.input(0).dtype();
  const DType stash = node.dtype("stash_type", DType::Float32);
  const DType wide = !is_float(dtype) ? DType::Int64 : size_of(dtype) < 4 ? stash : dtype;
  require(is_float(wide) == is_float(dtype), "stash_type must be a float type, got ", stash);
  const auto read = [&](int index, std::string_view name) {
    return cast(node.read(only_element(node.input(index), name))[0], wide);
  };
  const Scalar start = read(0, "start"), limit = read(1, "limit"), delta = read(2, "delta");
  if (is_float(dtype)) {
    return cast(cast(arange(real_range_length(node, start, limit, delta)), wide) * delta + start, dtype);
  }
  const Dim length = integer_range_length(start.dim(), limit.dim(), delta.dim());
  require(length >= 0, "a range may have at most 2^48 elements");
  Value result = arange(length);
  if (!delta.dim().is(1)) result = result * delta;
  if (!start.dim().is(0)) result = result + start;
  return cast(result, dtype);
}

// How far above the main diagonal each element of a matrix is.
Value diagonal_offsets(Value x) {
  const Dims matrix{x.dim(-2), x.dim(-1)};
  return iota(matrix, 1) - iota(matrix, 0);
}

Results eye_like(Node& node) {
  const Value x = node.input(0);
  require(x.rank() == 2, "the input must have 2 axes, got ", x);
  return cast(equal(diagonal_offsets(x), node.integer("k", 0)), node.dtype("dtype", x.dtype()));
}

Results trilu(Node& node) {
  const Value x = node.input(0);
  require(x.rank() >= 2, "the input must have at least 2 axes, got ", x);
  const Value k = node.optional_input(1) ? only_element(node.input(1), "k") : scalar(0, DType::Int64);
  const Value offsets = diagonal_offsets(x);
  const Value kept = node.flag("upper", true) ? greater_equal(offsets, k) : less_equal(offsets, k);
  return where(kept, x, 0);
}

Results one_hot(Node& node) {
  const Value values = node.input(2);
  require(values.rank() == 1 && values.dim(0) == 2, "values must be [off, on], got ", values);
  const Dim depth = node.read_dim(cast(node.input(1), DType::Int64));
  require(depth >= 0, "depth must not be negative, got ", depth);
  const int rank = node.input(0).rank() + 1;
  const int axis = normalize_axis(node.integer("axis", -1), rank);
  Value index = cast(node.input(0), DType::Int64);
  if (node.version() >= 11 && !is_unsigned_integer(node.input(0).dtype())) {
    index = where(less(index, 0), index + depth, index);
  }
  const Value hot = equal(unsqueeze(index, axis), along_axis(arange(depth), axis, rank));
  return where(hot, select(values, 0, 1), select(values, 0, 0));
}

const Family kGeneratorsFamily("", {
                                       {"Constant", constant_op},
                                       {"ConstantOfShape", constant_of_shape},
                                       {"EyeLike", eye_like},
                                       {"OneHot", one_hot, 0b011},
                                       {"Range", range, kAllInputs},
                                       {"Trilu", trilu},
                                   });

}  // namespace
}  // namespace sardonyx::ops
