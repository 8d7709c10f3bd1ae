// Tensors as memory with a fixed address, which is what ONNX Runtime's values are.
#include <pybind11/stl.h>

#include "bindings/exchange.h"
#include "core/error.h"
#include "runtime/appending.h"

namespace sardonyx::bindings {
namespace {

// The caller vouches for the memory.
Tensor tensor_at(uintptr_t address, py::handle dtype, const Shape& shape, const std::string& target) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  Tensor tensor{to_dtype(dtype), shape, dense_strides(shape), reinterpret_cast<std::byte*>(address)};
  if (tensor.dtype == DType::String || info(tensor.dtype).bits < 8)
    fail(ErrorKind::Unsupported, "elements of ", tensor.dtype,
         " cannot be bound by address. Bind an OrtValue.");
  const int alignment = size_of(tensor.dtype) / (is_complex(tensor.dtype) ? 2 : 1);
  if (tensor.size() > 0 && (address == 0 || address % alignment != 0))
    fail(ErrorKind::Input, "expected the aligned address of ", tensor, ", got ", address, ".");
  lend(tensor, std::make_shared<Buffer>(Buffer{.device = device_of(target)}));
  return tensor;
}

// A run's result, in dense memory that no other result shares, now or later.
Tensor unshared(const Tensor& result) {
  const bool is_alone = result.buffer.use_count() == 1 && !runtime::has_spare_room(result.buffer);
  Tensor tensor = is_alone && result.is_dense() ? result : dense_copy(result, result.device());
  tensor.buffer->borrowed = true;  // so that a run which passes it through makes a copy
  return tensor;
}

void overwrite(const Tensor& to, const Tensor& from) {
  if (from.dtype != to.dtype || from.shape != to.shape)
    fail(ErrorKind::Input, "expected ", to, ", got ", from, ".");
  if (to.buffer->read_only) fail(ErrorKind::Input, "its memory is read-only.");
  ensure(to.dtype != DType::String, "strings cannot be overwritten");
  if (from.data == to.data && from.strides == to.strides) return;
  const Buffer &source = *from.buffer, &place = *to.buffer;
  const bool overlaps = source.data < place.data + place.bytes && place.data < source.data + source.bytes;
  copy_into(overlaps ? dense_copy(from, from.device()) : from, to);
}

void bind_memory(py::module_& module) {
  module.def("tensor_at", tensor_at);
  module.def("address_of", [](const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data); });
  module.def("is_dense", &Tensor::is_dense);
  module.def("unshared", unshared);
  module.def("overwrite", overwrite);
  module.def("donated", runtime::donated);
}

const Part kMemoryPart(2, bind_memory);

}  // namespace

Tensor& set_apart(Tensor& tensor) {
  if (!runtime::has_spare_room(tensor.buffer)) return tensor;
  if (tensor.buffer.use_count() > 1) return tensor = dense_copy(tensor, tensor.device());
  tensor.buffer = runtime::without_spare_room(tensor.buffer);
  return tensor;
}

}  // namespace sardonyx::bindings
