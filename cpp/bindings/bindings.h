// What the parts of the extension module share.
#pragma once

#include <pybind11/pybind11.h>

#include "core/tensor.h"

namespace sardonyx::bindings {

namespace py = pybind11;

// One at namespace scope adds its file's part to the module. Parts run in rising order.
struct Part {
  Part(int order, void (*bind)(py::module_&));
};

// Views a NumPy array, an sx.Tensor or a DLPack producer, copying only where the layout demands it. A
// scalar or nested list takes `hint` when its values fit. Anything else is an InputError.
Tensor to_tensor(py::handle data, DType hint = DType::Undefined);
// An array that shares a host tensor's memory; strings become an object array of str.
py::object to_numpy(const Tensor& tensor);
py::object to_python_tensor(Tensor tensor);  // an sx.Tensor

}  // namespace sardonyx::bindings
