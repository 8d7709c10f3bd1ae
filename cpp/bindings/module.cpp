// The extension module's entry point, and the translation of errors.
#include <map>

#include "bindings/bindings.h"
#include "core/error.h"

namespace sardonyx::bindings {
namespace {

std::multimap<int, void (*)(py::module_&)>& parts() {
  static auto& all = *new std::multimap<int, void (*)(py::module_&)>;
  return all;
}

void raise_in_python(ErrorKind kind, std::string_view message) {
  // In the order of ErrorKind.
  constexpr const char* kClasses[] = {"ModelError",  "UnsupportedError", "InputError",
                                      "TargetError", "OutOfMemoryError", "Error"};
  const py::object type = py::module_::import("sardonyx._errors").attr(kClasses[static_cast<int>(kind)]);
  // A message may quote a name from the model that is not valid UTF-8.
  const py::object text = py::bytes(message).attr("decode")("utf-8", "replace");
  PyErr_SetObject(type.ptr(), text.ptr());
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    raise_in_python(error.kind(), error.what());
  } catch (const std::bad_alloc&) {
    raise_in_python(ErrorKind::OutOfMemory, "the host is out of memory");
  }
}

}  // namespace

Part::Part(int order, void (*bind)(py::module_&)) { parts().emplace(order, bind); }

}  // namespace sardonyx::bindings

PYBIND11_MODULE(_core, module) {
  pybind11::register_local_exception_translator(sardonyx::bindings::translate);
  for (const auto& part : sardonyx::bindings::parts()) part.second(module);
}
