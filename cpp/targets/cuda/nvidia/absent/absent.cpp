// The cuda target of a build that had no CUDA toolkit.
#include "core/error.h"
#include "targets/cuda/nvidia/nvidia.h"
#include "targets/cuda/target.h"

namespace sardonyx::cuda {
namespace {

[[noreturn]] void refuse() {
  fail(ErrorKind::Target,
       "this build of Sardonyx has no CUDA support: install the CUDA toolkit, set CUDA_HOME to it, and build "
       "again with pip install --force-reinstall --no-cache-dir '.[cuda]'");
}

const runtime::TargetRegistration absent_target = register_target(
    "cuda", []() -> std::string { refuse(); }, [](int) -> Gpu& { refuse(); });

}  // namespace

Compilation compile_with_nvrtc(const std::string&, int) { refuse(); }
std::string describe_nvrtc(int) { refuse(); }

}  // namespace sardonyx::cuda
