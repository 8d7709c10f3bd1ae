// Device memory, cached because the driver's own allocator is slow and waits for the device.
//
// A block may be given back while queued work still uses it. It is handed out again once every stream that
// was busy at that moment has been waited for, or sooner to the one such stream, which runs its work in
// order.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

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

 private:
  struct Block {
    std::byte* data;
    uint64_t returned;  // on the clock
  };
  struct Busy {
    const Queue* queue;
    uint64_t since;
  };

  std::byte* take(size_t bytes, const Queue* user);
  void give_back(std::byte* data, size_t bytes);
  // Blocks that came back before this time are of no concern to any queue but `user`.
  uint64_t horizon(const Queue* user) const;
  void shrink_to(size_t limit);

  Driver& driver_;
  Device device_;
  std::mutex mutex_;
  uint64_t clock_ = 0;
  std::vector<Busy> busy_;
  std::multimap<size_t, Block> cached_;
  size_t cached_bytes_ = 0;
};

}  // namespace sardonyx::cuda
