// Elementary functions on vectors of float32. docs/cpu.md states their error bounds.
//
// The polynomials are minimax fits of the relative error. A lane's result never depends on its neighbours:
// where one unusual lane sends the vector down a slower path, the others get the same bits there.
#pragma once

#include "targets/cpu/machine/shuffles.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504f;
// The high part has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f;
constexpr float kLn2Low = -2.12194440e-4f;
constexpr float kHalfPi = 1.57079633f;

// x, negated where `sign` has its sign bit set.
SARDONYX_VECTOR_INLINE Floats times_sign(Floats x, Floats sign) {
  return from_bits(bits_of(x) ^ (bits_of(sign) & kSignBit));
}

// For scalars and vectors of any type.
template <class V>
SARDONYX_VECTOR_INLINE auto is_nan(V x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

// x, but NaN where `other` is.
template <class V>
SARDONYX_VECTOR_INLINE V keep_nan(V x, V other) {
  if constexpr (std::is_same_v<V, Floats>) return from_bits(bits_of(x) | bit_cast<UInts>(is_nan(other)));
  return is_nan(other) ? other : x;
}

// Of any type. NaN wins.
template <class V>
SARDONYX_VECTOR_INLINE V minimum(V a, V b) {
  return keep_nan(min(a, b), b);
}
template <class V>
SARDONYX_VECTOR_INLINE V maximum(V a, V b) {
  return keep_nan(max(a, b), b);
}

// c0 + c1 x + c2 x^2 + ...
template <class V, class T, class... Rest>
SARDONYX_VECTOR_INLINE V polynomial(V x, T first, Rest... rest) {
  if constexpr (sizeof...(Rest) == 0) {
    return splat(first);
  } else {
    return fma(polynomial(x, rest...), x, splat(first));
  }
}

SARDONYX_VECTOR_INLINE Floats sqrt(Floats x) {
#if defined(__x86_64__)
  return SARDONYX_X86(sqrt_ps)(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  for (int i = 0; i < kLanes<float>; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// To the nearest integer, ties to even.
SARDONYX_VECTOR_INLINE Floats round(Floats x) {
#if defined(SARDONYX_BUILD_AVX512)
  return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(SARDONYX_BUILD_AVX2)
  return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__aarch64__)
  return vrndnq_f32(x);
#else
  const Floats a = abs(x);
  return a < 0x1p23f ? times_sign((a + 0x1p23f) - 0x1p23f, x) : x;
#endif
}

// A number as 2^exponent * (1 + fraction).
struct Exponential {
  Floats fraction;
  UInts exponent;  // in the low bits, in two's complement, under those of kRounder

  // For exponents of normal numbers.
  SARDONYX_VECTOR_INLINE Floats power() const { return from_bits((exponent << 23) + 0x3f800000); }
  SARDONYX_VECTOR_INLINE Floats value() const {
    return from_bits(bits_of(fraction + 1.0f) + (exponent << 23));
  }
  SARDONYX_VECTOR_INLINE Floats minus_one() const { return fma(fraction, power(), power() - 1.0f); }
  // x * 2^exponent in two steps, so that it overflows, or rounds to a subnormal, only at the end.
  SARDONYX_VECTOR_INLINE Floats scaled(Floats x) const {
    const UInts half = exponent >> 1;
    return x * Exponential{x, half}.power() * Exponential{x, exponent - half}.power();
  }
};

// e^(x + tail), for |x| up to 170 and a tail that is tiny beside ln 2.
template <class... Tail>
SARDONYX_VECTOR_INLINE Exponential split_exp(Floats x, Tail... tail) {
  const Floats rounded = fma(x, splat(kLog2E), splat(kRounder));
  const Floats n = rounded - kRounder;
  const Floats r = (fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x)) + ... + tail);
  // In two halves, because the length of the dependent chain sets the speed.
  const Floats square = r * r;
  const Floats high = fma(square, splat(0.0013870724f), polynomial(r, 0.041667435f, 0.008366277f));
  return {fma(fma(high, square, polynomial(r, 0.49999997f, 0.16666546f)), square, r), bits_of(rounded)};
}

// Within this, e^x is a normal number.
constexpr float kExpRange = 87.0f;

SARDONYX_VECTOR_INLINE Floats exp(Floats x) {
  if (!any(~(abs(x) < kExpRange))) [[likely]] {
    return split_exp(x).value();
  }
  const Exponential e = split_exp(min(max(x, splat(-105.0f)), splat(89.0f)));
  return e.scaled(e.fraction + 1.0f);
}

// For softmax: x is at most 0, or NaN. Below -87 it gives 0, which spares masked scores the slow subnormals.
SARDONYX_VECTOR_INLINE Floats exp_of_nonpositive(Floats x) {
  const Exponential e = split_exp(x);
  return x < -kExpRange ? Floats{} : fma(e.fraction, e.power(), e.power());
}

SARDONYX_VECTOR_INLINE Floats expm1(Floats x) {
  Floats y = split_exp(min(max(x, splat(-kExpRange)), splat(kExpRange))).minus_one();
  if (any(x > kExpRange)) y = x > kExpRange ? exp(x) : y;
  return x == 0 ? x : y;
}

// log(x) + extra * ln 2, for a positive normal x.
SARDONYX_VECTOR_INLINE Floats log_of_normal(Floats x, Ints extra) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const UInts moved = bits_of(x) - kRootOfHalf;
  const Floats n = convert_lanes<float>((bit_cast<Ints>(moved) >> 23) + extra);
  const Floats f = from_bits((moved & 0x7fffff) + kRootOfHalf) - 1.0f;
  const Floats q = polynomial(f, -0.49999988f, 0.33333325f, -0.250016f, 0.20001999f, -0.16608757f,
                              0.14181265f, -0.13244839f, 0.12908173f, -0.076219074f);
  return fma(n, splat(kLn2High), fma(q, f * f, n * kLn2Low) + f);
}

