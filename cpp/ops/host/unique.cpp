#include "ops/host/unique.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "core/number.h"
#include "core/strings.h"

namespace sardonyx::ops {
namespace {

constexpr uint64_t kSignBit = uint64_t{1} << 63;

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
  const auto bytes_of = [&](int64_t row) {
    return std::string_view(reinterpret_cast<const char*>(keys.data() + row * width),
                            width * sizeof(uint64_t));
  };
  // Open addressing, since a node for each group would take longer than sorting all the rows.
  std::vector<int64_t> slots(std::bit_ceil<uint64_t>(2 * count), -1), first_rows, group_of_row(count);
  for (int64_t row = 0; row < count; ++row) {
    size_t slot = std::hash<std::string_view>()(bytes_of(row));
    while (slots[slot &= slots.size() - 1] >= 0 && bytes_of(first_rows[slots[slot]]) != bytes_of(row)) ++slot;
    if (slots[slot] < 0) {
      slots[slot] = std::ssize(first_rows);
      first_rows.push_back(row);
    }
    group_of_row[row] = slots[slot];
  }
  std::vector<int64_t> places(first_rows.size()), sizes(first_rows.size());
  if (sorted) {
    std::ranges::stable_sort(first_rows, [&](int64_t a, int64_t b) {
      const uint64_t *left = keys.data() + a * width, *right = keys.data() + b * width;
      return std::lexicographical_compare(left, left + width, right, right + width);
    });
  }
  for (int64_t place = 0; place < std::ssize(first_rows); ++place)
    places[group_of_row[first_rows[place]]] = place;
  for (int64_t& group : group_of_row) ++sizes[group = places[group]];
  return {vector_of(first_rows), vector_of(group_of_row), vector_of(sizes)};
}

}  // namespace sardonyx::ops
