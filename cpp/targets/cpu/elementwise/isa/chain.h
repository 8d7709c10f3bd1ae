// Runs of float32 functions, applied to a few vectors at a time while those stay in registers.
#pragma once

#include "targets/cpu/elementwise/isa/elementwise.h"

namespace sardonyx::cpu {

// What happens to the running value x, given an operand a. Each rounds as its ScalarOp does.
enum class Link : uint8_t {
  Add,
  Multiply,
  Subtract,
  SubtractFrom,  // a - x
  Divide,
  SubtractIntegers,  // both hold an int32
  Minimum,
  Maximum,
  AtMost,         // Minimum, where a is not NaN
  AtLeast,        // Maximum, likewise
  ScaleNegative,  // x < 0 ? x * a : x
  // The rest ignore a.
  Round,
  Sigmoid,
  FromInteger,  // x holds an int32
  ToInteger,    // as Cast to int32
  ToLowBits,    // the same, for an x that is not 2^31 or more, and right only in the low 16 bits
  ToBFloat16,   // rounds, but stays a float32
  ToFloat16,    // likewise, where ChainLoops::has_float16
};

// A code is clamp(round(x / divisor), least, most) + zero_point, modulo 256.
struct Quantizer {
  float divisor = 0, reciprocal = 0;
  int least = 0, most = 0, zero_point = 0;
  int nan_code = 0;
};

struct Dequantizer {
  float zero_point = 0, scale = 0;
};

struct ChainForm {
  static constexpr int kMaxLinks = 11;
  static constexpr int kBlock = 8;  // vectors that take each link together, along a row or down the rows

  int count = 0;
  Link links[kMaxLinks] = {};
  // Where an argument or the result is narrower than 32 bits in memory, its dtype: a byte or a 16-bit float.
  DType narrow[1 + kMaxLinks] = {};
  DType narrow_result = DType::Undefined;
};

// Where they have a scale or a divisor, bytes stand for floats. Otherwise they are int32s.
struct Chain : ChainForm {
  Dequantizer dequantizers[1 + kMaxLinks] = {};
  Quantizer quantizer;
};

// As a TileLoop. The first argument is x, and then comes each link's operand.
using ChainLoop = void (*)(const Chain&, const TileView* arguments, std::byte* result, int64_t result_pitch,
                           int64_t rows, int64_t columns);

struct ChainLoops {
  ChainLoop (*find)(const Chain&);
  bool has_float16;
};

}  // namespace sardonyx::cpu
