// Feeds and results, between Python and the engine.
#pragma once

#include <optional>

#include "bindings/bindings.h"
#include "core/object.h"

namespace sardonyx::bindings {

// What a model declares of an input.
struct InputType {
  ObjectKind kind = ObjectKind::None;  // None: it declares nothing, and takes any tensor
  bool is_optional = false;
  DType dtype = DType::Undefined;  // of a tensor or of a map's keys
  std::optional<Shape> shape;      // -1 where any extent will do
  std::vector<InputType> inner;    // of a sequence's items or of a map's values
};

// InputError, with `name` and `declared` (the type as text) in its message, if the data does not fit.
// A tensor on another device than `device` comes by way of the host.
Object to_object(py::handle data, const InputType& type, const std::string& name, const std::string& declared,
                 Device device);
py::object to_python(const Object& object, bool as_tensors);

// Shares a Python object with C++ code that may drop it without holding the GIL.
std::shared_ptr<py::object> share(py::object object);

}  // namespace sardonyx::bindings
