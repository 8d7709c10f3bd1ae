// Loops that combine many elements of one compute type, or find the largest.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/codes.h"

namespace sardonyx::cpu {

enum class Combination : uint8_t { Sum, Product, Max, Min };

// Rows of adjacent elements.
struct Rows {
  const void* data;
  int64_t pitch;  // in elements
  int64_t count;
  int64_t length;
};

struct CombineLoops {
  // result[i] combines the elements of row i.
  void (*along)(const Rows& rows, void* result);
  // result[i * rows.length + j] combines element j of row i, and the same at each of the next `depth` - 1
  // multiples of `step` elements, in that order. With `resume` it starts from what `result` holds.
  void (*across)(const Rows& rows, int64_t depth, int64_t step, void* result, bool resume);
};

// A key is a signed integer of its element's width that sorts as the element does, with -0 equal to 0.
enum class KeyOrder : uint8_t {
  Ascending,           // NaN is the largest
  Descending,          // the reverse, so NaN is the smallest
  DescendingAfterNan,  // the same, but NaN is still the largest
};

// The first largest key so far.
struct Leader {
  int64_t key = INT64_MIN;
  int64_t position = 0;
};

struct KeyLoops {
  void (*to_keys)(const void* elements, void* keys, int64_t count, KeyOrder order);
  // leaders[i] meets the keys of row i, whose positions count from `first`.
  void (*lead_along)(const Rows& keys, int64_t first, Leader* leaders);
  // leaders[j] meets key j of each row. The rows' positions count from `first`.
  void (*lead_across)(const Rows& keys, int64_t first, Leader* leaders);
  // The first position in [begin, end) whose key is above the threshold, else `end`.
  int64_t (*find_above)(const void* keys, int64_t begin, int64_t end, int64_t threshold);
};

struct ReduceLoops {
  CombineLoops (*combine)(Combination op, DType compute);  // bytes have only `across`, for Max
  KeyLoops (*keys)(DType compute);
};

}  // namespace sardonyx::cpu
