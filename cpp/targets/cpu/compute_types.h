// Turns one of the six compute types into a template argument. Every instruction set's build may use this.
#pragma once

#include <cstdint>

#include "core/codes.h"

namespace sardonyx::cpu {

// with_compute_type(dtype, [&]<class T>() { ... })
template <class Function>
static inline decltype(auto) with_compute_type(DType compute, Function&& function) {
  switch (compute) {
    case DType::Float32: return function.template operator()<float>();
    case DType::Float64: return function.template operator()<double>();
    case DType::Int32: return function.template operator()<int32_t>();
    case DType::UInt32: return function.template operator()<uint32_t>();
    case DType::Int64: return function.template operator()<int64_t>();
    default: return function.template operator()<uint64_t>();
  }
}

}  // namespace sardonyx::cpu
