// ONNX Runtime's own operators have no schema in onnx, so their lowerings check dtypes themselves.
#pragma once

#include "ops/nn/operands.h"
#include "ops/vendor.h"

namespace sardonyx::ops {

constexpr std::string_view kMicrosoft = "com.microsoft";

// Each returns the value that it checked. An absent one passes.
inline Value floats(Value value, std::string_view name) {
  require(!value || (is_float(value.dtype()) && size_of(value.dtype()) > 1), name,
          " must be floating-point, got ", value);
  return value;
}
inline Value bytes(Value value, std::string_view name) {
  require(!value || value.dtype() == DType::Int8 || value.dtype() == DType::UInt8, name,
          " must be int8 or uint8, got ", value);
  return value;
}
inline Value indices(Value value, std::string_view name) {
  require(!value || value.dtype() == DType::Int32 || value.dtype() == DType::Int64, name,
          " must be int32 or int64, got ", value);
  return value;
}

// y, which is in its compute_type, plus an optional bias along its last axis.
inline Value plus_bias(Value y, Value bias) {
  return bias ? y + cast(with_shape(floats(bias, "the bias"), "the bias", {y.dim(-1)}), y.dtype()) : y;
}

inline Value numbers(Value value, std::string_view name) {
  require(!value || is_real(value.dtype()), name, " must be numbers, got ", value);
  return value;
}

// An input of floats, in its compute_type or in another.
inline Value wide_input(const Node& node, int index, std::string_view name, DType dtype = DType::Undefined) {
  const Value x = floats(node.input(index), name);
  return dtype == DType::Undefined ? widen(x) : cast(x, dtype);
}

// Older exporters flatten their parameters.
inline Value shaped(Value value, std::string_view name, const Dims& shape) {
  require(value.size() == product(shape), name, " must have shape ", shape, ", got ", value);
  return reshape(value, shape);
}

inline Value silu(Value x) { return x * sigmoid(x); }

inline AttributeSchemas window_attributes() {
  return {{"auto_pad", "NOTSET"}, {"kernel_shape", kInts}, {"pads", kInts}, {"strides", kInts}};
}
inline AttributeSchemas convolution_attributes() {
  return window_attributes() + AttributeSchemas{{"dilations", kInts}, {"group", 1}};
}
inline AttributeSchemas product_attributes() { return {{"alpha", 1.0}, {"transA", 0}, {"transB", 0}}; }

}  // namespace sardonyx::ops
