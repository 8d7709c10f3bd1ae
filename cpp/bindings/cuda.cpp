// The CUDA target's two ties to Python: finding NVIDIA's libraries, and compiling kernels for tests.
#include "bindings/bindings.h"
#include "targets/cuda/nvidia/nvidia.h"

namespace sardonyx::bindings {
namespace {

std::string find_library(const char* name) {
  const py::gil_scoped_acquire locked;
  return py::module_::import("sardonyx._cuda").attr("find_library")(name).cast<std::string>();
}

std::string nvrtc_log(const std::string& source, int architecture) {
  return cuda::compile_with_nvrtc(source, architecture).log;
}

const Part part(50, [](py::module_& module) {
  cuda::library_finder = find_library;
  module.def("nvrtc_log", nvrtc_log, py::call_guard<py::gil_scoped_release>());
});

}  // namespace
}  // namespace sardonyx::bindings
