// Device memory, cached because the driver's own allocator is slow and waits for the device.
//
// A run may give a block back while its own queued work still uses it. Until that queue has been waited for,
// only it gets the block again, since it runs its work in order. What a run shares with others, it holds to
// its end.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "core/buffer.h"
#include "targets/cuda/driver.h"

namespace sardonyx::cuda {

class MemoryPool {
 public:
  MemoryPool(Driver& driver, Device device) : driver_(driver), device_(device) {}

  // `user`, if not null, is the only queue that will touch it before that queue is next waited for.
  std::shared_ptr<Buffer> allocate(size_t bytes, const Queue* user);
  void trim();

  // Bracket each stretch in which a queue has unfinished work.
  void mark_busy(const Queue& queue);
  void mark_idle(const Queue& queue);

  static inline thread_local const Queue* queue_of_thread = nullptr;  // that of the run in progress

 private:
  struct Block {
    std::byte* data;
    const Queue* user;  // that may not have finished with it, or null
  };

  std::byte* take(size_t bytes, const Queue* user);
  void give_back(std::byte* data, size_t bytes);
  void shrink_to(size_t limit);

  Driver& driver_;
  Device device_;
  std::mutex mutex_;
  // Each with the sizes of the blocks that came back from it.
  std::map<const Queue*, std::set<size_t>> busy_;
  std::multimap<size_t, Block> cached_;
  size_t cached_bytes_ = 0;
};

}  // namespace sardonyx::cuda
