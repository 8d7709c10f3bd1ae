// One value of any real dtype, on the host: what shape formulas and program constants are made of.
#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/dtype.h"

namespace sardonyx {

// Floats of every width are held as a double; bool and integers as their value in 64 bits.
struct Number {
  DType dtype = DType::Int64;
  int64_t bits = 0;

  static Number of(int64_t value) { return {DType::Int64, value}; }
  static Number of(double value) { return {DType::Float64, std::bit_cast<int64_t>(value)}; }

  // The nearest double, whatever the dtype.
  double real() const {
    if (is_float(dtype)) return std::bit_cast<double>(bits);
    return dtype == DType::UInt64 ? static_cast<double>(static_cast<uint64_t>(bits))
                                  : static_cast<double>(bits);
  }
  bool operator==(const Number&) const = default;
};

Number load_number(DType dtype, const void* element);
void store_number(Number number, void* element);
Number convert(Number number, DType dtype, CastMode mode = {});  // as ONNX's Cast

int arity(ScalarOp op);
std::string_view name_of(ScalarOp op);
// Whether the function is defined on arguments of this dtype (Select: on its last two).
bool is_defined_on(ScalarOp op, DType dtype);
// Any function but Cast and the leaves.
Number evaluate(ScalarOp op, std::span<const Number> arguments);

}  // namespace sardonyx