SARDONYX_VECTOR_INLINE Floats log(Floats x) {
  if (!any(~((x >= 0x1p-126f) & (x < kInfinity)))) [[likely]] {
    return log_of_normal(x, Ints{});
  }
  const Ints tiny = x < 0x1p-126f;
  const Floats y = log_of_normal(tiny ? x * 0x1p24f : x, tiny & -24);
  const Floats special = x == 0 ? splat(-kInfinity) : x < 0 ? splat(__builtin_nanf("")) : x;
  return ((x > 0) & (x < kInfinity)) ? y : special;
}

SARDONYX_VECTOR_INLINE Floats log1p(Floats x) {
  const Floats sum = x + 1.0f;
  const Floats lost = ((sum > 0) & (sum < 0x1p24f)) ? (x - (sum - 1.0f)) / sum : Floats{};
  return x == 0 ? x : log(sum) + lost;
}

// A rational function that passes 1 where tanh rounds to it.
SARDONYX_VECTOR_INLINE Floats tanh(Floats x) {
  const Floats a = min(abs(x), splat(12.0f));
  const Floats square = a * a;
  const Floats above =
      fma(polynomial(square, 0.1338269f, 0.0034974604f, 2.0635862e-05f, 1.3384335e-08f), square * a, a);
  const Floats below = polynomial(square, 1.0f, 0.4671601f, 0.025884371f, 0.00032885218f, 7.7902666e-07f);
  return times_sign(min(above / below, splat(1.0f)), x);
}

// Within kExpRange, or for NaN.
SARDONYX_VECTOR_INLINE Floats near_sigmoid(Floats x) {
  const Exponential e = split_exp(-x);
  return 1.0f / fma(e.fraction, e.power(), e.power() + 1.0f);
}

SARDONYX_VECTOR_INLINE Floats sigmoid(Floats x) {
  const Floats y = near_sigmoid(x);
  const Ints far = abs(x) > kExpRange;
  if (!any(far)) [[likely]] {
    return y;
  }
  return far ? exp(far ? min(x, Floats{}) : Floats{}) : y;
}

// 1 - 2^(a P(a)), where P fits log2(erfc a) / a: one formula is accurate from the subnormals up to 1.
SARDONYX_VECTOR_INLINE Floats erf(Floats x) {
  const Floats a = min(abs(x), splat(4.0f));
  const Floats p = polynomial(a, -1.627907f, -0.91844743f, -0.1482795f, 0.027643597f, 0.00020535849f,
                              -0.0023742511f, 0.00089351815f, -0.0001634994f, 1.2569971e-05f);
  const Floats rounded = fma(a, p, splat(kRounder));
  const Floats r = fma(a, p, kRounder - rounded);
  const Floats q =
      polynomial(r, 0.6931472f, 0.24022649f, 0.055503674f, 0.009618307f, 0.001338739f, 0.00015383655f);
  return times_sign(abs(Exponential{q * r, bits_of(rounded)}.minus_one()), x);
}

