#include "targets/cuda/memory.h"

#include <algorithm>
#include <bit>

#include "core/error.h"

namespace sardonyx::cuda {
namespace {

constexpr size_t kSmallestBlock = 512;
// Sizes are rounded up by at most a sixteenth, so that tensors which grow a little find a block.
constexpr size_t kSizesPerDoubling = 16;
// The cache keeps at most this fraction of the device from other libraries in the process.
constexpr size_t kCachedFraction = 8;

size_t block_size(size_t bytes) {
  const size_t step = std::max(kSmallestBlock, std::bit_floor(bytes) / kSizesPerDoubling);
  return std::max(step, (bytes + step - 1) / step * step);
}

}  // namespace

std::shared_ptr<Buffer> MemoryPool::allocate(size_t bytes, const Queue* user) {
  const size_t size = block_size(bytes);
  std::byte* data = bytes <= driver_.total_memory() ? take(size, user) : nullptr;
  if (!data) {
    fail(ErrorKind::OutOfMemory, to_text(device_), " is out of memory: cannot allocate ", bytes, " of its ",
         driver_.total_memory(), " bytes");
  }
  const auto release = [this, data, size](void*) { give_back(data, size); };
  return std::make_shared<Buffer>(
      Buffer{.data = data, .bytes = bytes, .device = device_, .owner = {data, release}});
}

std::byte* MemoryPool::take(size_t bytes, const Queue* user) {
  const std::lock_guard lock(mutex_);
  for (auto [block, end] = cached_.equal_range(bytes); block != end; ++block) {
    if (block->second.user && block->second.user != user) continue;
    std::byte* data = block->second.data;
    cached_.erase(block);
    cached_bytes_ -= bytes;
    return data;
  }
  if (std::byte* data = driver_.allocate(bytes)) return data;
  shrink_to(0);
  return driver_.allocate(bytes);
}

void MemoryPool::give_back(std::byte* data, size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto busy = busy_.find(queue_of_thread);
  if (busy != busy_.end()) busy->second.insert(bytes);
  cached_.emplace(bytes, Block{data, busy == busy_.end() ? nullptr : busy->first});
  cached_bytes_ += bytes;
  shrink_to(driver_.total_memory() / kCachedFraction);
}

// The smallest go first: they are the cheapest to get again, and what a growing tensor leaves behind.
void MemoryPool::shrink_to(size_t limit) {
  while (cached_bytes_ > limit) {
    const auto [bytes, block] = *cached_.begin();
    if (block.user) driver_.wait_for_all();
    driver_.release(block.data);
    cached_bytes_ -= bytes;
    cached_.erase(cached_.begin());
  }
}

void MemoryPool::trim() {
  const std::lock_guard lock(mutex_);
  shrink_to(0);
}

void MemoryPool::mark_busy(const Queue& queue) {
  const std::lock_guard lock(mutex_);
  busy_.try_emplace(&queue);
}

void MemoryPool::mark_idle(const Queue& queue) {
  const std::lock_guard lock(mutex_);
  for (const size_t bytes : busy_.at(&queue)) {
    for (auto [block, end] = cached_.equal_range(bytes); block != end; ++block) {
      if (block->second.user == &queue) block->second.user = nullptr;
    }
  }
  busy_.erase(&queue);
}

}  // namespace sardonyx::cuda
