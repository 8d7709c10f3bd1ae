// The functions of float64 that networks are made of, on vectors. docs/cpu.md states their error bounds.
#pragma once

#include "targets/cpu/elementwise/isa/math.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

// As kRounder.
constexpr double kDoubleRounder = 0x1.8p52;

SARDONYX_VECTOR_INLINE Doubles abs(Doubles x) {
  return bit_cast<Doubles>(bit_cast<Vector<int64_t>>(x) & INT64_MAX);
}

SARDONYX_VECTOR_INLINE Doubles sqrt(Doubles x) {
  SARDONYX_UNROLLED for (int i = 0; i < kLanes<double>; ++i) x[i] = __builtin_sqrt(x[i]);
  return x;
}

// For a normal result. The exponent is rounded to a whole number.
SARDONYX_VECTOR_INLINE Doubles power_of_two(Doubles n) {
  return bit_cast<Doubles>((bit_cast<Vector<uint64_t>>(n + kDoubleRounder) + 1023) << 52);
}

// e^x is (1 + the result) * 2^n. What is left of x is so small that 13 terms of the series are enough.
SARDONYX_VECTOR_INLINE Doubles exp_fraction(Doubles x, Doubles& n) {
  n = fma(x, splat(0x1.71547652b82fep0), splat(kDoubleRounder)) - kDoubleRounder;
  const Doubles r = fma(n, splat(-0x1.a39ef35793c76p-33), fma(n, splat(-0x1.62e42feep-1), x));
  return fma(r * r,
             polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
                        1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800),
             r);
}

// It scales in two steps, so that it overflows, or rounds to a subnormal, only at the end.
SARDONYX_VECTOR_INLINE Doubles exp(Doubles x) {
  Doubles n;
  const Doubles fraction = exp_fraction(min(max(x, splat(-746.0)), splat(710.0)), n);
  const Doubles half = n * 0.5 + kDoubleRounder - kDoubleRounder;
  return (fraction + 1) * power_of_two(half) * power_of_two(n - half);
}

SARDONYX_VECTOR_INLINE Doubles tanh(Doubles x) {
  Doubles n;
  const Doubles fraction = exp_fraction(2 * min(abs(x), splat(20.0)), n);
  const Doubles less_one = fma(fraction, power_of_two(n), power_of_two(n) - 1), y = less_one / (less_one + 2);
  return x == 0 ? x : x < 0 ? -y : y;
}

SARDONYX_VECTOR_INLINE Doubles sigmoid(Doubles x) {
  const Doubles small = exp(-abs(x));
  return (x < 0 ? small : splat(1.0)) / (small + 1);
}

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
