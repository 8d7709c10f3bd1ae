#include "targets/cuda/part.h"

#include <algorithm>

namespace sardonyx::cuda {

Part& Part::argument(std::string_view text) {
  type_.append(has_arguments_ ? ", " : "<").append(text);
  has_arguments_ = true;
  return *this;
}

Part& Part::argument(const Expression& expression) {
  definitions_.push_back(&expression.definition);
  return argument(expression.name);
}

Part& Part::word(int64_t value) {
  words_.push_back(value);
  return *this;
}

Part& Part::words(std::initializer_list<int64_t> values) {
  words_.insert(words_.end(), values);
  return *this;
}

Part& Part::pointer(const std::byte* address) {
  pointers_.push_back(words_.size());
  return word(std::bit_cast<int64_t>(address));
}

// Nothing is divided by an empty extent. One past 31 bits is divided by in 64, without the multiplier.
Part& Part::extent(int64_t size) {
  const uint64_t divisor = std::clamp<int64_t>(size, 1, INT32_MAX), shift = ceil_log2(divisor);
  const uint64_t multiplier = (((uint64_t{1} << shift) - divisor) << 32) / divisor + 1;
  return words({std::max<int64_t>(size, 1), static_cast<int64_t>(shift << 32 | multiplier)});
}

Part& Part::fields_of(const Part& part) {
  for (const size_t pointer : part.pointers_) pointers_.push_back(words_.size() + pointer);
  words_.insert(words_.end(), part.words_.begin(), part.words_.end());
  definitions_.insert(definitions_.end(), part.definitions_.begin(), part.definitions_.end());
  return *this;
}

}  // namespace sardonyx::cuda
