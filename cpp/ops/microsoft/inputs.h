// ONNX Runtime's own operators have no schema in onnx, so their lowerings check dtypes themselves.
#pragma once

#include "ops/nn/operands.h"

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

inline void refuse_if(bool used, std::string_view feature) {
  if (used) fail(ErrorKind::Unsupported, feature, " is not supported");
}

}  // namespace sardonyx::ops
