#include "ir/zero_points.h"

#include <algorithm>

#include "ir/build.h"
#include "ir/graph.h"

namespace sardonyx::ir {

bool is_zero(Value zero_point) {
  if (!zero_point) return true;
  if (const std::optional<Number> number = uniform_constant(zero_point)) return number->real() == 0;
  if (!zero_point.storage().constant || !is_integer(zero_point.dtype())) return false;
  const Tensor tensor = zero_point.storage().constant->tensor();
  return std::all_of(tensor.data, tensor.data + tensor.bytes(),
                     [](std::byte b) { return b == std::byte{0}; });
}

}  // namespace sardonyx::ir
