// Softmax and normalisation of rows of float32 or float64.
#pragma once

#include "targets/cpu/reduce/isa/reduce.h"

namespace sardonyx::cpu {

// Each writes dense rows. `result` may be the input, if that is dense.
struct RowLoops {
  void (*softmax[2])(const Rows& rows, void* result, bool logarithm);
  void (*normalize[2])(const Rows& rows, void* result, bool center, double epsilon);
  // In place, down each column of a dense [length, width] block. The width is a multiple of 16.
  void (*softmax_down[2])(void* block, int64_t length, int64_t width, bool logarithm);
};

}  // namespace sardonyx::cpu
