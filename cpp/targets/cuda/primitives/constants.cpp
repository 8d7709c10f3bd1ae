#include "targets/cuda/primitives/constants.h"

#include "ir/layout.h"

namespace sardonyx::cuda {

std::optional<ConstantView> ConstantView::of(ir::Value x, int axes) {
  if (!x.storage().constant || !x.offset().is_static()) return {};
  ConstantView view{x.storage().constant.get(), x.dtype(), {}, {}, x.offset().hint()};
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis < x.rank() - axes) {
      if (!ir::is_broadcast(x, axis)) return {};
      continue;
    }
    if (!x.dim(axis).is_static() || !x.strides()[axis].is_static()) return {};
    view.shape.push_back(x.dim(axis).hint());
    view.strides.push_back(x.strides()[axis].hint());
  }
  return view;
}

Tensor ConstantView::on_host() const {
  const Tensor whole = source->tensor();
  return {dtype, shape, strides, whole.data + offset * size_of(dtype), whole.buffer};
}

std::shared_ptr<Buffer> ConstantView::upload(Stream& stream, std::string_view form,
                                             const std::function<Tensor(const Tensor&)>& make) const {
  // All of a constant as it is stored has the name under which the executor uploads it.
  const bool is_as_stored =
      !make && Tensor{dtype, shape, strides}.is_dense() &&
      element_count(shape) * size_of(dtype) == element_count(source->shape()) * size_of(source->dtype());
  const std::string name =
      to_text(stream.device()) + (is_as_stored ? "" : cat(" ", form, " ", dtype, shape, strides, offset));
  return source->derived<Buffer>(name, [&] {
    const Tensor from = make ? make(on_host()) : on_host();
    std::shared_ptr<Buffer> buffer = stream.allocate(from.bytes());
    stream.copy(from, Tensor::over(buffer, from.dtype, from.shape));
    stream.synchronize();  // another plan may find it at once
    return buffer;
  });
}

Argument held_argument(Dispatch& dispatch, const Buffer& buffer, DType dtype, const Shape& shape) {
  Argument argument = dense_argument(dtype, shape, buffer.data);
  dispatch.allow(argument, false);
  return argument;
}

}  // namespace sardonyx::cuda
