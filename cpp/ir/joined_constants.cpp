#include "ir/joined_constants.h"

#include <cstring>

#include "core/error.h"

namespace sardonyx::ir {
namespace {

// Between tensors of one shape that are dense but for their first axis.
void copy_rows(const Tensor& from, const Tensor& to) {
  const int64_t width = size_of(from.dtype), length = element_count(std::span(from.shape).subspan(1));
  for (int64_t row = 0; row < from.shape[0]; ++row)
    std::memcpy(to.data + row * to.strides[0] * width, from.data + row * from.strides[0] * width,
                length * width);
}

std::shared_ptr<Constant> deferred_join(const std::vector<std::shared_ptr<const Constant>>& parts, int axis) {
  std::vector<Tensor> sources;
  Shape shape = parts[0]->shape();
  shape[axis] = 0;
  for (const auto& part : parts) {
    sources.push_back(part->tensor());
    shape[axis] += part->shape()[axis];
  }
  return std::make_shared<Constant>(parts[0]->dtype(), shape, [sources, shape, axis] {
    Tensor whole = Tensor::empty(sources[0].dtype, shape);
    int64_t start = 0;
    for (const Tensor& source : sources) {
      copy_rows(source, whole.narrowed(axis, start, source.shape[axis]));
      start += source.shape[axis];
    }
    return whole;
  });
}

}  // namespace

std::shared_ptr<const Constant> join_constants(const std::vector<std::shared_ptr<const Constant>>& parts,
                                               int axis) {
  std::string name = cat("joined along ", axis);
  for (const auto& part : parts) name += cat(" ", part->key().size(), ":", part->key());
  const auto whole = parts[0]->derived<Constant>(name, [&] { return deferred_join(parts, axis); });
  int64_t start = 0;
  for (const auto& part : parts) {
    part->release([whole, axis, start, shape = part->shape()] {
      Tensor restored = Tensor::empty(whole->dtype(), shape);
      copy_rows(whole->tensor().narrowed(axis, start, shape[axis]), restored);
      return restored;
    });
    start += part->shape()[axis];
  }
  return whole;
}

}  // namespace sardonyx::ir
