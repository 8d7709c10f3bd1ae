// One loop over a tile for each scalar function and compute type.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/codes.h"

namespace sardonyx::cpu {

struct TileView {
  const std::byte* data;
  int64_t pitch;  // bytes from row to row
  bool repeats;   // each row is one element, repeated
};

// Rows have at least `min_columns` elements. A loop may compute an element twice, so the result overlaps no
// argument unless rows are whole vectors. Bools are int32s that hold 0 or 1.
using TileLoop = void (*)(const TileView* arguments, std::byte* result, int64_t result_pitch, int64_t rows,
                          int64_t columns);

struct ElementwiseLoops {
  int64_t min_columns;
  // Null if there is no such function, or if it is a Link. `compute` is the type of the last argument.
  TileLoop (*find)(ScalarOp op, DType compute);
  // On bools and narrow integers as they are stored, where that gives the same. Otherwise null.
  TileLoop (*find_narrow)(ScalarOp op, DType dtype);
};

}  // namespace sardonyx::cpu
