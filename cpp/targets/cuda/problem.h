// Work for cuBLASLt or cuDNN, in the terms that both of them and the simulator share.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "core/tensor.h"

namespace sardonyx::cuda {

enum class Library : uint8_t { Blas, Dnn };
inline std::string name_of(Library library) { return library == Library::Blas ? "cuBLASLt" : "cuDNN"; }

// A tensor without its address.
struct Layout {
  DType dtype = DType::Undefined;  // Undefined for an absent one
  Shape shape;
  Shape strides;      // in elements, and not negative
  int alignment = 0;  // of its address, in bytes, up to 16

  explicit operator bool() const { return dtype != DType::Undefined; }
  int64_t bytes() const {
    int64_t last = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis) last += (shape[axis] - 1) * strides[axis];
    return *this ? (last + 1) * size_of(dtype) : 0;
  }
  auto operator<=>(const Layout&) const = default;  // NOLINT(modernize-use-nullptr): its hidden `!= 0`
};

enum class Operation : uint8_t {
  Product,      // left[batch, M, K] by right[batch, K, N], each with a dense axis
  Convolution,  // of left[N, H, W, C] with right[M, height, width, C / groups], both dense
  Attention,  // of left[B, H, S, D] to right[B, G, T, D] and values[B, G, T, E]; bias[B, H, S, T] is the mask
};

// Relu keeps a NaN, and Gelu is the one with erf.
enum class Activation : uint8_t { None, Relu, Gelu };

// result = activation(operation + bias + residual), summed in the compute type and rounded once. The bias is
// one dense vector along the last axis, and the result and the residual are dense.
struct Problem {
  enum Role : uint8_t { kLeft, kRight, kValues, kBias, kResidual, kResult, kRoles };

  Library library = Library::Blas;
  Operation operation = Operation::Product;
  std::array<Layout, kRoles> tensors;
  Activation activation = Activation::None;
  bool in_tf32 = false;  // float32 factors may be rounded to that

  Shape pads_before, pads_after, strides, dilations;  // of a convolution

  int32_t scale_bits = 0;  // of attention's scale, a float
  bool is_causal = false;  // query s sees the keys up to s

  auto operator<=>(const Problem&) const = default;  // NOLINT(modernize-use-nullptr): its hidden `!= 0`
};

// An algorithm that a library has chosen for a problem. Any queue of the device may run it.
class LibraryPlan {
 public:
  virtual ~LibraryPlan() = default;
  size_t workspace_bytes = 0;  // at any alignment
};

struct Planned {
  std::shared_ptr<LibraryPlan> plan;
  std::string refusal;  // why there is none, to follow the library's name
};

// A driver's answers so far.
class PlanCache {
 public:
  Planned find_or_make(const Problem& problem, const std::function<Planned()>& make) {
    constexpr size_t kRemembered = 4096;  // a growing sequence makes new problems for ever
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = plans_.find(problem); found != plans_.end()) return found->second;
    }
    Planned planned = make();
    const std::lock_guard lock(mutex_);
    if (plans_.size() == kRemembered) plans_.clear();
    return plans_.try_emplace(problem, std::move(planned)).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<Problem, Planned> plans_;
};

}  // namespace sardonyx::cuda
