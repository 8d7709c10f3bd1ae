#include "core/large_blocks.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdint>

namespace sardonyx {
namespace {

constexpr size_t kHugePage = LargeBlock::kSmallest;
// A multiple of every system's page size.
constexpr size_t kUnit = 64 << 10;
// Enough for the outputs of a run in a loop.
constexpr size_t kMostSpareBytes = 72 << 20;
// What may stay spare while new memory is taken, and so add to the peak: a layer's weights, whose places
// the next layer's packed forms take.
constexpr size_t kMostBytesPassedOver = 12 << 20;

// Each is 0, or a block's address plus its length in units. There is no lock for `fork` to leave held.
std::atomic<uintptr_t> spares[8];

size_t length_of(uintptr_t spare) { return spare % kHugePage * kUnit; }
std::byte* address_of(uintptr_t spare) {
  return reinterpret_cast<std::byte*>(spare - spare % kHugePage);  // NOLINT(performance-no-int-to-ptr)
}

void keep_at_most(size_t bytes) {
  for (std::atomic<uintptr_t>& slot : spares) {
    uintptr_t spare = slot.load();
    if (length_of(spare) <= bytes) {
      bytes -= length_of(spare);
    } else if (slot.compare_exchange_strong(spare, 0)) {
      munmap(address_of(spare), length_of(spare));
    }
  }
}

std::byte* map_aligned(size_t bytes) {
  void* const mapped =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const size_t skipped = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  std::byte* const data = static_cast<std::byte*>(mapped) + skipped;
  if (skipped > 0) munmap(mapped, skipped);
  munmap(data + bytes, kHugePage - skipped);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

}  // namespace

LargeBlock::LargeBlock(size_t bytes) {
  if (bytes > SIZE_MAX / 2) return;
  bytes_ = (bytes + kUnit - 1) / kUnit * kUnit;
  for (std::atomic<uintptr_t>& slot : spares) {
    uintptr_t spare = slot.load();
    const size_t length = length_of(spare);
    if (length < bytes_ || length > bytes_ + bytes_ / 16 || !slot.compare_exchange_strong(spare, 0)) continue;
    data_ = address_of(spare);
    bytes_ = length;
    return;
  }
  keep_at_most(kMostBytesPassedOver);
  data_ = map_aligned(bytes_);
}

LargeBlock::~LargeBlock() {
  if (!data_) return;
  if (bytes_ > kMostSpareBytes) {
    munmap(data_, bytes_);
    return;
  }
  keep_at_most(kMostSpareBytes - bytes_);
  // The newest goes first, and pushes the others along.
  uintptr_t moved = reinterpret_cast<uintptr_t>(data_) + bytes_ / kUnit;
  for (std::atomic<uintptr_t>& slot : spares) {
    moved = slot.exchange(moved);
    if (moved == 0) return;
  }
  munmap(address_of(moved), length_of(moved));
}

void LargeBlock::release_spares() { keep_at_most(0); }

}  // namespace sardonyx
