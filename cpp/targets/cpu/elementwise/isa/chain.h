// Runs of cheap float32 functions, applied to a few vectors at a time while those stay in registers.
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
  Round,          // ignores a
  FromInteger,    // x holds an int32; ignores a
  ToInteger,      // as Cast to int32; ignores a
  ToLowBits,      // the same, for an x that is not 2^31 or more, and right only in the low 16 bits
  ToBFloat16,     // rounds, but stays a float32; ignores a
  ToFloat16,      // likewise, where ChainLoops::rounds_to_float16
};

struct ChainLoops {
  // As a TileLoop. The first argument is x, and then comes each link's operand.
  void (*run)(const Link* links, int count, const TileView* arguments, std::byte* result,
              int64_t result_pitch, int64_t rows, int64_t columns);
  bool rounds_to_float16;
};

}  // namespace sardonyx::cpu
