// What the operators of ai.onnx.ml share: lists as tensors, rows of features, scores and labels.
#pragma once

#include "ops/node.h"

namespace sardonyx::ops::ml {

constexpr std::string_view kDomain = "ai.onnx.ml";
using Tensors = std::span<const Tensor>;

// A list of int64, float32 or string, or a tensor attribute with one axis: the name says which.
Tensor list_attribute(const Node& node, std::string_view name);
// The one of several spellings of a list that the node has.
Tensor one_list_of(const Node& node, std::initializer_list<std::string_view> names);
Value real_constant(const std::vector<double>& reals, DType dtype);

// The first input in the float type that holds it: float64 for itself, and else float32.
Value real_input(const Node& node);
// [N, F]. A single row may come without its axis.
Value as_rows(Value x);

// In the order of TreeEnsemble's codes.
enum class Transform : uint8_t { None, Softmax, Logistic, SoftmaxZero, Probit };
Transform post_transform(const Node& node);
Value transformed(Value scores, Transform transform);
// As the node's `post_transform` says, in float32.
Value final_scores(const Node& node, Value scores);

// A classifier's outputs: the label with the highest `ranking` in each row, and the final scores.
Results classified(const Node& node, const Tensor& labels, Value ranking, Value scores);

}  // namespace sardonyx::ops::ml
