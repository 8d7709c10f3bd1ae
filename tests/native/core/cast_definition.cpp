#include "core/cast_definition.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace sardonyx::definition {
namespace {

using enum DType;

constexpr Exact kNan = std::numeric_limits<Exact>::quiet_NaN();
constexpr Exact kInfinity = std::numeric_limits<Exact>::infinity();

struct FloatFormat {
  int exponent_bits;
  int mantissa_bits;
  int bias;
  bool has_infinity;
};

FloatFormat format_of(DType dtype) {
  switch (dtype) {
    case Float64: return {11, 52, 1023, true};
    case Float32: return {8, 23, 127, true};
    case BFloat16: return {8, 7, 127, true};
    case Float16: return {5, 10, 15, true};
    case Float8E5M2: return {5, 2, 15, true};
    case Float8E5M2FNUZ: return {5, 2, 16, false};
    case Float8E4M3FN: return {4, 3, 7, false};
    case Float8E4M3FNUZ: return {4, 3, 8, false};
    case Float6E3M2: return {3, 2, 3, false};
    case Float6E2M3: return {2, 3, 1, false};
    default: return {2, 1, 1, false};
  }
}

bool lacks_negative_zero(DType dtype) { return dtype == Float8E4M3FNUZ || dtype == Float8E5M2FNUZ; }

Exact power_of_two(int exponent) { return std::ldexp(Exact{1}, exponent); }

Exact float_value(DType dtype, uint64_t code) {
  if (dtype == Float8E8M0) return code == 255 ? kNan : power_of_two(static_cast<int>(code) - 127);
  if (dtype == Float8E4M3FN && code % 128 == 127) return kNan;
  if (lacks_negative_zero(dtype) && code == 128) return kNan;
  const auto [exponent_bits, mantissa_bits, bias, has_infinity] = format_of(dtype);
  const uint64_t unit = uint64_t{1} << mantissa_bits;
  const uint64_t mantissa = code % unit;
  const int exponent = static_cast<int>(code / unit % (1 << exponent_bits));
  const Exact sign = (code >> (exponent_bits + mantissa_bits)) % 2 ? -1 : 1;
  if (has_infinity && exponent == (1 << exponent_bits) - 1) return mantissa ? kNan : sign * kInfinity;
  if (exponent == 0) return sign * mantissa * power_of_two(1 - bias - mantissa_bits);
  return sign * (unit + mantissa) * power_of_two(exponent - bias - mantissa_bits);
}

Exact lowest_integer(DType dtype) {
  return is_signed_integer(dtype) ? -power_of_two(info(dtype).bits - 1) : 0;
}
Exact highest_integer(DType dtype) { return lowest_integer(dtype) + (power_of_two(info(dtype).bits) - 1); }

Exact wrapped(Exact integer, DType dtype) {
  const Exact period = power_of_two(info(dtype).bits);
  integer -= period * std::trunc(integer / period);
  if (integer < lowest_integer(dtype)) return integer + period;
  return integer > highest_integer(dtype) ? integer - period : integer;
}

Exact to_integer(Exact value, bool from_float, DType to) {
  if (!from_float) return wrapped(value, to);
  if (std::isnan(value)) return 0;
  value = std::trunc(value) + 0;  // an integer has no negative zero
  if (info(to).bits < 8) return value < lowest_integer(to) || value > highest_integer(to) ? 0 : value;
  const DType wide = info(to).bits < 32 ? Int32 : to;
  return wrapped(std::clamp(value, lowest_integer(wide), highest_integer(wide)), to);
}

Exact to_power_of_two(Exact value, CastMode mode) {
  if (std::isnan(value)) return kNan;
  const Exact inside = std::clamp(std::abs(value), power_of_two(-127), power_of_two(127));
  if (inside != std::abs(value)) return mode.saturate ? inside : kNan;
  const Exact below = power_of_two(std::ilogb(inside));
  if (inside == below || mode.round == RoundMode::Down) return below;
  return mode.round == RoundMode::Up || inside >= 1.5 * below ? 2 * below : below;
}

Exact to_float(Exact value, DType to, CastMode mode) {
  const FloatFormat format = format_of(to);
  const int bits = info(to).bits;
  const Exact largest = info(to).largest;
  if (std::isnan(value)) return bits < 8 ? largest : kNan;
  Exact magnitude = std::abs(value);
  if (magnitude != 0 && magnitude != kInfinity) {
    const Exact step = power_of_two(std::max(std::ilogb(magnitude), 1 - format.bias) - format.mantissa_bits);
    auto steps = static_cast<uint64_t>(magnitude / step);
    const Exact rest = magnitude / step - steps;
    if (rest > 0.5 || (rest == 0.5 && steps % 2 == 1)) ++steps;
    magnitude = steps * step;
  }
  if (magnitude > largest) {
    const bool saturates = bits < 8 || (bits == 8 && mode.saturate);
    magnitude = saturates ? largest : format.has_infinity ? kInfinity : kNan;
  }
  return magnitude == 0 && lacks_negative_zero(to) ? 0 : std::copysign(magnitude, value);
}

// Magnitudes at which a cast to `to` may change its result.
std::vector<Exact> boundaries(DType to) {
  std::vector<Exact> points = {0, kInfinity, 1e300L, 1e-300L, 1e-320L};
  for (int exponent = -151; exponent <= 129; ++exponent) {
    // The second and third lie halfway between two float32 values, the fourth between two doubles.
    for (const Exact significand : {1.0L, 1 + 0x1p-24L, 2 - 0x1p-24L, 1 + 0x1p-53L, 1.5L}) {
      points.push_back(std::ldexp(significand, exponent));
    }
  }
  for (int halves = 1; halves <= 600; ++halves) points.push_back(halves / 2.0L);
  if (is_float(to) && info(to).bits <= 16) {
    Exact previous = 0;
    Exact gap = 0;
    for (uint64_t code = 0; value_of(to, code) >= previous && std::isfinite(value_of(to, code)); ++code) {
      gap = value_of(to, code) - previous;
      points.insert(points.end(), {previous + gap / 2, previous + gap});
      previous += gap;
    }
    points.insert(points.end(), {previous + gap / 2, previous + gap});
  }
  return points;
}

}  // namespace

