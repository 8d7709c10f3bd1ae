// The host's side of kernels/walk.cuh: merges the axes of tensors of one shape, and picks how to reach them.
#pragma once

#include "runtime/target.h"
#include "targets/cuda/kernels/shared.h"
#include "targets/cuda/part.h"

namespace sardonyx::cuda {

using runtime::Argument;

Argument dense_argument(DType dtype, const Shape& shape, std::byte* data);
Argument permuted(const Argument& argument,
                  const std::vector<int>& axes);  // axes that are left out stay at 0
Argument narrowed(Argument argument, int axis, int64_t start, int64_t count);
std::vector<int> axes_between(int first, int end);
bool is_dense(const Argument& argument);
bool is_aligned_and_dense(const Argument& argument);  // for the widest access
// Whether every run of `lanes` elements along the last axis that starts at a multiple of it is one Pack.
bool is_packed(const Argument& argument, int lanes);

class Walk {
 public:
  explicit Walk(std::vector<Argument> tensors);

  // With at least one axis, and the same positions as the original.
  const Shape& shape() const { return tensors_[0].shape; }
  const std::vector<Argument>& tensors() const { return tensors_; }

  // How many lanes fill the widest access, up to `most`.
  int full_lanes(int most = kWidestAccess) const;
  // That many, if rows of `length` are made of whole packs and there is enough work to be worth a kernel of
  // its own; else 1. It never depends on addresses, and so neither does the order of a sum.
  int lanes(int64_t length = 0, int most = kWidestAccess) const;
  bool fits(int lanes) const { return shape().back() % lanes == 0; }

  // Overrides how one tensor is reached.
  void force(size_t tensor, Access mode) { forced_ = {tensor, mode}; }
  Part part(std::string_view index_type, int lanes = 1) const;
  Part bound(const Expression& expression, std::string_view index_type, int lanes = 1) const;

 private:
  Access mode_of(size_t tensor, int lanes) const;

  std::vector<Argument> tensors_;
  std::pair<size_t, Access> forced_{SIZE_MAX, Access::Strided};
};

// The operands of a node's program, then its result.
Walk epilogue_walk(const runtime::Launch& launch);

}  // namespace sardonyx::cuda
