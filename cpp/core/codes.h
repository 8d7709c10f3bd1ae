// The enumerations that kernels share with the engine. No includes: CUDA kernels compile this too.
#pragma once

namespace sardonyx {

// The values are those of ONNX's TensorProto.DataType.
enum class DType : unsigned char {
  Undefined = 0,
  Float32 = 1,
  UInt8 = 2,
  Int8 = 3,
  UInt16 = 4,
  Int16 = 5,
  Int32 = 6,
  Int64 = 7,
  String = 8,
  Bool = 9,
  Float16 = 10,
  Float64 = 11,
  UInt32 = 12,
  UInt64 = 13,
  Complex64 = 14,
  Complex128 = 15,
  BFloat16 = 16,
  Float8E4M3FN = 17,
  Float8E4M3FNUZ = 18,
  Float8E5M2 = 19,
  Float8E5M2FNUZ = 20,
  UInt4 = 21,
  Int4 = 22,
  Float4E2M1 = 23,
  Float8E8M0 = 24,
  UInt2 = 25,
  Int2 = 26,
  Float6E2M3 = 27,
  Float6E3M2 = 28,
};
constexpr int kDTypeCount = 29;

// How a cast to float8_e8m0 picks a power of two.
enum class RoundMode : unsigned char { Up, Down, Nearest };

// The attributes of ONNX's Cast. They matter only when the result is an 8-bit float.
struct CastMode {
  bool saturate = true;
  RoundMode round = RoundMode::Up;
};

// The scalar functions that Map programs and shape formulas are made of. Arguments share one dtype, which
// is also the result's, unless noted. A narrow result is computed in compute_type and rounded (or wrapped).
enum class ScalarOp : unsigned char {
  // Leaves of a program.
  Load,
  Constant,
  Accumulator,
  // One argument.
  Cast,  // any dtype but complex and string to any other
  Negate,
  Abs,
  Sign,  // NaN stays NaN
  Not,   // logical on bool, bitwise on integers
  Floor,
  Ceil,
  Round,  // ties to even
  Truncate,
  Sqrt,
  Exp,
  Expm1,
  Log,
  Log1p,
  Sin,
  Cos,
  Tan,
  Asin,
  Acos,
  Atan,
  Sinh,
  Cosh,
  Tanh,
  Asinh,
  Acosh,
  Atanh,
  Erf,
  Denominator,  // of the first convergent of x that is the same float32; 0 if that is far off
  Sigmoid,
  Gelu,  // x/2 * (1 + erf(x / sqrt 2))
  // Two arguments. Integers wrap, and dividing one by zero gives 0.
  Add,
  Subtract,
  Multiply,
  Divide,     // integers truncate
  Remainder,  // with the sign of the dividend, as C's fmod
  Modulo,     // with the sign of the divisor, as Python's %
  Power,      // exact on integers; a negative exponent truncates 1 / x^n
  Minimum,    // NaN wins
  Maximum,    // NaN wins
  And,
  Or,
  Xor,
  ShiftLeft,   // a count that is negative or at least the width shifts every bit out
  ShiftRight,  // the same; arithmetic on signed types
  Equal,       // gives bool; also takes strings
  Less,        // gives bool
  LessEqual,   // gives bool
  Random,      // uint64 key, uint64 counter: 64 well-mixed bits
  // Three arguments.
  Select,  // bool, then two of any dtype but complex
};

}  // namespace sardonyx
