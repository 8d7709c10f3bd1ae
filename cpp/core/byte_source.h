// Bytes that are read by position, from memory or from an open file. A file is never mapped, so that
// exporting over it cannot change a loaded model or raise SIGBUS.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "core/tensor.h"

namespace sardonyx {

class ByteSource {
 public:
  explicit ByteSource(std::span<const std::byte> memory) : memory_(memory.data()), size_(memory.size()) {}
  ByteSource(int descriptor, uint64_t size) : descriptor_(descriptor), size_(size) {}

  uint64_t size() const { return size_; }
  // ModelError for a range that is not all there.
  void read(uint64_t offset, std::span<std::byte> into) const;
  // Calls the body with each number below the count, on whatever threads it has.
  using ForEach = std::function<void(int64_t count, const std::function<void(int64_t)>& body)>;
  // A tensor whose raw_data lies at this range, in memory of its own, which is read a huge page at a time.
  Tensor read_tensor(DType dtype, Shape shape, uint64_t offset, uint64_t length,
                     const ForEach& for_each) const;

 private:
  void check_range(uint64_t offset, uint64_t length) const;

  const std::byte* memory_ = nullptr;
  int descriptor_ = -1;
  uint64_t size_;
};

}  // namespace sardonyx