const std::vector<DType>& real_dtypes() {
  static const std::vector<DType> dtypes = [] {
    std::vector<DType> found;
    for (int code = 1; code < kDTypeCount; ++code) {
      if (is_real(static_cast<DType>(code))) found.push_back(static_cast<DType>(code));
    }
    return found;
  }();
  return dtypes;
}

std::vector<CastMode> modes_of(DType dtype) {
  using enum RoundMode;
  if (dtype == Float8E8M0) {
    return {{true, Up}, {true, Down}, {true, Nearest}, {false, Up}, {false, Down}, {false, Nearest}};
  }
  if (is_float(dtype) && info(dtype).bits == 8) return {{true, Up}, {false, Up}};
  return {{true, Up}};
}

Exact value_of(DType dtype, uint64_t code) {
  if (dtype == Bool) return code != 0;
  return is_float(dtype) ? float_value(dtype, code) : wrapped(code, dtype);
}

Exact cast(Exact value, bool from_float, DType to, CastMode mode) {
  if (to == Bool) return value != 0;
  if (!is_float(to)) return to_integer(value, from_float, to);
  return to == Float8E8M0 ? to_power_of_two(value, mode) : to_float(value, to, mode);
}

bool same(Exact a, Exact b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

std::vector<uint64_t> telling_codes(DType from, DType to) {
  std::vector<uint64_t> codes;
  const int bits = 8 * size_of(from);
  if (bits <= 16) {
    for (uint64_t code = 0; code < uint64_t{1} << bits; ++code) codes.push_back(code);
    return codes;
  }
  const uint64_t mask = ~uint64_t{0} >> (64 - bits);
  const uint64_t sign = uint64_t{1} << (bits - 1);
  for (const Exact point : boundaries(to)) {
    if (!is_float(from) && (point > mask || point != std::trunc(point))) continue;
    const uint64_t code = from == Float32   ? std::bit_cast<uint32_t>(static_cast<float>(point))
                          : from == Float64 ? std::bit_cast<uint64_t>(static_cast<double>(point))
                                            : static_cast<uint64_t>(point);
    for (const uint64_t near : {code - 1, code, code + 1}) {
      codes.insert(codes.end(), {near & mask, (is_float(from) ? near ^ sign : -near) & mask});
    }
  }
  return codes;
}

}  // namespace sardonyx::definition
