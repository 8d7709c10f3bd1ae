// Host memory that comes straight from the system, on huge pages where it has them. The first touch of such
// memory costs several times what filling it does, so a few freed blocks are kept for the next request.
#pragma once

#include <cstddef>

namespace sardonyx {

class LargeBlock {
 public:
  static constexpr size_t kSmallest = size_t{2} << 20;  // one huge page

  explicit LargeBlock(size_t bytes);
  LargeBlock(const LargeBlock&) = delete;
  LargeBlock& operator=(const LargeBlock&) = delete;
  ~LargeBlock();

  std::byte* data() const { return data_; }  // null if the memory could not be had

  static void release_spares();

 private:
  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace sardonyx
