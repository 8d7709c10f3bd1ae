// Strided copies, which depend on the width of an element alone.
#pragma once

#include "targets/cpu/kernel.h"

namespace sardonyx::cpu {

// Strides are in elements of `width` bytes. The two arrays do not overlap.
void copy_strided(const Machine& machine, std::span<const int64_t> shape, int width, const std::byte* from,
                  const int64_t* from_strides, std::byte* to, const int64_t* to_strides);

// Between host tensors of one dtype and shape, with any strides.
void copy_tensor(const Tensor& from, const Tensor& to, const Machine& machine = host_machine());

}  // namespace sardonyx::cpu
