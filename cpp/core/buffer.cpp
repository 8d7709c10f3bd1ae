#include "core/buffer.h"

#include <sys/mman.h>

#include <cstdlib>

#include "core/error.h"
#include "core/poison.h"

namespace sardonyx {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

// Saves Buffer::owner's second allocation on the path of every output.
struct HostBuffer : Buffer {
  void* block = nullptr;
  ~HostBuffer() { std::free(block); }
};

// Huge pages make the first touch several times quicker and spare the TLB. Only whole ones inside the
// block are asked for, so no memory is wasted.
void prefer_huge_pages([[maybe_unused]] std::byte* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const size_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  if (bytes >= skipped + kHugePage) {
    madvise(data + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace

std::string to_text(Device device) {
  if (device.is_host()) return "cpu";
  return device.kind == Device::Kind::Cuda ? cat("cuda:", device.index) : "cuda-sim";
}

std::shared_ptr<Buffer> allocate_host(size_t bytes) {
  auto buffer = std::make_shared<HostBuffer>();
  // Aligned by hand: the aligned allocators miss malloc's per-thread cache.
  if (bytes < SIZE_MAX / 2) buffer->block = std::malloc(bytes + kAlignment);
  if (!buffer->block) fail(ErrorKind::OutOfMemory, "cannot allocate ", bytes, " bytes");
  buffer->data =
      static_cast<std::byte*>(buffer->block) + -reinterpret_cast<uintptr_t>(buffer->block) % kAlignment;
  buffer->bytes = bytes;
  poison(buffer->block, bytes + kAlignment);
  unpoison(buffer->data, bytes);
  prefer_huge_pages(buffer->data, bytes);
  return buffer;
}

}  // namespace sardonyx
