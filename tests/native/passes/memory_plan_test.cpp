#include "passes/memory_plan.h"

#include <random>

#include "core/buffer.h"
#include "testing.h"

namespace sardonyx::passes {
namespace {

TEST_CASE("blocks that are alive together never overlap") {
  std::mt19937 random(1);
  std::vector<Block> blocks;
  blocks.reserve(500);
  for (int i = 0; i < 500; ++i) {
    blocks.push_back({i / 2, i / 2 + static_cast<int>(random() % 12), static_cast<int64_t>(random() % 5000)});
  }
  const int64_t size = plan_memory(blocks);
  int faults = 0;
  for (const Block& a : blocks) {
    faults += a.offset % kAlignment != 0 || a.offset + a.bytes > size;
    for (const Block& b : blocks) {
      const bool are_alive = &a != &b && a.first_step <= b.last_step && b.first_step <= a.last_step;
      faults += are_alive && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;
    }
  }
  CHECK(faults == 0);
  CHECK(size < 25 * 5000);
}

TEST_CASE("a chain needs two blocks") {
  std::vector<Block> blocks(100);
  for (int i = 0; i < 100; ++i) blocks[i] = {i, i + 1, 4096};
  CHECK(plan_memory(blocks) == 2 * 4096);
}

TEST_CASE("a block that grows by a token at a time is seldom laid out again") {
  Block roomy{0, 0}, tight{0, 0};
  int layouts = 0;
  for (int64_t tokens = 100; tokens <= 4000; ++tokens) {
    layouts += roomy.resize(tokens * 256, false);
    tight.resize(tokens * 256, true);
    REQUIRE((roomy.bytes >= tokens * 256 && roomy.bytes <= tokens * 321 && tight.bytes == tokens * 256));
  }
  CHECK(layouts < 20);
  CHECK((roomy.resize(256, false) && roomy.bytes == 256));
}

}  // namespace
}  // namespace sardonyx::passes
