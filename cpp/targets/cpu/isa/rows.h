// Softmax and normalisation of rows of float32 or float64.
#pragma once

#include "targets/cpu/isa/reduce.h"

namespace sardonyx::cpu {

// Each writes dense rows. `result` may be the input, if that is dense.
struct RowLoops {
  void (*softmax[2])(const Rows& rows, void* result, bool logarithm);
  void (*normalize[2])(const Rows& rows, void* result, bool center, double epsilon);
};

}  // namespace sardonyx::cpu
