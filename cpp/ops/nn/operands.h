// Shape checks whose messages name the operand, and small helpers that the network operators share.
#pragma once

#include "ops/elements.h"
#include "ops/node.h"

namespace sardonyx::ops {

// Each returns the value that it checked. An absent one passes.
Value with_rank(Value value, std::string_view name, int rank);
Value with_rank_at_least(Value value, std::string_view name, int rank);
Value with_shape(Value value, std::string_view name, const Dims& shape);
// It must broadcast to `shape` without enlarging it.
Value broadcastable(Value value, std::string_view name, const Dims& shape);
// A tensor with one element, of any rank, as a scalar.
Value single_element(Value value, std::string_view name);

// The most that a size, stride, pad or count among the attributes may be: the product of two fits an int64.
constexpr int64_t kMaxAttribute = (int64_t{1} << 31) - 1;
int64_t positive_integer(const Node& node, std::string_view name, std::optional<int64_t> fallback = {});
// A list of `count` numbers from `least` up, which are all `least` if it is missing.
Shape integer_list(const Node& node, std::string_view name, int count, int64_t least);

Axes axis_range(int64_t first, int64_t end);
Dims spatial_shape(Value x);  // of x[N, C, spatial...]
// Whether x[N, C, spatial...] is known to have its channels adjacent in memory, as Conv and Pool leave them.
inline bool is_channels_last(Value x) { return x.rank() > 2 && x.strides()[1].is(1) && !x.dim(1).is(1); }
Dims joined(Dims front, const Dims& back);
Value positions_along(Dim count, int64_t axis, int rank);  // 0 to count - 1, as [1, ..., count, ..., 1]
// y[N, C, ...], which is in its compute_type, plus the optional bias[C].
Value add_channel_bias(Value y, Value bias);

// Floats that hold whole numbers, clamped to the range of an integer type and cast to it.
Value clamp_to(Value whole, DType dtype);
// The same after rounding, ties to even. To any other dtype it is a plain cast.
Value saturate(Value x, DType dtype);
// For a function that is linear with real coefficients, keeps the dtype and the rank, and so may take the
// real and the imaginary parts of a complex x one after the other.
Value by_parts(Value x, const std::function<Value(Value)>& function);

inline Value shift_left(Value x, Term bits) { return map(ScalarOp::ShiftLeft, {x, bits}); }
inline Value shift_right(Value x, Term bits) { return map(ScalarOp::ShiftRight, {x, bits}); }
inline Value square(Value x) { return x * x; }

}  // namespace sardonyx::ops
