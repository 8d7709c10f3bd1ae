// Strided copies, which depend on the width of an element alone.
#pragma once

#include "targets/cpu/elementwise/isa/move.h"
#include "targets/cpu/elementwise/tiling.h"
#include "targets/cpu/kernel.h"

namespace sardonyx::cpu {

// The base-2 logarithm of an element's bytes.
inline int shift_of(int64_t width) { return __builtin_ctzll(width); }
inline int shift_of(DType dtype) { return shift_of(size_of(dtype)); }

inline CopyBlock copy_block_for(int64_t width, Isa isa) {
  return loops<MoveLoops>(isa).copy_block[shift_of(width)];
}

// Between two arrays that do not overlap. Strides are in elements of `width` bytes.
class StridedCopy {
 public:
  StridedCopy(const Machine& machine, std::span<const int64_t> shape, int width, const int64_t* from_strides,
              const int64_t* to_strides);
  void operator()(const void* from, void* to) const;

 private:
  ThreadPool* pool_;
  int width_;
  CopyBlock copy_block_;
  std::optional<Tiling<2>> tiling_;  // absent if there is nothing to copy
};

// Between host tensors of one dtype and shape, with any strides.
void copy_tensor(const Tensor& from, const Tensor& to, const Machine& machine = host_machine());

}  // namespace sardonyx::cpu
