// Compiles kernels with NVRTC.
#include <nvrtc.h>

#include <algorithm>

#include "targets/cuda/nvidia/libraries.h"
#include "targets/cuda/nvidia/nvidia.h"
#include "targets/cuda/nvidia/shared_library.h"

namespace sardonyx::cuda {
namespace {

struct Nvrtc : SharedLibrary {
  Nvrtc() : SharedLibrary("nvrtc", kCudaMajor, "install it with pip install 'sardonyx[cuda]'") {}
  SARDONYX_IMPORT(nvrtcVersion);
  SARDONYX_IMPORT(nvrtcGetErrorString);
  SARDONYX_IMPORT(nvrtcGetNumSupportedArchs);
  SARDONYX_IMPORT(nvrtcGetSupportedArchs);
  SARDONYX_IMPORT(nvrtcCreateProgram);
  SARDONYX_IMPORT(nvrtcCompileProgram);
  SARDONYX_IMPORT(nvrtcDestroyProgram);
  SARDONYX_IMPORT(nvrtcGetProgramLogSize);
  SARDONYX_IMPORT(nvrtcGetProgramLog);
  SARDONYX_IMPORT(nvrtcGetCUBINSize);
  SARDONYX_IMPORT(nvrtcGetCUBIN);
  SARDONYX_IMPORT(nvrtcGetPTXSize);
  SARDONYX_IMPORT(nvrtcGetPTX);
};

void check_nvrtc(nvrtcResult result, std::string_view log = "") {
  if (result == NVRTC_SUCCESS) return;
  fail(ErrorKind::Target, "NVRTC failed with ", loaded<Nvrtc>().nvrtcGetErrorString(result), "\n", log);
}

// The newest architecture that NVRTC knows and whose code runs on this one.
int nearest_architecture(int architecture) {
  int count = 0;
  check_nvrtc(loaded<Nvrtc>().nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);  // in rising order
  check_nvrtc(loaded<Nvrtc>().nvrtcGetSupportedArchs(known.data()));
  const auto newer = std::upper_bound(known.begin(), known.end(), architecture);
  if (newer == known.begin()) {
    fail(ErrorKind::Target, "NVRTC ", nvrtc_version(), " needs a GPU of architecture sm_", known.front(),
         " or later, got sm_", architecture);
  }
  return newer[-1];
}

// Without contraction, a fused chain rounds after every operator; kernels ask for FMA by name.
std::vector<std::string> options_for(int architecture) {
  const int nearest = nearest_architecture(architecture);
  std::vector<std::string> options = {
      cat("--gpu-architecture=", nearest == architecture ? "sm_" : "compute_", nearest), "--std=c++20",
      "--device-as-default-execution-space", "--fmad=false", "--ptxas-options=--verbose"};
  if (kCudaMajor >= 13) options.emplace_back("--no-cache");  // we have our own
  return options;
}

}  // namespace

std::string nvrtc_version() {
  int major = 0, minor = 0;
  check_nvrtc(loaded<Nvrtc>().nvrtcVersion(&major, &minor));
  return cat(major, ".", minor);
}

std::string describe_nvrtc(int architecture) {
  return cat("NVRTC ", nvrtc_version(), " ", options_for(architecture));
}

Compilation compile_with_nvrtc(const std::string& source, int architecture) {
  const Nvrtc& api = loaded<Nvrtc>();
  const std::vector<std::string> options = options_for(architecture);
  std::vector<const char*> pointers;
  for (const std::string& option : options) pointers.push_back(option.c_str());

  nvrtcProgram program = nullptr;
  check_nvrtc(api.nvrtcCreateProgram(&program, source.c_str(), "kernels.cu", 0, nullptr, nullptr));
  const Descriptor<nvrtcProgram> owner(program, [&](nvrtcProgram owned) { api.nvrtcDestroyProgram(&owned); });
  const auto fetch = [&](auto get_size, auto get) {
    size_t size = 0;
    check_nvrtc(get_size(program, &size));
    std::string bytes(size, '\0');
    check_nvrtc(get(program, bytes.data()));
    return bytes;
  };
  const nvrtcResult result =
      api.nvrtcCompileProgram(program, static_cast<int>(pointers.size()), pointers.data());
  const std::string log = fetch(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).c_str();
  check_nvrtc(result, log);
  if (nearest_architecture(architecture) != architecture)
    return {fetch(api.nvrtcGetPTXSize, api.nvrtcGetPTX), log};
  return {fetch(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN), log};
}

}  // namespace sardonyx::cuda
