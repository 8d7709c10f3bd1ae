// The spare blocks, which threads share without a lock.
#include "core/large_blocks.h"

#include <atomic>
#include <thread>
#include <vector>

#include "testing.h"

namespace sardonyx {
namespace {

TEST_CASE("no two threads are given the same large block", "[threads]") {
  std::atomic<int> clashes = 0;
  std::vector<std::thread> threads(4);
  for (size_t t = 0; t < threads.size(); ++t) {
    threads[t] = std::thread([&, mark = static_cast<std::byte>(t)] {
      for (size_t i = 0; i < 200; ++i) {
        const size_t bytes = LargeBlock::kSmallest * (1 + i % 2);
        const LargeBlock block(bytes);
        block.data()[bytes - 1] = mark;
        std::this_thread::yield();
        clashes += block.data()[bytes - 1] != mark;
        if (i % 50 == 0) LargeBlock::release_spares();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(clashes == 0);
}

}  // namespace
}  // namespace sardonyx
