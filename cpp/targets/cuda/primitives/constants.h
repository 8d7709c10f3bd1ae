// Constants in the form in which a kernel reads them, uploaded once and shared by all plans.
#pragma once

#include "targets/cuda/stream.h"

namespace sardonyx::cuda {

// A view of a constant whose sizes are static.
struct ConstantView {
  // Of x's last `axes` axes, if they are such a view and x is the same along all its others.
  static std::optional<ConstantView> of(ir::Value x, int axes);

  Tensor on_host() const;
  // What `make` gives for on_host(), or else that itself, dense on the device. `form` names what `make` does.
  std::shared_ptr<Buffer> upload(Stream& stream, std::string_view form = "",
                                 const std::function<Tensor(const Tensor&)>& make = nullptr) const;

  const ir::Constant* source;
  DType dtype;
  Shape shape, strides;
  int64_t offset;
};

// A dense argument in an uploaded buffer, which the dispatch's kernels may then read.
Argument held_argument(Dispatch& dispatch, const Buffer& buffer, DType dtype, const Shape& shape);

}  // namespace sardonyx::cuda
