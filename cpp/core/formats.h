// The bit formats of the real dtypes, and ONNX's Cast between any two of them.
//
// CUDA kernels and every instruction set's build compile this file, so it needs no standard header and
// every function is static.
#pragma once

#include "core/codes.h"

namespace sardonyx {
namespace formats {

// The same types as int64_t and uint64_t, so that pointers to them may alias.
#ifdef __INT64_TYPE__
using Int64 = __INT64_TYPE__;
using UInt64 = __UINT64_TYPE__;
#else
using Int64 = long long;
using UInt64 = unsigned long long;
#endif

template <class To, class From>
static inline To reinterpret(From from) {
#ifdef __CUDACC__
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

enum class Encoding : unsigned char {
  Native,    // a C++ type that converts to its compute type by itself
  Bool,      // any byte but zero is true
  SubByte,   // an integer in the low bits of a byte
  Brain,     // the top half of a float32
  Exponent,  // a float32's exponent alone
  // Sign, exponent and mantissa, with subnormals. They differ in their special values.
  Ieee,          // the top exponent holds the infinities and NaNs
  FiniteNan,     // the top magnitude is NaN
  UnsignedZero,  // the code of negative zero is NaN
  Finite,        // every code is a number
};

template <class StoredType, class ComputeType, Encoding Kind = Encoding::Native,
          int Bits = 8 * sizeof(StoredType)>
struct Layout {
  using Stored = StoredType;
  using Compute = ComputeType;
  static constexpr Encoding kEncoding = Kind;
  static constexpr int kBits = Bits;
  static constexpr bool kIsFloat = Compute(1) / 2 != 0;
  static constexpr bool kIsNarrowFloat = kIsFloat && Kind != Encoding::Native;
};

template <int Bits, bool Signed>
struct SubByte : Layout<unsigned char, int, Encoding::SubByte, Bits> {
  static constexpr int kSignBit = Signed ? 1 << (Bits - 1) : 0;
};

constexpr int kFloatMagnitude = 0x7fffffff;
constexpr int kFloatInfinity = 0x7f800000;
constexpr int kFloatNan = 0x7fc00000;
constexpr int kFloatMantissaBits = 23;

template <class Stored, int ExponentBits, int MantissaBits, Encoding Kind>
struct SmallFloat : Layout<Stored, float, Kind, 1 + ExponentBits + MantissaBits> {
  static constexpr int kMantissaBits = MantissaBits;
  static constexpr int kBias = (1 << (ExponentBits - 1)) - (Kind == Encoding::UnsignedZero ? 0 : 1);
  static constexpr int kSignBit = 1 << (ExponentBits + MantissaBits);
  // The code of the largest finite value. The next one is what an overflow gives, unless it saturates.
  static constexpr int kLargest = kSignBit - 1 -
                                  (Kind == Encoding::Ieee        ? 1 << MantissaBits
                                   : Kind == Encoding::FiniteNan ? 1
                                                                 : 0);
  // What a NaN becomes: a quiet one, or the largest value where there is none.
  static constexpr int kNan = Kind == Encoding::Ieee     ? kLargest + 1 + (1 << MantissaBits) / 2
                              : Kind == Encoding::Finite ? kLargest
                                                         : kLargest + 1;
  // A normal code, shifted left by kShift and added to kRebias, is the float32 of the same value.
  static constexpr int kShift = kFloatMantissaBits - MantissaBits;
  static constexpr int kRebias = (127 - kBias) << kFloatMantissaBits;
  static constexpr int kSmallestNormal = kRebias + (1 << kFloatMantissaBits);  // as a float32's bits
};

}  // namespace formats

// `Stored` is an element of a Tensor; `Compute` is what kernels widen it to.
template <DType>
struct Format;

// clang-format off
template <> struct Format<DType::Bool> : formats::Layout<unsigned char, int, formats::Encoding::Bool> {};
template <> struct Format<DType::Int2> : formats::SubByte<2, true> {};
template <> struct Format<DType::UInt2> : formats::SubByte<2, false> {};
template <> struct Format<DType::Int4> : formats::SubByte<4, true> {};
template <> struct Format<DType::UInt4> : formats::SubByte<4, false> {};
template <> struct Format<DType::Int8> : formats::Layout<signed char, int> {};
template <> struct Format<DType::UInt8> : formats::Layout<unsigned char, int> {};
template <> struct Format<DType::Int16> : formats::Layout<short, int> {};
template <> struct Format<DType::UInt16> : formats::Layout<unsigned short, int> {};
template <> struct Format<DType::Int32> : formats::Layout<int, int> {};
template <> struct Format<DType::UInt32> : formats::Layout<unsigned, unsigned> {};
template <> struct Format<DType::Int64> : formats::Layout<formats::Int64, formats::Int64> {};
template <> struct Format<DType::UInt64> : formats::Layout<formats::UInt64, formats::UInt64> {};
template <> struct Format<DType::String> : Format<DType::UInt64> {};
template <> struct Format<DType::Float64> : formats::Layout<double, double> {};
template <> struct Format<DType::Float32> : formats::Layout<float, float> {};
template <> struct Format<DType::BFloat16> : formats::Layout<unsigned short, float, formats::Encoding::Brain> {};
template <> struct Format<DType::Float8E8M0> : formats::Layout<unsigned char, float, formats::Encoding::Exponent> {};
template <> struct Format<DType::Float16> : formats::SmallFloat<unsigned short, 5, 10, formats::Encoding::Ieee> {};
template <> struct Format<DType::Float8E5M2> : formats::SmallFloat<unsigned char, 5, 2, formats::Encoding::Ieee> {};
template <> struct Format<DType::Float8E4M3FN> : formats::SmallFloat<unsigned char, 4, 3, formats::Encoding::FiniteNan> {};
template <> struct Format<DType::Float8E5M2FNUZ> : formats::SmallFloat<unsigned char, 5, 2, formats::Encoding::UnsignedZero> {};
template <> struct Format<DType::Float8E4M3FNUZ> : formats::SmallFloat<unsigned char, 4, 3, formats::Encoding::UnsignedZero> {};
template <> struct Format<DType::Float6E3M2> : formats::SmallFloat<unsigned char, 3, 2, formats::Encoding::Finite> {};
template <> struct Format<DType::Float6E2M3> : formats::SmallFloat<unsigned char, 2, 3, formats::Encoding::Finite> {};
template <> struct Format<DType::Float4E2M1> : formats::SmallFloat<unsigned char, 2, 1, formats::Encoding::Finite> {};
// clang-format on

namespace formats {

// The functions from here to encode() have no branches on data. `Lanes` is int and `Reals` is float, or
// they are vectors of those. Float32 values come and go as their bits.

template <class Lanes>
static inline Lanes at_most(Lanes value, int limit) {
  const Lanes limits = Lanes{} + limit;
  return value < limits ? value : limits;
}

template <class Lanes>
static inline Lanes at_least(Lanes value, int limit) {
  const Lanes limits = Lanes{} + limit;
  return value > limits ? value : limits;
}

template <class F, class Reals, class Lanes>
static inline Lanes decode_small_float(Lanes code) {
  const Lanes magnitude = code & (F::kSignBit - 1);
  const Lanes normal = (magnitude << F::kShift) + F::kRebias;
  // A subnormal is read with a leading one, which a subtraction takes away again.
  const Reals subnormal = reinterpret<Reals>(normal + (1 << kFloatMantissaBits)) -
                          reinterpret<Reals>(Lanes{} + F::kSmallestNormal);
  Lanes bits = magnitude < (1 << F::kMantissaBits) ? reinterpret<Lanes>(subnormal) : normal;
  if constexpr (F::kEncoding == Encoding::Ieee) {
    bits = magnitude > F::kLargest ? bits | kFloatInfinity : bits;
    bits = magnitude > F::kLargest + 1 ? bits | kFloatNan : bits;
  } else if constexpr (F::kEncoding == Encoding::FiniteNan) {
    bits = magnitude > F::kLargest ? Lanes{} + kFloatNan : bits;
  } else if constexpr (F::kEncoding == Encoding::UnsignedZero) {
    bits = code == F::kSignBit ? Lanes{} + kFloatNan : bits;
  }
  return bits | ((code & F::kSignBit) != 0 ? Lanes{} + ~kFloatMagnitude : Lanes{});
}

// The code of a magnitude. A NaN is taken for an overflow.
template <class F, class Reals, class Lanes>
static inline Lanes round_magnitude(Lanes magnitude, CastMode mode) {
  const bool saturate = F::kEncoding == Encoding::Finite || (F::kBits == 8 && mode.saturate);
  const Lanes clamped = at_most(magnitude, ((F::kLargest + (saturate ? 0 : 1)) << F::kShift) + F::kRebias);
  // Adding a power of two whose last place is the format's own makes the hardware round to even, and
  // leaves the significand in the low bits of the sum.
  const Lanes exponent = at_least(clamped & kFloatInfinity, F::kSmallestNormal);
  const Lanes anchor = exponent + (F::kShift << kFloatMantissaBits);
  const Lanes sum = reinterpret<Lanes>(reinterpret<Reals>(clamped) + reinterpret<Reals>(anchor));
  return (sum - anchor) + ((exponent - F::kSmallestNormal) >> F::kShift);
}

// Completes what round_magnitude gave. The lanes need be no wider than the format.
template <class F, class Lanes, class Mask>
static inline Lanes with_sign_and_nan(Lanes code, Lanes sign, Mask is_nan, Lanes nan) {
  if constexpr (F::kEncoding == Encoding::UnsignedZero) {
    return is_nan ? nan : code | (code == 0 ? Lanes{} : sign);
  } else if constexpr (F::kEncoding == Encoding::Finite) {
    return is_nan ? nan : code | sign;
  } else {
    return (is_nan ? nan : code) | sign;
  }
}

template <class F, class Reals, class Lanes>
static inline Lanes encode_small_float(Lanes bits, CastMode mode) {
  const Lanes magnitude = bits & kFloatMagnitude;
  // A float16 keeps as much of a NaN's payload as fits, as the processors' own conversions do.
  const Lanes payload = F::kBits == 16 ? (magnitude >> F::kShift) & (F::kSignBit - 1) : Lanes{};
  return with_sign_and_nan<F>(round_magnitude<F, Reals>(magnitude, mode), (bits >> 31) & F::kSignBit,
                              magnitude > kFloatInfinity, payload | F::kNan);
}

// The sign is ignored. Whether a value is in range is decided before rounding, as in Cast's table.
template <class Lanes>
static inline Lanes encode_exponent(Lanes bits, CastMode mode) {
  constexpr int kUnit = 1 << kFloatMantissaBits;
  constexpr int kSmallest = kUnit / 2;  // 2^-127 is a subnormal float32
  constexpr int kLargest = 254 * kUnit;
  const int carry = mode.round == RoundMode::Up ? kUnit - 1 : mode.round == RoundMode::Down ? 0 : kUnit / 2;
  const Lanes magnitude = bits & kFloatMagnitude;
  const Lanes clamped = at_most(at_least(magnitude, kSmallest), kLargest);
  const Lanes normalized = clamped < kUnit ? clamped + clamped - kUnit : clamped;
  const Lanes code = (normalized + carry) >> kFloatMantissaBits;
  const Lanes nan = Lanes{} + 0xff;
  if (mode.saturate) return magnitude > kFloatInfinity ? nan : code;
  return magnitude != clamped ? nan : code;
}

// From a stored code, zero-extended, to the bits of its 32-bit compute type. Not for native formats.
template <DType D, class Reals, class Lanes>
static inline Lanes decode(Lanes code) {
  using F = Format<D>;
  if constexpr (F::kEncoding == Encoding::Bool) {
    return code != 0 ? Lanes{} + 1 : Lanes{};
  } else if constexpr (F::kEncoding == Encoding::SubByte) {
    return ((code & ((1 << F::kBits) - 1)) ^ F::kSignBit) - F::kSignBit;
  } else if constexpr (F::kEncoding == Encoding::Brain) {
    return code << 16;
  } else if constexpr (F::kEncoding == Encoding::Exponent) {
    const Lanes quiet_bit = Lanes{} + (1 << (kFloatMantissaBits - 1));  // alone, it is also 2^-127
    return (code << kFloatMantissaBits) | (((code + 1) & 0xfe) == 0 ? quiet_bit : Lanes{});
  } else {
    return decode_small_float<F, Reals>(code);
  }
}

// The reverse. The bits above the code are zero.
template <DType D, class Reals, class Lanes>
static inline Lanes encode(Lanes bits, [[maybe_unused]] CastMode mode) {
  using F = Format<D>;
  if constexpr (F::kEncoding == Encoding::Bool) {
    return bits != 0 ? Lanes{} + 1 : Lanes{};
  } else if constexpr (F::kEncoding == Encoding::SubByte) {
    return bits & ((1 << F::kBits) - 1);
  } else if constexpr (F::kEncoding == Encoding::Brain) {
    // A NaN is made quiet and is not rounded, which could carry it out of the NaNs.
    const auto is_nan = (bits & kFloatMagnitude) > kFloatInfinity;
    const Lanes increment = is_nan ? Lanes{} : ((bits >> 16) & 1) + 0x7fff;
    return (((bits + increment) | (is_nan ? Lanes{} + kFloatNan : Lanes{})) >> 16) & 0xffff;
  } else if constexpr (F::kEncoding == Encoding::Exponent) {
    return encode_exponent(bits, mode);
  } else {
    return encode_small_float<F, Reals>(bits, mode);
  }
}

// Integers that a sub-byte type cannot hold become 0.
template <DType D, class Lanes>
static inline Lanes zero_outside(Lanes value) {
  return decode<D, float>(value) == value ? value : Lanes{};
}

// Truncates to a float32, and sets the last bit if anything was lost. Rounding that to a narrower format
// gives what rounding the original would have given.
static inline float round_to_odd(float value) { return value; }

static inline float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const double back = nearest;
  const bool overshot = value < 0 ? back < value : back > value;
  return reinterpret<float>((reinterpret<int>(nearest) - (overshot ? 1 : 0)) | (back != value ? 1 : 0));
}

// Past 2^53, the 11 bits that a double may lack fold into the one above them. `Lanes` is a 64-bit
// `Integer`, or a vector of those.
template <class Integer, class Lanes>
static inline Lanes fit_double(Lanes value) {
  constexpr Integer kLost = 0x7ff;
  const Lanes high = value >> 53;
  const Lanes folded = (value | ((value & kLost) + kLost)) & ~kLost;
  return (high + 1) >> 1 == 0 ? value : folded;
}

template <class Integer>
static inline float round_to_odd(Integer value) {
  if constexpr (sizeof(Integer) == 8) value = fit_double<Integer>(value);
  return round_to_odd(static_cast<double>(value));
}

template <class Integer, class Real>
struct IntegerRange {
  static constexpr int kValueBits = 8 * sizeof(Integer) - (Integer(0) > Integer(-1) ? 1 : 0);
  static constexpr auto kLargest = static_cast<Integer>(~UInt64{0} >> (64 - kValueBits));
  static constexpr Integer kSmallest = ~kLargest;
  static constexpr Real kPastLargest = static_cast<Real>((kLargest >> 1) + 1) * 2;
};

// Between compute types. A float truncates to an integer and is clamped to its range, and NaN gives 0.
template <class To, class From>
static inline To convert_computed(From value) {
  if constexpr (Layout<From, From>::kIsFloat && !Layout<To, To>::kIsFloat) {
    using Range = IntegerRange<To, From>;
    if (value >= Range::kPastLargest) return Range::kLargest;
    if (value > static_cast<From>(Range::kSmallest)) return static_cast<To>(value);
    return value < 0 ? Range::kSmallest : 0;
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace formats

// A device that converts a format in hardware specializes this, with widen() or narrow(). They give the same
// numbers, but may give another NaN; narrow() saturates if the format has 8 bits.
template <DType>
struct Converter {};

// Exact.
template <DType D>
static inline typename Format<D>::Compute widen_element(typename Format<D>::Stored element) {
  if constexpr (Format<D>::kEncoding == formats::Encoding::Native) {
    return element;
  } else if constexpr (requires { Converter<D>::widen(element); }) {
    return Converter<D>::widen(element);
  } else {
    return formats::reinterpret<typename Format<D>::Compute>(formats::decode<D, float, int>(element));
  }
}

// Floats round to nearest, ties to even; integers wrap.
template <DType D>
static inline typename Format<D>::Stored narrow_element(typename Format<D>::Compute value,
                                                        [[maybe_unused]] CastMode mode = {}) {
  using Stored = typename Format<D>::Stored;
  if constexpr (Format<D>::kEncoding == formats::Encoding::Native) {
    return static_cast<Stored>(value);
  } else {
    if constexpr (requires { Converter<D>::narrow(value); }) {
      if (sizeof(Stored) > 1 || mode.saturate) return Converter<D>::narrow(value);
    }
    return static_cast<Stored>(formats::encode<D, float>(formats::reinterpret<int>(value), mode));
  }
}

// Rounds once. ONNX leaves a float that is out of an integer's range undefined. Here it is clamped to the
// compute type and then wraps, but gives 0 in a sub-byte type, which ONNX's own tests expect.
template <DType From, DType To>
static inline typename Format<To>::Stored convert_element(typename Format<From>::Stored element,
                                                          [[maybe_unused]] CastMode mode = {}) {
  const auto value = widen_element<From>(element);
  if constexpr (To == DType::Bool) {
    return value != 0 ? 1 : 0;
  } else if constexpr (Format<To>::kIsNarrowFloat) {
    return narrow_element<To>(formats::round_to_odd(value), mode);
  } else if constexpr (Format<From>::kIsFloat && Format<To>::kEncoding == formats::Encoding::SubByte) {
    return narrow_element<To>(formats::zero_outside<To>(formats::convert_computed<int>(value)));
  } else {
    return narrow_element<To>(formats::convert_computed<typename Format<To>::Compute>(value));
  }
}

}  // namespace sardonyx
