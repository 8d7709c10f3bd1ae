// Turns a dtype that is known at run time into a template argument.
#pragma once

#include "core/dtype.h"
#include "core/error.h"

namespace sardonyx {

// Calls function.operator()<D>() for a real dtype: dispatch_real(dtype, [&]<DType D>() { ... }).
template <class Function>
decltype(auto) dispatch_real(DType dtype, Function&& function) {
  using enum DType;
  switch (dtype) {
    case Bool: return function.template operator()<Bool>();
    case Int2: return function.template operator()<Int2>();
    case UInt2: return function.template operator()<UInt2>();
    case Int4: return function.template operator()<Int4>();
    case UInt4: return function.template operator()<UInt4>();
    case Int8: return function.template operator()<Int8>();
    case UInt8: return function.template operator()<UInt8>();
    case Int16: return function.template operator()<Int16>();
    case UInt16: return function.template operator()<UInt16>();
    case Int32: return function.template operator()<Int32>();
    case UInt32: return function.template operator()<UInt32>();
    case Int64: return function.template operator()<Int64>();
    case UInt64: return function.template operator()<UInt64>();
    case Float4E2M1: return function.template operator()<Float4E2M1>();
    case Float6E2M3: return function.template operator()<Float6E2M3>();
    case Float6E3M2: return function.template operator()<Float6E3M2>();
    case Float8E4M3FN: return function.template operator()<Float8E4M3FN>();
    case Float8E4M3FNUZ: return function.template operator()<Float8E4M3FNUZ>();
    case Float8E5M2: return function.template operator()<Float8E5M2>();
    case Float8E5M2FNUZ: return function.template operator()<Float8E5M2FNUZ>();
    case Float8E8M0: return function.template operator()<Float8E8M0>();
    case Float16: return function.template operator()<Float16>();
    case BFloat16: return function.template operator()<BFloat16>();
    case Float32: return function.template operator()<Float32>();
    case Float64: return function.template operator()<Float64>();
    default: fail(ErrorKind::Model, "expected a bool, an integer or a float, got ", dtype);
  }
}

}  // namespace sardonyx
