// Buffers over memory that another library owns.
#include <atomic>

#include "bindings/exchange.h"

namespace sardonyx::bindings {
namespace {

// References that were dropped without the GIL wait here. Taking the GIL on the spot could deadlock with
// a lock that the dropping thread holds.
struct Orphan {
  PyObject* object;
  Orphan* next;
};
std::atomic<Orphan*> orphans;

int release_orphans(void* /*unused*/) {
  for (Orphan* next = orphans.exchange(nullptr); next;) {
    const std::unique_ptr<Orphan> orphan(next);
    next = orphan->next;
    Py_DECREF(orphan->object);
  }
  return 0;
}

void release(PyObject* object) {
  if (!Py_IsInitialized()) return;
  if (PyGILState_Check()) {
    Py_DECREF(object);
    return;
  }
  auto* orphan = new Orphan{object, nullptr};
  Orphan* first = orphans.load();
  do {
    orphan->next = first;
  } while (!orphans.compare_exchange_weak(first, orphan));
  if (!first) Py_AddPendingCall(release_orphans, nullptr);
}

struct PythonBuffer : Buffer {
  PyObject* object = nullptr;
  ~PythonBuffer() { release(object); }
};

}  // namespace

std::shared_ptr<Buffer> buffer_holding(py::handle object) {
  // Pending calls run only on the main thread, which may be blocked for good.
  if (orphans.load(std::memory_order_relaxed)) release_orphans(nullptr);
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
