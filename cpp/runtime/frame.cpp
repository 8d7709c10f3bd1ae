#include "runtime/frame.h"

namespace sardonyx::runtime {

Tensor ConstantView::tensor() const {
  Tensor whole = source->tensor();
  return {dtype, shape, strides, whole.data + offset * size_of(dtype), std::move(whole.buffer)};
}

bool ConstantView::operator==(const ConstantView& other) const {
  return source->key() == other.source->key() && dtype == other.dtype && shape == other.shape &&
         strides == other.strides && offset == other.offset;
}

}  // namespace sardonyx::runtime
