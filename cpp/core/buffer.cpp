#include "core/buffer.h"

#include <cstdlib>

#include "core/error.h"
#include "core/large_blocks.h"
#include "core/poison.h"

namespace sardonyx {
namespace {

// Each saves Buffer::owner's second allocation on the path of every output.
struct SmallBuffer : Buffer {
  explicit SmallBuffer(size_t size) : block(std::malloc(size + kAlignment)) {
    // Aligned by hand: the aligned allocators miss malloc's per-thread cache.
    if (!block) return;
    data = static_cast<std::byte*>(block) + -reinterpret_cast<uintptr_t>(block) % kAlignment;
    poison(block, size + kAlignment);
    unpoison(data, size);
  }
  ~SmallBuffer() { std::free(block); }
  void* block;
};

struct LargeBuffer : Buffer {
  explicit LargeBuffer(size_t size) : block(size) { data = block.data(); }
  LargeBlock block;
};

}  // namespace

std::string to_text(Device device) {
  if (device.is_host()) return "cpu";
  return device.kind == Device::Kind::Cuda ? cat("cuda:", device.index) : "cuda-sim";
}

std::shared_ptr<Buffer> allocate_host(size_t bytes) {
  std::shared_ptr<Buffer> buffer;
  // The sanitizer guards only what comes from malloc.
  if (bytes < (kPoisons ? SIZE_MAX / 2 : LargeBlock::kSmallest)) {
    buffer = std::make_shared<SmallBuffer>(bytes);
  } else {
    buffer = std::make_shared<LargeBuffer>(bytes);
  }
  if (!buffer->data) fail(ErrorKind::OutOfMemory, "cannot allocate ", bytes, " bytes");
  buffer->bytes = bytes;
  return buffer;
}

}  // namespace sardonyx
