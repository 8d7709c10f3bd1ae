#include "core/large_blocks.h"

#include <algorithm>
#include <cstdint>

#include "testing.h"

namespace sardonyx {
namespace {

constexpr size_t kBytes = 3 * LargeBlock::kSmallest + 100;

// The system's new pages are zeros, so a mark tells a spare from them.
void leave_marked_spare() {
  LargeBlock::release_spares();
  const LargeBlock block(kBytes);
  REQUIRE(reinterpret_cast<uintptr_t>(block.data()) % LargeBlock::kSmallest == 0);
  std::fill_n(block.data(), kBytes, std::byte{7});
}
bool is_marked(const LargeBlock& block) { return block.data()[0] == std::byte{7}; }

TEST_CASE("A freed large block serves one request of about its size", "[memory]") {
  leave_marked_spare();
  const LargeBlock smaller(kBytes / 2), larger(2 * kBytes), fitting(kBytes - 50), second(kBytes);
  CHECK_FALSE(is_marked(smaller));
  CHECK_FALSE(is_marked(larger));
  CHECK(is_marked(fitting));
  CHECK_FALSE(is_marked(second));
}

TEST_CASE("Spare blocks can be given back", "[memory]") {
  leave_marked_spare();
  LargeBlock::release_spares();
  CHECK_FALSE(is_marked(LargeBlock(kBytes)));
}

TEST_CASE("A block that cannot be had is null", "[memory]") {
  CHECK(LargeBlock(SIZE_MAX).data() == nullptr);
  CHECK(LargeBlock(SIZE_MAX / 4).data() == nullptr);
}

}  // namespace
}  // namespace sardonyx
