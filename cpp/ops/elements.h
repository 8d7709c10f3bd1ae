// Inputs and formulas that are a single element.
#pragma once

#include "ir/build.h"

namespace sardonyx::ops {

inline ir::Value zeros(const ir::Dims& shape, DType dtype) { return full(shape, 0, dtype); }

// The element of an input that must have just one, without axes.
inline ir::Value only_element(ir::Value x, std::string_view name) {
  require(x.size() == 1, name, " must have one element, got ", x);
  return reshape(x, {});
}

// The answer of a bool formula, guarded.
inline bool holds(ir::Scalar condition) { return condition.pin().bits != 0; }

}  // namespace sardonyx::ops
