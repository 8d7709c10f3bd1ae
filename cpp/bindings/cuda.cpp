// The CUDA target's ties to Python: finding NVIDIA's libraries; for tests, compiling kernels and counting.
#include "bindings/gil.h"
#include "targets/cuda/nvidia/nvidia.h"
#include "targets/cuda/simulator/counts.h"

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
  module.def("take_simulator_counts", [] {
    py::dict counts;
    for (const auto& [name, count] : cuda::take_simulator_counts()) counts[name.c_str()] = count;
    return counts;
  });
});

}  // namespace
}  // namespace sardonyx::bindings
