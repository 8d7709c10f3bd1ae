#include "ops/ml/common.h"

#include <cmath>
#include <numbers>

#include "ir/constant.h"
#include "ir/fused/rows.h"

namespace sardonyx::ops::ml {
namespace {

// Softmax in which a score of zero means that the class is absent.
Value softmax_of_nonzero(Value scores) {
  const Value absent = less_equal(abs(scores), 1e-7);
  const Value largest = reduce(Reduction::Max, where(absent, -INFINITY, scores), {-1}, true);
  const Value weights = where(absent, 0, exp(scores - largest));
  const Value total = reduce(Reduction::Sum, weights, {-1}, true);
  return where(equal(total, 0), 0.5, weights / total);
}

// The spec gives no formula. ONNX's evaluator and ONNX Runtime both use Winitzki's approximation of the
// inverse error function, which is within 0.2% of it.
Value probit(Value chance) {
  constexpr double kShape = 0.147;
  const Value x = 2 * chance - 1, logarithm = log((1 - x) * (1 + x));
  const Value middle = 2 / (std::numbers::pi * kShape) + logarithm / 2;
  return map(ScalarOp::Sign, {x}) * sqrt(2 * maximum(sqrt(middle * middle - logarithm / kShape) - middle, 0));
}

Tensor float_list(const std::vector<double>& reals) {
  return Tensor::of(DType::Float32, {std::ssize(reals)}, std::vector<float>(reals.begin(), reals.end()));
}

}  // namespace

Tensor list_attribute(const Node& node, std::string_view name) {
  if (name.ends_with("_tensor")) {
    Tensor tensor = node.tensor(name)->tensor();
    require(tensor.rank() == 1, name, " must have one axis, got ", tensor);
    return tensor;
  }
  if (name.find("string") != std::string_view::npos) {
    return Tensor::of_strings({std::ssize(node.texts(name))}, node.texts(name));
  }
  if (name.ends_with("_floats")) return float_list(node.reals(name));
  return Tensor::of(DType::Int64, {std::ssize(node.integers(name))}, node.integers(name));
}

Tensor one_list_of(const Node& node, std::initializer_list<std::string_view> names) {
  Tensor found;
  for (const std::string_view name : names) {
    if (!node.has(name)) continue;
    Tensor list = list_attribute(node, name);
    if (found.buffer && list.size() == 0) continue;
    require(!found.buffer || found.size() == 0, "expected only one of the attributes ", std::vector(names));
    found = std::move(list);
  }
  require(found.buffer != nullptr, "expected one of the attributes ", std::vector(names));
  return found;
}

Value real_constant(const std::vector<double>& reals, DType dtype) {
  return constant(dtype == DType::Float64 ? Tensor::of(dtype, {std::ssize(reals)}, reals)
                                          : float_list(reals));
}

Value real_input(const Node& node) {
  const Value x = node.input(0);
  return x.dtype() == DType::Float64 ? x : cast(x, DType::Float32);
}

Value as_rows(Value x) {
  require(x.rank() == 1 || x.rank() == 2, "the input must be [N, F] or [F], got ", x);
  return x.rank() == 1 ? unsqueeze(x, 0) : x;
}

Transform post_transform(const Node& node) {
  return static_cast<Transform>(
      node.choice("post_transform", {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"}));
}

Value transformed(Value scores, Transform transform) {
  switch (transform) {
    case Transform::Softmax: return softmax(scores, -1);
    case Transform::Logistic: return sigmoid(scores);
    case Transform::SoftmaxZero: return softmax_of_nonzero(scores);
    case Transform::Probit: return probit(scores);
    default: return scores;
  }
}

Value final_scores(const Node& node, Value scores) {
  return cast(transformed(scores, post_transform(node)), DType::Float32);
}

Results classified(const Node& node, const Tensor& labels, Value ranking, Value scores) {
  require(labels.size() > 0 && ranking.dim(1) == labels.size(), "expected a label for each of ",
          ranking.dim(1), " classes, got ", labels.size());
  return {take(constant(labels), arg_reduce(Reduction::ArgMax, ranking, 1), 0), final_scores(node, scores)};
}

}  // namespace sardonyx::ops::ml