// The normal distribution's tail beyond a is e^(-a^2 / 2) times a rational function, so nothing cancels below
// 0.
SARDONYX_VECTOR_INLINE Floats gelu(Floats x) {
  const Floats a = min(abs(x), splat(14.5f));
  const Floats ratio = polynomial(a, 0.5f, 0.4375976f, 0.18269213f, 0.040442493f, 0.0040857065f) /
                       polynomial(a, 1.0f, 1.6730801f, 1.200305f, 0.46803027f, 0.10138086f, 0.010241225f);
  const Floats rounded = fma(a * (kLog2E / -2), a, splat(kRounder)), n = rounded - kRounder;
  // The exponential would magnify a rounding of the square, so that is exact until most of it has cancelled.
  const Floats high = kHasFma ? a : from_bits(bits_of(a) & 0xfffff000);
  Floats r = fma(n, splat(-kLn2Low), fma(high * -0.5f, high, n * -kLn2High));
  if constexpr (!kHasFma) r += (high - a) * (high + a) * 0.5f;
  const Floats mantissa =
      polynomial(r, 1.0f, 1.0f, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366277f, 0.0013870724f);
  const Floats factor = -a * ratio;
  const auto near = [&](Floats exponential) { return fma(exponential, factor, max(x, splat(-0.0f))); };
  const Floats exponential = from_bits(bits_of(mantissa) + (bits_of(rounded) << 23));
  const Ints far = a > 12.0f;
  if (!any(far)) [[likely]] {
    return near(exponential);
  }
  const Ints vanishing = (x < -12.0f) & (x > -14.5f);
  const Floats tiny = Exponential{r, bits_of(rounded)}.scaled(vanishing ? mantissa * factor : Floats{});
  return vanishing ? tiny : far ? x * (x > 0 ? splat(1.0f) : Floats{}) : near(far ? Floats{} : exponential);
}

// Applies a function of doubles to each half of the lanes.
template <class Function>
SARDONYX_VECTOR_INLINE Floats in_double(Floats a, Floats b, Function function) {
  struct Halves {
    Doubles low, high;
  };
  const auto first = bit_cast<Halves>(convert_lanes<double>(a));
  const auto second = bit_cast<Halves>(convert_lanes<double>(b));
  const Halves result{function(first.low, second.low), function(first.high, second.high)};
  return convert_lanes<float>(bit_cast<Vector<double, kLanes<float>>>(result));
}

// Redoes the marked lanes with the C library.
[[gnu::noinline, gnu::cold]] inline Floats redo_lanes(Floats result, Ints marked, Floats a, Floats b,
                                                      double (*function)(double, double)) {
  for (int i = 0; i < kLanes<float>; ++i) {
    if (marked[i]) result[i] = static_cast<float>(function(a[i], b[i]));
  }
  return result;
}

// The sine of a - n pi, which is within about pi / 2 of zero.
SARDONYX_VECTOR_INLINE Floats reduced_sin(Floats a, Floats n) {
  Floats r;
  if constexpr (kHasFma) {
    r = fma(n, splat(0x1.ee59dap-49f), fma(n, splat(0x1.777a5cp-24f), fma(n, splat(-0x1.921fb6p+1f), a)));
  } else {
    r = in_double(a, n,
                  [](Doubles x, Doubles k) { return (x - k * 0x1.921fb544p+1) - k * 0x1.0b4611a626331p-33; });
  }
  const Floats square = r * r;
  const Floats q =
      polynomial(square, -0.16666667f, 0.008333347f, -0.00019842331f, 2.7579706e-06f, -2.4586338e-08f);
  return fma(q * square, r, r);
}

template <bool kCosine>
SARDONYX_VECTOR_INLINE Floats sin_or_cos(Floats x) {
  const Floats a = abs(x);
  const Floats rounded = fma(a, splat(0.318309886f), splat(kCosine ? 0.5f : 0.0f)) + kRounder;
  const Floats n = rounded - kRounder;
  Floats y = from_bits(bits_of(reduced_sin(a, kCosine ? n - 0.5f : n)) ^ (bits_of(rounded) << 31));
  if constexpr (!kCosine) y = times_sign(y, x);
  // Beyond this, the reduction needs more digits of pi.
  const Ints large = a > 0x1p18f;
  if (!any(large)) return y;
  return redo_lanes(y, large, x, x,
                    [](double v, double) { return kCosine ? __builtin_cos(v) : __builtin_sin(v); });
}
SARDONYX_VECTOR_INLINE Floats sin(Floats x) { return sin_or_cos<false>(x); }
SARDONYX_VECTOR_INLINE Floats cos(Floats x) { return sin_or_cos<true>(x); }

// The angle of the point (x, y), neither of which is negative.
SARDONYX_VECTOR_INLINE Floats angle(Floats y, Floats x) {
  const Ints steep = y > x;
  const Floats t = (steep ? x : y) / (steep ? y : x);
  const Floats square = t * t;
  const Floats q = polynomial(square, -0.33333153f, 0.19993769f, -0.14211024f, 0.10665893f, -0.075519934f,
                              0.043209426f, -0.01636652f, 0.0029203598f);
  const Floats shallow = fma(q * square, t, t);
  return steep ? kHalfPi - shallow : shallow;
}
SARDONYX_VECTOR_INLINE Floats atan(Floats x) { return times_sign(angle(abs(x), splat(1.0f)), x); }
SARDONYX_VECTOR_INLINE Floats asin(Floats x) {
  return times_sign(angle(abs(x), sqrt((1.0f - x) * (1.0f + x))), x);
}
SARDONYX_VECTOR_INLINE Floats acos(Floats x) {
  const Floats acute = angle(sqrt((1.0f - x) * (1.0f + x)), abs(x));
  return x < 0 ? 2 * kHalfPi - acute : acute;
}

