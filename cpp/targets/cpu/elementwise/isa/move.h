// Loops that move elements without looking at them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sardonyx::cpu {

// An element of 16 bytes.
struct WideElement {
  uint64_t halves[2];
};

// In elements.
struct BlockStrides {
  int64_t row;
  int64_t column;
};

using CopyBlock = void (*)(const void* from, BlockStrides from_strides, void* to, BlockStrides to_strides,
                           int64_t rows, int64_t columns);

struct MoveLoops {
  // By the base-2 logarithm of the element's width. Transposes are done in registers.
  CopyBlock copy_block[5];
};

}  // namespace sardonyx::cpu
