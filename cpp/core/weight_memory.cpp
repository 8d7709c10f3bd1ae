#include "core/weight_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include "core/large_blocks.h"
#include "core/poison.h"

namespace sardonyx {
namespace {

// Below this, rounding up to pages wastes too much, and a model of such weights stays in the cache anyway.
constexpr size_t kSmallestShared = 48 << 10;
// Only the pages that have been handed out take memory. This is too large to be kept as a spare block.
constexpr size_t kRegionBytes = 128 << 20;

struct Region {
  LargeBlock block{kRegionBytes};
  size_t used = 0;
};

// Gives its own pages back, so a packed weight replaces its source, and one that lives on holds no
// memory of those that are gone.
struct Share : Buffer {
  Share(std::shared_ptr<Region> from, size_t size, size_t whole_pages) : length(whole_pages) {
    data = from->block.data() + from->used;
    bytes = size;
    from->used += length;
    owner = std::move(from);
  }
  ~Share() { madvise(data, length, MADV_DONTNEED); }
  size_t length;
};

}  // namespace

std::shared_ptr<Buffer> allocate_weights(size_t bytes) {
  if (kPoisons || bytes < kSmallestShared || bytes >= LargeBlock::kSmallest) return allocate_host(bytes);
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t length = (bytes + page - 1) / page * page;
  thread_local std::weak_ptr<Region> current;  // so there is no lock for `fork` to leave held
  std::shared_ptr<Region> region = current.lock();
  if (!region || region->used + length > kRegionBytes) current = region = std::make_shared<Region>();
  if (!region->block.data()) return allocate_host(bytes);
  return std::make_shared<Share>(std::move(region), bytes, length);
}

}  // namespace sardonyx
