// The arithmetic of linear quantization, which operators of every domain share. A zero point may be absent.
#pragma once

#include "ir/zero_points.h"
#include "ops/nn/operands.h"

namespace sardonyx::ops {

// saturate(round(scaled) + zero_point), of a float that has been divided by its scale. Floats are not
// rounded.
Value quantize(Value scaled, Value zero_point, DType dtype, CastMode mode = {});
// (x - zero_point) * scale, in float32.
Value dequantize(Value x, Value scale, Value zero_point);

// Applies `function` to x and parameters that have one element for each `block` along the axis.
using Elementwise = std::function<Value(Value x, Value scale, Value zero_point)>;
Value in_blocks(Value x, Value scale, Value zero_point, int axis, int64_t block, const Elementwise& function);

struct Quantized {
  Value codes;
  Value scale;
  Value zero_point;
};
// To uint8, over the range of x widened to include 0.
Quantized quantize_dynamically(Value x);

// A parameter of the rows of `a`, or of the columns of `b`, shaped to broadcast with matmul(a, b).
Value row_parameter(Value parameter, std::string_view name, Value a, Value b);
Value column_parameter(Value parameter, std::string_view name, Value a, Value b);

// The last axis of x, read as a stream of bits, lowest first, in `count` fields of `to` bits rather than
// `from`. The dtype is unsigned, and wide enough for both.
Value regroup_bits(Value x, int from, int to, Dim count);

}  // namespace sardonyx::ops
