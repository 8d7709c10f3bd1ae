// The definition of every ScalarOp on the six compute types: float, double, and 32- and 64-bit integers.
//
// CUDA kernels and every instruction set's build compile this file, so it needs no standard header and every
// function is static. A narrow result is what narrow_element makes of these. Cast is in formats.h, and Select
// and the logical Not of a bool (`x ^ 1`) are left to the caller.
#pragma once

#include "core/formats.h"

#ifdef __CUDACC_RTC__
#define SARDONYX_MATH(name, ...) (sizeof(T) == 4 ? T(name##f(__VA_ARGS__)) : T(name(__VA_ARGS__)))
#else
#define SARDONYX_MATH(name, ...) \
  (sizeof(T) == 4 ? T(__builtin_##name##f(__VA_ARGS__)) : T(__builtin_##name(__VA_ARGS__)))
#endif

namespace sardonyx::scalar_functions {

template <class T>
constexpr bool kIsFloat = T(1) / 2 != 0;
template <class T>
constexpr bool kIsSigned = T(-1) < T(0);

// Integer arithmetic is done without a sign, where it wraps.
template <class T>
static inline auto wrapping(T x) {
  if constexpr (kIsFloat<T>) {
    return x;
  } else if constexpr (sizeof(T) == 4) {
    return static_cast<unsigned>(x);
  } else {
    return static_cast<formats::UInt64>(x);
  }
}

template <class T>
static inline bool is_negative([[maybe_unused]] T x) {
  if constexpr (kIsSigned<T>) return x < 0;
  return false;
}

template <class T>
static inline bool is_nan(T x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

// Dividing the lowest integer by -1 raises a signal, as dividing by 0 does.
template <class T>
static inline bool is_minus_one(T x) {
  return kIsSigned<T> && x == T(-1);
}

template <class T>
static inline T divide(T a, T b) {
  if constexpr (!kIsFloat<T>) {
    if (b == 0) return 0;
    if (is_minus_one(b)) return T(0 - wrapping(a));
  }
  return a / b;
}

template <class T>
static inline T truncated_remainder(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return SARDONYX_MATH(fmod, a, b);
  } else {
    return b == 0 || is_minus_one(b) ? 0 : a % b;
  }
}

template <class T>
static inline T modulo(T a, T b) {
  const T rest = truncated_remainder(a, b);
  if constexpr (kIsFloat<T>) {
    if (rest == 0) return SARDONYX_MATH(copysign, T(0), b);
  }
  return rest != 0 && is_negative(rest) != is_negative(b) ? rest + b : rest;
}

template <class T>
static inline T power(T base, T exponent) {
  if constexpr (kIsFloat<T>) {
    return SARDONYX_MATH(pow, base, exponent);
  } else {
    if (is_negative(exponent) && base != 1 && !is_minus_one(base)) return 0;
    auto result = wrapping(T(1));
    auto square = wrapping(base);
    for (auto bits = wrapping(exponent); bits != 0; bits >>= 1, square *= square) {
      if (bits & 1) result *= square;
    }
    return T(result);
  }
}

template <class T>
static inline T sigmoid(T x) {
  const T small = SARDONYX_MATH(exp, x < 0 ? x : -x);
  return (x < 0 ? small : T(1)) / (1 + small);
}

// Through erfc, because 1 + erf cancels below zero.
template <class T>
static inline T gelu(T x) {
  return x * (T(0.5) * SARDONYX_MATH(erfc, x * T(-0.70710678118654752440)));
}

// By Euclid's algorithm, whose remainders are exact in a double.
template <class T>
static inline T denominator(T x) {
  // Denominators grow at least as the Fibonacci numbers do, so this reaches all those up to 2,584. Much
  // further, float32 no longer tells one fraction from the next.
  constexpr int kMostTerms = 18;
  T dividend = x, divisor = 1, above = 1, below = 0, last_above = 0, last_below = 1;
  const auto advance = [](T& last, T& now, T factor) {
    const T next = factor * now + last;
    last = now;
    now = next;
  };
  for (int step = 0; step < kMostTerms; ++step) {
    const T term = SARDONYX_MATH(floor, dividend / divisor);
    advance(dividend, divisor, -term);
    advance(last_above, above, term);
    advance(last_below, below, term);
    if (static_cast<float>(above / below) == static_cast<float>(x)) return below;
  }
  return 0;
}

// SplitMix64's finaliser: a bijection in which each input bit moves about half of the output bits.
static inline formats::UInt64 mix(formats::UInt64 x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

// The key goes in twice, so that one key's sequence is not a shifted copy of another's.
static inline formats::UInt64 random_bits(formats::UInt64 key, formats::UInt64 counter) {
  constexpr formats::UInt64 kGolden = 0x9e3779b97f4a7c15ull;
  // The two terms cancel where they are equal, which is at the counter 2^64 - 1.
  return mix(mix((counter + 1) * kGolden + key) ^ mix(key));
}

}  // namespace sardonyx::scalar_functions

namespace sardonyx {

// Whether apply_scalar<op> exists for a compute type that is, or is not, a float.
static constexpr bool has_scalar_function(ScalarOp op, bool is_float) {
  if (op <= ScalarOp::Cast || op == ScalarOp::Select) return false;
  if (op >= ScalarOp::Sqrt && op <= ScalarOp::Gelu) return is_float;
  const bool on_bits =
      op == ScalarOp::Not || op == ScalarOp::Random || (op >= ScalarOp::And && op <= ScalarOp::ShiftRight);
  return !(on_bits && is_float);
}

template <ScalarOp op, class T>
static inline T apply_scalar(T x) {
  using namespace scalar_functions;
  using Op = ScalarOp;
  static_assert(op < Op::Add && has_scalar_function(op, kIsFloat<T>));
  if constexpr (op == Op::Negate) return T(-wrapping(x));
  if constexpr (op == Op::Sign) return x > 0 ? T(1) : is_negative(x) ? T(-1) : x == 0 ? T(0) : x;
  if constexpr (kIsFloat<T>) {
    if constexpr (op == Op::Abs) return SARDONYX_MATH(copysign, x, T(1));
    if constexpr (op == Op::Floor) return SARDONYX_MATH(floor, x);
    if constexpr (op == Op::Ceil) return SARDONYX_MATH(ceil, x);
    if constexpr (op == Op::Round) return SARDONYX_MATH(rint, x);
    if constexpr (op == Op::Truncate) return SARDONYX_MATH(trunc, x);
    if constexpr (op == Op::Sqrt) return SARDONYX_MATH(sqrt, x);
    if constexpr (op == Op::Exp) return SARDONYX_MATH(exp, x);
    if constexpr (op == Op::Expm1) return SARDONYX_MATH(expm1, x);
    if constexpr (op == Op::Log) return SARDONYX_MATH(log, x);
    if constexpr (op == Op::Log1p) return SARDONYX_MATH(log1p, x);
    if constexpr (op == Op::Sin) return SARDONYX_MATH(sin, x);
    if constexpr (op == Op::Cos) return SARDONYX_MATH(cos, x);
    if constexpr (op == Op::Tan) return SARDONYX_MATH(tan, x);
    if constexpr (op == Op::Asin) return SARDONYX_MATH(asin, x);
    if constexpr (op == Op::Acos) return SARDONYX_MATH(acos, x);
    if constexpr (op == Op::Atan) return SARDONYX_MATH(atan, x);
    if constexpr (op == Op::Sinh) return SARDONYX_MATH(sinh, x);
    if constexpr (op == Op::Cosh) return SARDONYX_MATH(cosh, x);
    if constexpr (op == Op::Tanh) return SARDONYX_MATH(tanh, x);
    if constexpr (op == Op::Asinh) return SARDONYX_MATH(asinh, x);
    if constexpr (op == Op::Acosh) return SARDONYX_MATH(acosh, x);
    if constexpr (op == Op::Atanh) return SARDONYX_MATH(atanh, x);
    if constexpr (op == Op::Erf) return SARDONYX_MATH(erf, x);
    if constexpr (op == Op::Denominator) return T(denominator<double>(x));
    if constexpr (op == Op::Sigmoid) return sigmoid(x);
    if constexpr (op == Op::Gelu) return gelu(x);
  } else {
    if constexpr (op == Op::Abs) return is_negative(x) ? T(-wrapping(x)) : x;
    if constexpr (op == Op::Not) return ~x;
    if constexpr (op >= Op::Floor) return x;
  }
}

// Comparisons give 0 or 1 as an int. Minimum and Maximum give `a` when the two are equal, as 0 and -0 are.
template <ScalarOp op, class T>
static inline auto apply_scalar(T a, T b) {
  using namespace scalar_functions;
  using Op = ScalarOp;
  static_assert(op >= Op::Add && has_scalar_function(op, kIsFloat<T>));
  if constexpr (op == Op::Add) return T(wrapping(a) + wrapping(b));
  if constexpr (op == Op::Subtract) return T(wrapping(a) - wrapping(b));
  if constexpr (op == Op::Multiply) return T(wrapping(a) * wrapping(b));
  if constexpr (op == Op::Divide) return divide(a, b);
  if constexpr (op == Op::Remainder) return truncated_remainder(a, b);
  if constexpr (op == Op::Modulo) return modulo(a, b);
  if constexpr (op == Op::Power) return power(a, b);
  if constexpr (op == Op::Minimum) return b < a || is_nan(b) ? b : a;
  if constexpr (op == Op::Maximum) return b > a || is_nan(b) ? b : a;
  if constexpr (op == Op::And) return a & b;
  if constexpr (op == Op::Or) return a | b;
  if constexpr (op == Op::Xor) return a ^ b;
  if constexpr (op == Op::ShiftLeft) return wrapping(b) < 8 * sizeof(T) ? T(wrapping(a) << b) : T(0);
  if constexpr (op == Op::ShiftRight) {
    return wrapping(b) < 8 * sizeof(T) ? T(a >> b) : is_negative(a) ? T(-1) : T(0);
  }
  if constexpr (op == Op::Equal) return int{a == b};
  if constexpr (op == Op::Less) return int{a < b};
  if constexpr (op == Op::LessEqual) return int{a <= b};
  if constexpr (op == Op::Random) return T(random_bits(a, b));
}

}  // namespace sardonyx

#undef SARDONYX_MATH
