// Runs a kernel's grid on the host, one thread at a time, and checks what each thread does.
#pragma once

#include "targets/cuda/driver.h"
#include "targets/cuda/simulator/interface.h"

namespace sardonyx::cuda {

// A simulated device address is the host's with some high bits flipped, so that the host cannot read it, and
// kernels cannot read the host's. This goes either way.
inline std::byte* flip_address(const void* address) {
  constexpr uintptr_t kDeviceBits = uintptr_t{0x5d} << 48;
  return reinterpret_cast<std::byte*>(reinterpret_cast<uintptr_t>(address) ^ kDeviceBits);
}

// Each warp runs on to its next barrier before another moves, from the first to the last or in reverse, so
// one of the two orders shows a missing barrier. TargetError for a fault. One grid may run at a time.
// Returns the bytes that it loaded and stored; of a region that fits a multiprocessor's cache, at most its
// size.
int64_t run_grid(const SimulatedKernel& kernel, unsigned blocks, const void* parameters,
                 std::span<const Region> regions, bool reversed);

}  // namespace sardonyx::cuda