// e^|x| / 2, which is finite a little longer than e^|x|.
SARDONYX_VECTOR_INLINE Floats half_exp(Floats x) {
  const Exponential e = split_exp(min(abs(x), splat(90.0f)));
  return e.scaled(fma(e.fraction, splat(0.5f), splat(0.5f)));
}
SARDONYX_VECTOR_INLINE Floats cosh(Floats x) { return half_exp(x) + 0.25f / half_exp(x); }
SARDONYX_VECTOR_INLINE Floats sinh(Floats x) {
  const Floats t = split_exp(min(abs(x), splat(90.0f))).minus_one();
  return times_sign(abs(x) < 20.0f ? (t + t / (t + 1.0f)) * 0.5f : half_exp(x), x);
}

// Beyond this, asinh and acosh are both log 2x.
constexpr float kHyperbolicLimit = 4096.0f;
SARDONYX_VECTOR_INLINE Floats log1p_or_log_twice(Floats small, Floats a) {
  const Ints large = a > kHyperbolicLimit;
  return log1p(large ? a - 1.0f : small) + (large ? splat(kLn2High + kLn2Low) : Floats{});
}
SARDONYX_VECTOR_INLINE Floats asinh(Floats x) {
  const Floats a = abs(x);
  return times_sign(log1p_or_log_twice(a + a * a / (1.0f + sqrt(fma(a, a, splat(1.0f)))), a), x);
}
SARDONYX_VECTOR_INLINE Floats acosh(Floats x) {
  const Floats t = x - 1.0f;
  return x < 1.0f ? splat(__builtin_nanf("")) : log1p_or_log_twice(t + sqrt(t * (x + 1.0f)), x);
}
SARDONYX_VECTOR_INLINE Floats atanh(Floats x) {
  const Floats a = abs(x);
  return a > 1.0f ? splat(__builtin_nanf("")) : times_sign(log1p((a + a) / (1.0f - a)) * 0.5f, x);
}

// 2^(y log2 x) for finite x >= 0, in doubles, because y magnifies the logarithm's error.
SARDONYX_VECTOR_INLINE Doubles wide_power(Doubles x, Doubles y) {
  using Words = Vector<uint64_t>;
  constexpr uint64_t kRootOfHalf = 0x3fe6a09e667f3bcd, kOne = 0x3ff0000000000000;
  constexpr double kWideRounder = 0x1.8p52;
  const Words moved = bit_cast<Words>(x) + (kOne - kRootOfHalf);
  const Doubles n =
      bit_cast<Doubles>((moved >> 52) + bit_cast<uint64_t>(kWideRounder)) - (kWideRounder + 1023);
  const Doubles m = bit_cast<Doubles>((moved & (~uint64_t{0} >> 12)) + kRootOfHalf);
  const Doubles s = (m - 1.0) / (m + 1.0);
  const Doubles p = polynomial(s * s, 2.885390081790027, 0.9617966733581068, 0.5770835844109523,
                               0.4116726781784516, 0.340731720742793);
  const Doubles t = min(max(y * (x == 0 ? splat(-1e200) : fma(p, s, n)), splat(-200.0)), splat(200.0));
  const Doubles rounded = t + kWideRounder;
  const Doubles r = t - (rounded - kWideRounder);
  const Doubles q =
      polynomial(r, 1.0, 0.693147180704544, 0.24022651066575781, 0.05550410365958059, 0.009618038130371943,
                 0.001333393507979686, 0.00015466756769861413, 1.5196151384273286e-05);
  return bit_cast<Doubles>(bit_cast<Words>(q) + (bit_cast<Words>(rounded) << 52));
}

SARDONYX_VECTOR_INLINE Floats power(Floats x, Floats y) {
  Floats result = in_double(abs(x), y, [](Doubles a, Doubles b) { return wide_power(a, b); });
  const Floats rounded = abs(y) + 0x1p23f;
  const Ints whole = rounded - 0x1p23f == abs(y);
  result = times_sign(result, whole ? from_bits(bits_of(x) & (bits_of(rounded) << 31)) : Floats{});
  result = (x < 0) & ~whole ? splat(__builtin_nanf("")) : result;
  const Ints unusual = ~((abs(x) < kInfinity) & (abs(y) < 0x1p23f));
  if (!any(unusual)) return result;
  return redo_lanes(result, unusual, x, y, [](double a, double b) { return __builtin_pow(a, b); });
}

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
