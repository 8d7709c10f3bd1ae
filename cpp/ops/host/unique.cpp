#include "ops/host/unique.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>

#include "core/number.h"
#include "core/strings.h"

namespace sardonyx::ops {
namespace {

constexpr uint64_t kSignBit = uint64_t{1} << 63;
constexpr int64_t kCachedRows = 16 << 10;  // which stay in L2

uint64_t order_key(Number number) {
  if (!is_float(number.dtype)) return is_signed_integer(number.dtype) ? number.bits ^ kSignBit : number.bits;
  if (std::isnan(number.real())) return UINT64_MAX;
  const auto bits = std::bit_cast<uint64_t>(number.real() + 0.0);  // -0 is 0
  return bits & kSignBit ? ~bits : bits | kSignBit;
}

// Integers that compare as the elements do; two for a complex number.
std::vector<uint64_t> order_keys(const Tensor& tensor) {
  std::vector<uint64_t> keys;
  if (tensor.dtype == DType::String) {
    std::map<std::string_view, uint64_t> ranks;
    for (const StringHandle handle : tensor.elements<StringHandle>()) ranks[text_of(handle)];
    uint64_t next = 0;
    for (auto& entry : ranks) entry.second = next++;
    for (const StringHandle handle : tensor.elements<StringHandle>()) keys.push_back(ranks[text_of(handle)]);
    return keys;
  }
  const DType part = tensor.dtype == DType::Complex64    ? DType::Float32
                     : tensor.dtype == DType::Complex128 ? DType::Float64
                                                         : tensor.dtype;
  const size_t width = size_of(part);
  keys.resize(tensor.bytes() / width);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = order_key(load_number(part, tensor.data + i * width));
  return keys;
}

Tensor vector_of(const std::vector<int64_t>& numbers) {
  return Tensor::of(DType::Int64, {std::ssize(numbers)}, numbers);
}

}  // namespace

Groups group_rows(const Tensor& rows, bool sorted) {
  const int64_t count = rows.shape[0];
  const std::vector<uint64_t> keys = order_keys(rows);
  const int64_t width = count == 0 ? 0 : std::ssize(keys) / count;
  const auto precedes = [&](int64_t a, int64_t b) {
    const uint64_t *left = keys.data() + a * width, *right = keys.data() + b * width;
    return std::lexicographical_compare(left, left + width, right, right + width);
  };
  const auto bytes_of = [&](int64_t row) {
    return std::string_view(reinterpret_cast<const char*>(keys.data() + row * width),
                            width * sizeof(uint64_t));
  };
  // A row that repeats one in a small cache needs no sorting, and labels or ids mostly do.
  std::vector<int64_t> cache(std::bit_floor<uint64_t>(std::min(count, kCachedRows))), order, leader(count);
  for (int64_t row = 0; row < count; ++row) {
    int64_t& cached = cache[std::hash<std::string_view>()(bytes_of(row)) & (cache.size() - 1)];
    if (row == 0 || bytes_of(cached) != bytes_of(row)) order.push_back(cached = row);
    leader[row] = cached;
  }
  std::stable_sort(order.begin(), order.end(), precedes);
  for (size_t i = 1; i < order.size(); ++i) {
    if (!precedes(order[i - 1], order[i])) leader[order[i]] = leader[order[i - 1]];
  }
  if (!sorted) {
    order.resize(count);
    std::iota(order.begin(), order.end(), 0);
  }
  std::vector<int64_t> first_rows, group_of_row(count);
  for (const int64_t row : order) {
    if (leader[row] != row) continue;
    group_of_row[row] = std::ssize(first_rows);
    first_rows.push_back(row);
  }
  // A leader comes before those that follow it.
  std::vector<int64_t> sizes(first_rows.size());
  for (int64_t row = 0; row < count; ++row) ++sizes[group_of_row[row] = group_of_row[leader[row]]];
  return {vector_of(first_rows), vector_of(group_of_row), vector_of(sizes)};
}

}  // namespace sardonyx::ops
