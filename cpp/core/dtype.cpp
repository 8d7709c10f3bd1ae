#include "core/dtype.h"

#include <cfloat>

#include "core/error.h"

namespace sardonyx {
namespace {

using enum DType;

// In the order of DType.
constexpr DTypeInfo kTable[kDTypeCount] = {
    {"undefined", Category::None, 0, 0, Undefined},
    {"float32", Category::Float, 32, 4, Float32, FLT_MAX},
    {"uint8", Category::Unsigned, 8, 1, Int32},
    {"int8", Category::Signed, 8, 1, Int32},
    {"uint16", Category::Unsigned, 16, 2, Int32},
    {"int16", Category::Signed, 16, 2, Int32},
    {"int32", Category::Signed, 32, 4, Int32},
    {"int64", Category::Signed, 64, 8, Int64},
    {"string", Category::String, 0, 8, UInt64},
    {"bool", Category::Bool, 8, 1, Int32},
    {"float16", Category::Float, 16, 2, Float32, 65504},
    {"float64", Category::Float, 64, 8, Float64, DBL_MAX},
    {"uint32", Category::Unsigned, 32, 4, UInt32},
    {"uint64", Category::Unsigned, 64, 8, UInt64},
    {"complex64", Category::Complex, 64, 8, Float32},
    {"complex128", Category::Complex, 128, 16, Float64},
    {"bfloat16", Category::Float, 16, 2, Float32, 0x1.fep127},
    {"float8_e4m3fn", Category::Float, 8, 1, Float32, 448},
    {"float8_e4m3fnuz", Category::Float, 8, 1, Float32, 240},
    {"float8_e5m2", Category::Float, 8, 1, Float32, 57344},
    {"float8_e5m2fnuz", Category::Float, 8, 1, Float32, 57344},
    {"uint4", Category::Unsigned, 4, 1, Int32},
    {"int4", Category::Signed, 4, 1, Int32},
    {"float4_e2m1fn", Category::Float, 4, 1, Float32, 6},
    {"float8_e8m0fnu", Category::Float, 8, 1, Float32, 0x1p127},
    {"uint2", Category::Unsigned, 2, 1, Int32},
    {"int2", Category::Signed, 2, 1, Int32},
    {"float6_e2m3fn", Category::Float, 6, 1, Float32, 7.5},
    {"float6_e3m2fn", Category::Float, 6, 1, Float32, 28},
};

}  // namespace

const DTypeInfo& info(DType dtype) { return kTable[static_cast<int>(dtype)]; }

DType dtype_from_code(int64_t onnx_code) {
  require(onnx_code > 0 && onnx_code < kDTypeCount, "expected an ONNX element type from 1 to ",
          kDTypeCount - 1, ", got ", onnx_code);
  return static_cast<DType>(onnx_code);
}

DType dtype_from_name(std::string_view name) {
  for (int code = 1; code < kDTypeCount; ++code) {
    if (kTable[code].name == name) return static_cast<DType>(code);
  }
  fail(ErrorKind::Input, "expected the name of a dtype, such as 'float32', got '", name, "'");
}

std::string to_text(DType dtype) { return std::string(info(dtype).name); }

}  // namespace sardonyx
