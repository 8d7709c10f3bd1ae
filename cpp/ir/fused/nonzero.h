// NonZero: stream compaction, which a target may decline.
#pragma once

#include "ir/graph.h"

namespace sardonyx::ir {

// outputs[0][count, rank], int32 or int64: the coordinates of the nonzero elements of inputs[0], a real
// tensor with at least one axis, in row-major order. A kernel never writes more than `count` rows.
struct NonZero final : Primitive {
  std::string_view name() const override { return "NonZero"; }
};

// outputs[0], an int64 scalar: how many elements of inputs[0], a real tensor, are nonzero.
struct CountNonZero final : Primitive {
  std::string_view name() const override { return "CountNonZero"; }
};

// Each emits the primitive, or its decomposition where the target declines it.
Value count_nonzero(Value x);
Value nonzero(Value x, Dim count, DType dtype = DType::Int64);

}  // namespace sardonyx::ir
