// What the files behind sx.Tensor share: dtypes, other libraries' arrays, and copies between targets.
#pragma once

#include <string>

#include "bindings/bindings.h"

namespace sardonyx::bindings {

// An sx.DType, its name, or a NumPy, ml_dtypes or PyTorch dtype.
DType to_dtype(py::handle dtype);
py::object to_python_dtype(DType dtype);

bool is_numpy_array(py::handle data);
Tensor from_numpy(py::handle array);

// Consumes a DLPack capsule, versioned or not.
Tensor from_dlpack(py::handle capsule);
// Adds __dlpack__ and __dlpack_device__.
void bind_dlpack(py::class_<Tensor>& tensor_class);

// Gives a host or device tensor a borrowed buffer that spans its elements. `buffer` releases the memory.
void lend(Tensor& tensor, std::shared_ptr<Buffer> buffer);
// A buffer that holds a reference to a Python object, and may be dropped on any thread.
std::shared_ptr<Buffer> buffer_holding(py::handle object);

// These are called with the GIL, and release it while they copy.
Device device_of(const std::string& target);
void copy_into(const Tensor& from, const Tensor& to);  // of one dtype and shape
Tensor dense_copy(const Tensor& tensor, Device device);
// A tensor that grew shares memory with its past and its future. Before a user may write there, this gives it
// memory of its own.
Tensor& set_apart(Tensor& tensor);
Tensor dense_on_host(const Tensor& tensor);  // the tensor itself, if it is that already

}  // namespace sardonyx::bindings
