// Joining and cutting whole tensors, for the steps that run between plans.
#pragma once

#include "ops/node.h"

namespace sardonyx::ops {

// Views.
Tensor with_axis(Tensor tensor, int axis);
Tensor element_along(const Tensor& tensor, int axis, int64_t position);  // drops the axis

Tensor zeroed(Run& run, DType dtype, const Shape& shape);
// Joins at least one tensor along an axis that they have, or else along a new one.
Tensor joined(Run& run, std::span<const Object> parts, int64_t axis, bool new_axis);
// The elements of an integer or bool tensor.
std::vector<int64_t> integers_of(Run& run, const Object& tensor);
int64_t integer_of(Run& run, const Object& tensor, std::string_view name);

}  // namespace sardonyx::ops
