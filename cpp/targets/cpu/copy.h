// Strided copies, which depend on the width of an element alone.
#pragma once

#include "targets/cpu/isa/move.h"
#include "targets/cpu/kernel.h"

namespace sardonyx::cpu {

// The base-2 logarithm of an element's bytes.
inline int shift_of(int64_t width) { return __builtin_ctzll(width); }

inline CopyBlock copy_block_for(int64_t width, Isa isa) {
  return loops<MoveLoops>(isa).copy_block[shift_of(width)];
}

// Strides are in elements of `width` bytes. The two arrays do not overlap.
void copy_strided(const Machine& machine, std::span<const int64_t> shape, int width, const std::byte* from,
                  const int64_t* from_strides, std::byte* to, const int64_t* to_strides);

// Between host tensors of one dtype and shape, with any strides.
void copy_tensor(const Tensor& from, const Tensor& to, const Machine& machine = host_machine());

}  // namespace sardonyx::cpu
