// Buffers over memory that another library owns.
#include "bindings/exchange.h"
#include "bindings/gil.h"

namespace sardonyx::bindings {
namespace {

struct PythonBuffer : Buffer {
  PyObject* object = nullptr;
  ~PythonBuffer() { drop_reference(object); }
};

}  // namespace

std::shared_ptr<Buffer> buffer_holding(py::handle object) {
  auto buffer = std::make_shared<PythonBuffer>();
  buffer->object = object.inc_ref().ptr();
  return buffer;
}

void lend(Tensor& tensor, std::shared_ptr<Buffer> buffer) {
  const bool empty = tensor.size() == 0;
  int64_t lowest = 0;
  int64_t highest = 0;
  for (int axis = 0; axis < tensor.rank() && !empty; ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis];
    (reach < 0 ? lowest : highest) += reach;
  }
  const int64_t width = size_of(tensor.dtype);
  buffer->data = tensor.data + lowest * width;
  buffer->bytes = empty ? 0 : (highest - lowest + 1) * width;
  buffer->borrowed = true;
  tensor.buffer = std::move(buffer);
}

}  // namespace sardonyx::bindings
