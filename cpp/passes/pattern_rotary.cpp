// The quarter turn in a rotary embedding, concat(-x2, x1), as a view that swaps the two times a sign. It then
// fuses with the products around it, whether x1 and x2 are halves or alternate elements.
#include "passes/matching.h"

namespace sardonyx::passes {

using namespace ir;

Value match_rotation(const Node& node) {
  const Storage& storage = node.outputs[0].storage();
  if (node.inputs.size() != 2 || !is_float(storage.dtype) || size_of(storage.dtype) < 2) return {};
  const Values negated = arguments_of(node.inputs[0], ScalarOp::Negate);
  if (negated.empty()) return {};
  const Value first = negated[0], second = node.inputs[1];
  const Value shifted = strided(second, second.shape(), second.strides(), first.offset());
  if (!same(first, shifted) || first.rank() != std::ssize(storage.shape) || first.rank() == kMaxRank)
    return {};

  const Value whole = whole_of(node.outputs[0].storage());
  for (int axis = 0; axis < first.rank(); ++axis) {
    const Dim half = first.dim(axis);
    if (!half.is_static() || !same(storage.shape[axis], half * 2)) continue;
    if (!same(node.outputs[0], slice(whole, axis, 0, half)) ||
        !same(node.outputs[1], slice(whole, axis, half, half)))
      continue;
    Dims shape = first.shape(), strides = first.strides();
    shape.insert(shape.begin() + axis, 2);
    strides.insert(strides.begin() + axis, second.offset() - first.offset());
    const Value signs = along_axis(cast(from_dims({-1, 1}), storage.dtype), axis, first.rank() + 1);
    return try_reshape(strided(first, shape, strides, first.offset()) * signs, storage.shape);
  }
  return {};
}

}  // namespace sardonyx::passes
