// Every form of Cast, scalar and vector, against its definition.
#include "targets/cpu/elementwise/conversion.h"

#include <cstring>
#include <numeric>

#include "core/cast_definition.h"
#include "core/error.h"
#include "core/number.h"
#include "targets/cpu/instruction_sets.h"
#include "testing.h"

namespace sardonyx::cpu {
namespace {

using definition::Exact;
using definition::real_dtypes;
using definition::value_of;
using Bytes = std::vector<std::byte>;

Bytes elements_of(DType dtype, const std::vector<uint64_t>& codes) {
  const size_t width = size_of(dtype);
  Bytes bytes(codes.size() * width);
  for (size_t i = 0; i < codes.size(); ++i) std::memcpy(&bytes[i * width], &codes[i], width);
  return bytes;
}

uint64_t code_at(DType dtype, const Bytes& elements, size_t index) {
  uint64_t code = 0;
  std::memcpy(&code, &elements[index * size_of(dtype)], size_of(dtype));
  return code;
}

Exact exact(Number number) {
  if (is_float(number.dtype)) return number.real();
  return number.dtype == DType::UInt64 ? Exact(static_cast<uint64_t>(number.bits)) : Exact(number.bits);
}

// The first difference in words, or nothing.
std::string check_pair(DType from, DType to, CastMode mode, const std::vector<uint64_t>& codes) {
  const Bytes source = elements_of(from, codes);
  Bytes result(codes.size() * size_of(to));
  Conversion(from, to, mode, Isa::Baseline)(source.data(), result.data(), std::ssize(codes));
  for (size_t i = 0; i < codes.size(); ++i) {
    const Exact want = definition::cast(value_of(from, codes[i]), is_float(from), to, mode);
    const uint64_t code = code_at(to, result, i);
    const Number number = convert(load_number(from, &codes[i]), to, mode);
    uint64_t stored = 0;
    store_number(number, &stored);
    const bool clean = info(to).bits >= 8 || code >> info(to).bits == 0;
    if (!clean || !definition::same(value_of(to, code), want) || !definition::same(exact(number), want) ||
        (stored != code && want == want)) {
      return cat("code ", codes[i], " should give ", double(want), ", but the loop gave code ", code,
                 " and the scalar ", number.real());
    }
  }
  for (const Isa isa : instruction_sets()) {
    Bytes other(result.size());
    Conversion(from, to, mode, isa)(source.data(), other.data(), std::ssize(codes));
    if (other != result) return cat(name_of(isa), " differs from the baseline");
  }
  return "";
}

TEST_CASE("Cast follows its definition on every narrow code and at every rounding boundary") {
  for (const DType from : real_dtypes()) {
    for (const DType to : real_dtypes()) {
      const std::vector<uint64_t> codes = definition::telling_codes(from, to);
      for (const CastMode mode : definition::modes_of(to)) {
        INFO(cat(from, " to ", to, ", saturate ", mode.saturate, ", round ", static_cast<int>(mode.round)));
        CHECK(check_pair(from, to, mode, codes) == "");
      }
    }
  }
}

TEST_CASE("A conversion of any length writes its own elements and no others") {
  constexpr std::byte kUntouched{0xa5};
  std::vector<uint64_t> codes(1100);
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = (i + 1) * 0x9e3779b97f4a7c15;
  for (const Isa isa : instruction_sets()) {
    for (const DType from : real_dtypes()) {
      const Bytes source = elements_of(from, codes);
      for (const DType to : real_dtypes()) {
        const Conversion conversion(from, to, {}, isa);
        Bytes whole(codes.size() * size_of(to));
        conversion(source.data(), whole.data(), std::ssize(codes));
        bool agrees = true;
        for (const int count : {0, 1, 3, 7, 8, 15, 17, 31, 33, 63, 64, 65, 511, 513, 1025}) {
          // No longer than it must be, so that a sanitizer sees a read past its end.
          const Bytes start(source.begin(), source.begin() + count * size_of(from));
          Bytes got(whole.size(), kUntouched);
          Bytes want = got;
          std::copy_n(whole.begin(), count * size_of(to), want.begin());
          conversion(start.data(), got.data(), count);
          agrees &= got == want;
        }
        INFO(cat(name_of(isa), ": ", from, " to ", to));
        CHECK(agrees);
      }
    }
  }
}

// Consecutive float32 codes, and what one conversion made of them.
struct Run {
  uint64_t first;
  DType to;
  CastMode mode;
  const Bytes& result;

  Exact wanted(size_t i) const {
    return definition::cast(value_of(DType::Float32, first + i), true, to, mode);
  }
  bool gave(size_t i, Exact want) const {
    return definition::same(value_of(to, code_at(to, result, i)), want);
  }

  // Rounding is monotonic, so where both ends should give one value, everything between them should.
  bool is_right(size_t low, Exact at_low, size_t high, Exact at_high) const {
    const size_t width = size_of(to);
    if (definition::same(at_low, at_high) &&
        std::memcmp(&result[low * width], &result[low * width] + width, (high - low) * width) == 0) {
      return gave(low, at_low);
    }
    if (high - low == 1) return gave(low, at_low) && gave(high, at_high);
    const size_t middle = (low + high) / 2;
    const Exact at_middle = wanted(middle);
    return is_right(low, at_low, middle, at_middle) && is_right(middle, at_middle, high, at_high);
  }
};

TEST_CASE("Every float32 value rounds to each narrow float as defined", "[.sweep]") {
  constexpr size_t kLength = 1 << 15;
  std::vector<uint32_t> source(kLength);
  Bytes result(2 * kLength);
  Bytes other(2 * kLength);
  const std::vector<Isa> isas = instruction_sets();
  for (uint64_t first = 0; first < uint64_t{1} << 32; first += kLength) {
    std::iota(source.begin(), source.end(), first);
    for (const DType to : real_dtypes()) {
      if (!is_float(to) || size_of(to) > 2) continue;
      for (const CastMode mode : definition::modes_of(to)) {
        Conversion(DType::Float32, to, mode, isas.back())(source.data(), result.data(), kLength);
        const Run run{first, to, mode, result};
        bool right = run.is_right(0, run.wanted(0), kLength - 1, run.wanted(kLength - 1));
        for (size_t i = 0; i + 1 < isas.size(); ++i) {
          Conversion(DType::Float32, to, mode, isas[i])(source.data(), other.data(), kLength);
          right &= std::memcmp(result.data(), other.data(), kLength * size_of(to)) == 0;
        }
        if (!right) FAIL(cat("wrong in the run from code ", first, " to ", to, ", saturate ", mode.saturate));
      }
    }
  }
  SUCCEED();
}

}  // namespace
}  // namespace sardonyx::cpu
