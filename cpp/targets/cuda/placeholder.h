// Addresses that are not known yet.
//
// A command chooses its kernels before a run gives it memory. Meanwhile each block that it will be given has
// a slot, and an address in it is a placeholder: offsets add to one, and its low bits show its alignment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "targets/cuda/kernels/shared.h"

namespace sardonyx::cuda {

enum Slot : uint8_t { kScratchSlot, kStateSlot, kFirstArgumentSlot };

constexpr int kSlotShift = 40;                      // a terabyte for each
constexpr int64_t kPlaceholder = int64_t{1} << 62;  // in no real address
constexpr int64_t kSlotMiddle = int64_t{1} << (kSlotShift - 1);

inline int64_t misalignment_of(const std::byte* address) {
  return reinterpret_cast<intptr_t>(address) % kWidestAccess;
}

inline std::byte* placeholder(size_t slot, int64_t misalignment = 0) {
  return reinterpret_cast<std::byte*>(kPlaceholder | static_cast<int64_t>(slot) << kSlotShift | kSlotMiddle |
                                      misalignment);
}

// The real address, given each slot's. It is null if the slot's is. One that is already real stays.
inline std::byte* resolve(const std::byte* address, std::span<std::byte* const> slots) {
  const auto bits = reinterpret_cast<intptr_t>(address);
  if ((bits & kPlaceholder) == 0) return const_cast<std::byte*>(address);
  std::byte* const start = slots[(bits ^ kPlaceholder) >> kSlotShift];
  return start ? start - misalignment_of(start) + (bits % (2 * kSlotMiddle) - kSlotMiddle) : nullptr;
}

}  // namespace sardonyx::cuda
