// An edge of the primitive graph: a strided view of some storage.
//
// Reshapes, transposes, slices and broadcasts are not nodes. They only make another view, so different
// spellings of one rearrangement come out the same, and kernels read through the strides.
#pragma once

#include <string>
#include <vector>

#include "core/object.h"
#include "ir/dim.h"

namespace sardonyx::ir {

struct Storage;

struct View {
  Storage* storage;
  DType dtype;
  Dims shape;
  Dims strides;  // in elements of dtype
  Dim offset;
};

// A handle to an immutable view that its Graph owns.
class Value {
 public:
  Value() = default;  // absent
  explicit Value(const View* view) : view_(view) {}
  explicit operator bool() const { return view_ != nullptr; }

  ObjectKind kind() const;
  DType dtype() const { return view_->dtype; }
  const Dims& shape() const { return view_->shape; }
  const Dims& strides() const { return view_->strides; }
  Dim offset() const { return view_->offset; }
  Storage& storage() const { return *view_->storage; }
  int rank() const { return static_cast<int>(view_->shape.size()); }
  // Turns an axis that may count from the end into one that does not. ModelError if out of range.
  int axis(int64_t axis) const;
  Dim dim(int64_t axis) const { return view_->shape[this->axis(axis)]; }
  Dim size() const { return product(view_->shape); }

 private:
  const View* view_ = nullptr;
};
using Values = std::vector<Value>;

int normalize_axis(int64_t axis, int rank);
// In the order given. ModelError for an axis that is out of range or repeated.
std::vector<int> normalize_axes(const std::vector<int64_t>& axes, int rank);

// Whether the two are known to be the same elements in the same arrangement.
bool same(Value a, Value b);
std::string to_text(Value value);  // its type with the present sizes: float32[1, 512]

}  // namespace sardonyx::ir
