// The CUDA target's two ties to Python: finding NVIDIA's libraries, and compiling kernels for tests.
#include "bindings/gil.h"
#include "targets/cuda/nvidia/nvidia.h"

namespace sardonyx::bindings {
namespace {

std::string find_library(const char* name) {
  const WithGil locked;
  // Unlike the engine, these libraries take themselves apart at exit, when a daemon thread may be inside one.
  [[maybe_unused]] static const int registered = Py_AtExit(wait_for_safepoints);
  return py::module_::import("sardonyx._cuda").attr("find_library")(name).cast<std::string>();
}

py::tuple compile(const std::string& source, int architecture) {
  const auto [image, log] = cuda::compile_with_nvrtc(source, architecture);
  return py::make_tuple(py::bytes(image), log);
}

const Part kCudaPart(50, [](py::module_& module) {
  cuda::library_finder = find_library;
  module.def("compile_with_nvrtc", compile);
});

}  // namespace
}  // namespace sardonyx::bindings
