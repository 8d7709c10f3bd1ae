// The dtype table: everything that the engine knows about an element type, short of its bit format.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/codes.h"

namespace sardonyx {

enum class Category : uint8_t { None, Bool, Signed, Unsigned, Float, Complex, String };

struct DTypeInfo {
  std::string_view name;
  Category category;
  int bits;  // in an ONNX file, where sub-byte types are packed
  // In a Tensor. A sub-byte element is the low bits of a byte whose other bits are written as zero and
  // ignored when read. A string is a 64-bit handle.
  int bytes;
  DType compute;   // what kernels widen it to: a 32- or 64-bit float or integer
  double largest;  // the largest finite value of a float type
};

const DTypeInfo& info(DType dtype);
DType dtype_from_code(int64_t onnx_code);  // ModelError for a code that names no dtype
DType dtype_from_name(std::string_view name);
std::string to_text(DType dtype);

inline int size_of(DType dtype) { return info(dtype).bytes; }
inline DType compute_type(DType dtype) { return info(dtype).compute; }
inline bool is_float(DType dtype) { return info(dtype).category == Category::Float; }
inline bool is_signed_integer(DType dtype) { return info(dtype).category == Category::Signed; }
inline bool is_unsigned_integer(DType dtype) { return info(dtype).category == Category::Unsigned; }
inline bool is_integer(DType dtype) { return is_signed_integer(dtype) || is_unsigned_integer(dtype); }
inline bool is_complex(DType dtype) { return info(dtype).category == Category::Complex; }
// A single real number: bool, an integer or a float.
inline bool is_real(DType dtype) { return dtype == DType::Bool || is_integer(dtype) || is_float(dtype); }

}  // namespace sardonyx
