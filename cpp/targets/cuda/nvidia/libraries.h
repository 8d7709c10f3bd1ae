// NVRTC, cuBLASLt and cuDNN, as the driver uses them. The device's context must be current for the last two.
#pragma once

#include <functional>
#include <mutex>

#include "targets/cuda/driver.h"
#include "targets/cuda/nvidia/api.h"

namespace sardonyx::cuda {

std::string nvrtc_version();  // TargetError if it is absent

// Several threads may run one at once.
class NvidiaPlan : public LibraryPlan {
 public:
  virtual void run(const Work& work, CUstream stream) = 0;

 protected:
  static constexpr size_t kWorkspaceAlignment = 256;

  void reserve(size_t bytes) { workspace_bytes = bytes ? bytes + kWorkspaceAlignment : 0; }
  static void* workspace_of(const Work& work) {
    const auto address = static_cast<uintptr_t>(work.words[Problem::kRoles]);
    return reinterpret_cast<void*>((address + kWorkspaceAlignment - 1) & ~(kWorkspaceAlignment - 1));
  }
};

// A library's handle on one device. It lasts as long as the process.
class Planner {
 public:
  // Whether a plan's ReLU keeps a NaN, which neither library documents. It runs the plan.
  using KeepsNan = std::function<bool(NvidiaPlan&)>;

  virtual ~Planner() = default;
  virtual Planned plan(const Problem& problem, const KeepsNan& keeps_nan) = 0;
};

constexpr const char* kNoAlgorithm = "has no algorithm for it";
constexpr const char* kLosesNan = "would turn NaN into 0 in its ReLU";

bool has_cublas();
bool has_cudnn();
// The library must be present. TargetError if it cannot start on this device.
std::unique_ptr<Planner> start_cublas();
std::unique_ptr<Planner> start_cudnn();

}  // namespace sardonyx::cuda
