#include "ops/host/text.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <climits>
#include <clocale>
#include <cmath>
#include <cstdlib>
#include <cwchar>
#include <cwctype>
#include <memory>

#include "core/error.h"

namespace sardonyx::ops {
namespace {

constexpr std::string_view kWhiteSpace = " \t\n\v\f\r";

std::string_view without_leading_space(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kWhiteSpace), text.size()));
}

template <class T>
bool parses(std::string_view text, T& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

}  // namespace

std::string format_number(Number number) {
  if (number.dtype == DType::UInt64) return std::to_string(static_cast<uint64_t>(number.bits));
  if (!is_float(number.dtype)) return std::to_string(number.bits);
  const double real = number.real();
  if (!std::isfinite(real)) return std::isnan(real) ? "NaN" : real > 0 ? "INF" : "-INF";
  char text[400];  // the smallest double has 324 decimal places
  const auto write = [&](auto value) {
    return std::to_chars(text, std::end(text), value, std::chars_format::fixed);
  };
  return {text, (number.dtype == DType::Float64 ? write(real) : write(static_cast<float>(real))).ptr};
}

Number parse_number(std::string_view text, DType dtype, CastMode mode) {
  std::string_view digits = without_leading_space(text.substr(0, text.find_last_not_of(kWhiteSpace) + 1));
  if (digits.starts_with('+') && !digits.starts_with("+-")) digits.remove_prefix(1);
  if (is_integer(dtype)) {
    // A double would lose the last digits of a 64-bit integer that is written with a fraction.
    const size_t point = digits.find_last_not_of("0123456789");
    const bool has_fraction = size_of(dtype) == 8 && point < digits.size() && digits[point] == '.';
    const std::string_view head = has_fraction ? digits.substr(0, point) : digits;
    if (int64_t whole = 0; parses(head, whole)) return convert(Number::of(whole), dtype);
    if (uint64_t whole = 0; parses(head, whole))
      return convert({DType::UInt64, static_cast<int64_t>(whole)}, dtype);
  }
  if (float real = 0; dtype == DType::Float32 && parses(digits, real))
    return convert(Number::of(double{real}), dtype);
  double real = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), real);
  if (error == std::errc::result_out_of_range) {  // it is infinity or zero, but only strtod says which
    static const locale_t plain = newlocale(LC_NUMERIC_MASK, "C", nullptr);
    real = strtod_l(std::string(digits).c_str(), nullptr, plain);
  }
  if (error != std::errc::invalid_argument && end == digits.data() + digits.size())
    return convert(Number::of(real), dtype, mode);
  fail(ErrorKind::Input, "expected the text of a number, got '", text, "'");
}

std::string change_case(std::string_view text, bool upper) {
  static const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  if (!utf8) fail(ErrorKind::Unsupported, "changing the case of text needs the system's C.UTF-8 locale");
  const std::unique_ptr<std::remove_pointer_t<locale_t>, decltype(&uselocale)> restore(uselocale(utf8),
                                                                                       uselocale);
  std::string changed;
  while (!text.empty()) {
    std::mbstate_t state{};
    wchar_t letter = 0;
    char bytes[MB_LEN_MAX];
    const auto byte = static_cast<unsigned char>(text[0]);
    const size_t length = byte <= SCHAR_MAX ? 0 : std::mbrtowc(&letter, text.data(), text.size(), &state);
    if (length == 0 || length > text.size()) {  // ASCII, or a byte that is no UTF-8 and has no case
      changed += static_cast<char>(upper ? std::toupper(byte) : std::tolower(byte));
      text.remove_prefix(1);
      continue;
    }
    changed.append(bytes, std::wcrtomb(bytes, upper ? std::towupper(letter) : std::towlower(letter), &state));
    text.remove_prefix(length);
  }
  return changed;
}

std::vector<std::string_view> split_text(std::string_view text, std::string_view delimiter,
                                         int64_t most_splits) {
  std::vector<std::string_view> parts;
  while (true) {
    if (delimiter.empty()) {
      text = without_leading_space(text);
      if (text.empty()) return parts;
    }
    const size_t end = delimiter.empty() ? text.find_first_of(kWhiteSpace) : text.find(delimiter);
    if (end == std::string_view::npos || std::ssize(parts) == most_splits) break;
    parts.push_back(text.substr(0, end));
    text.remove_prefix(end + delimiter.size());
  }
  parts.push_back(text);
  return parts;
}

}  // namespace sardonyx::ops
