#include "ir/value.h"

#include <algorithm>

#include "core/error.h"
#include "ir/graph.h"

namespace sardonyx::ir {

ObjectKind Value::kind() const { return storage().object; }

int Value::axis(int64_t axis) const {
  require(axis >= -rank() && axis < rank(), "axis ", axis, " is out of range for ", *this);
  return normalize_axis(axis, rank());
}

int normalize_axis(int64_t axis, int rank) {
  require(axis >= -rank && axis < rank, "axis ", axis, " is out of range for rank ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<int> normalize_axes(const std::vector<int64_t>& axes, int rank) {
  std::vector<int> normalized;
  for (const int64_t axis : axes) {
    const int position = normalize_axis(axis, rank);
    require(std::find(normalized.begin(), normalized.end(), position) == normalized.end(),
            "axes must be distinct, got ", axes);
    normalized.push_back(position);
  }
  return normalized;
}

bool same(Value a, Value b) {
  if (&a.storage() != &b.storage() || a.dtype() != b.dtype()) return false;
  if (!same(a.shape(), b.shape()) || !same(a.offset(), b.offset())) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (!same(a.dim(axis), 1) && !same(a.strides()[axis], b.strides()[axis])) return false;
  }
  return true;
}

std::string to_text(Value value) {
  if (!value) return "nothing";
  if (value.kind() != ObjectKind::Tensor) return sardonyx::to_text(value.kind());
  return describe_type(value.dtype(), hints(value.shape()));
}

}  // namespace sardonyx::ir
