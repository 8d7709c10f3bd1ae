// NVRTC, cuBLASLt and cuDNN, as the driver uses them. The device's context must be current for the last two.
#pragma once

#include <cuda.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "targets/cuda/driver.h"

namespace sardonyx::cuda {

constexpr int kCudaMajor = CUDA_VERSION / 1000;

std::string nvrtc_version();  // TargetError if it is absent
std::string nvrtc_options(int architecture);

// A library's state for one stream.
template <class Problem>
class Session {
 public:
  virtual ~Session() = default;
  // False if the library has no algorithm for it that keeps our rules on precision and repeatability.
  virtual bool run(const Problem& problem, const Workspace& workspace) = 0;
};

bool has_cublas();
bool has_cudnn();
// Null if the library is absent, or cannot start on this device.
std::unique_ptr<Session<Gemm>> start_cublas(CUstream stream);
std::unique_ptr<Session<Convolution>> start_cudnn(CUstream stream);

// Owns a library's descriptor.
template <class Handle>
using Descriptor = std::shared_ptr<std::remove_pointer_t<Handle>>;

// The algorithm that was chosen for each problem, or that there was none.
template <class Plan>
class Plans {
 public:
  std::optional<Plan>& find_or_make(std::vector<int64_t> key, const auto& make) {
    constexpr size_t kRemembered = 1024;  // a growing sequence makes new problems for ever
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    if (plans_.size() == kRemembered) plans_.clear();
    return plans_.emplace(std::move(key), make()).first->second;
  }

 private:
  std::map<std::vector<int64_t>, std::optional<Plan>> plans_;
};

// Alpha and beta, in the compute type. With a zero beta, neither library reads the result first.
struct Scales {
  static constexpr double kDoubles[] = {1, 0};
  static constexpr float kFloats[] = {1, 0};

  explicit Scales(DType dtype) {
    if (dtype == DType::Float64) one = kDoubles, zero = kDoubles + 1;
  }
  const void* one = kFloats;
  const void* zero = kFloats + 1;
};

}  // namespace sardonyx::cuda
