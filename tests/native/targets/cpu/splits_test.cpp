// How work is cut, for machines that these tests cannot run on.
#include "targets/cpu/attention/attention.h"
#include "targets/cpu/conv/winograd.h"
#include "testing.h"

namespace sardonyx::cpu {
namespace {

constexpr Caches kMachines[] = {{}, {48 << 10, 2 << 20, 100 << 20}, {64 << 10, 128 << 10, 1 << 20}};

template <class Check>
void on_every_machine(const Check& check) {
  for (const Caches& caches : kMachines) {
    for (int threads = 1; threads <= 128; ++threads) {
      INFO(threads << " threads, L2 of " << caches.l2);
      check(caches, threads);
    }
  }
}

GemmProblem packed(const GemmShape& shape) { return {shape, 1, 4, Access::Packed, 64, 0, 0, false}; }

TEST_CASE("a product's blocks cover it, fit the caches, and give every thread a task while it has tiles",
          "[splits]") {
  const GemmShape shape = GENERATE(GemmShape{1, 128, 1, 3072, 1, 768}, GemmShape{1, 49, 1, 512, 9, 512},
                                   GemmShape{1, 3136, 1, 64, 1, 256}, GemmShape{1, 1, 1, 32000, 1, 2048},
                                   GemmShape{1, 1, 1, 2048, 1, 8192}, GemmShape{96, 512, 1, 64, 1, 512},
                                   GemmShape{1, 196, 32, 32, 9, 32});
  INFO(shape.rows << " rows by " << shape.columns);
  on_every_machine([&](const Caches& caches, int threads) {
    const Blocking cut(packed(shape), caches, threads);
    const int64_t panels = shape.groups * cut.panels;
    REQUIRE(
        (cut.row_blocks == divide_up(shape.rows, cut.mc) && cut.column_blocks == divide_up(panels, cut.nc)));
    REQUIRE((cut.inner_rows <= cut.mc && cut.inner_panels <= cut.nc && cut.inner_panels > 0));
    if (shape.rows > 2) REQUIRE(cut.kc * cut.kc_segments * 64 * 4 <= caches.l2 / 2);
    const int64_t tiles = shape.batches * panels * std::max<int64_t>(shape.rows / (2 * kRowMultiple), 1);
    REQUIRE(cut.tasks() >= std::min<int64_t>(threads, tiles) * 3 / 4);
  });
}

TEST_CASE("a small product stays on its caller", "[splits]") {
  on_every_machine([](const Caches& caches, int threads) {
    REQUIRE(Blocking(packed({1, 4, 1, 64, 1, 64}), caches, threads).tasks() == 1);
    REQUIRE(task_count(1000, 600, threads) == 1);
  });
}

TEST_CASE("early and late convolutions split into enough tasks", "[splits]") {
  const auto [channels, tiles] =
      GENERATE(table<int64_t, int64_t>({{64, 196}, {128, 49}, {256, 16}, {512, 4}, {16, 4096}}));
  const int64_t panels = divide_up(channels, 64);
  const WinogradBlocking::Problem problem{36, 3, channels, panels, 64, 1, false, {tiles, 1, 16}};
  INFO(channels << " channels");
  on_every_machine([&](const Caches& caches, int threads) {
    const WinogradBlocking cut(problem, caches, threads);
    REQUIRE((cut.blocks >= 1 && cut.blocks <= problem.tiles.groups));
    const int64_t most = cut.shares_weights ? problem.tiles.groups / kRowMultiple : 3 * panels;
    REQUIRE(cut.tasks >= std::min<int64_t>(threads, most));
  });
}

TEST_CASE("one token's attention splits by heads where it has few keys, and its spans by the keys alone",
          "[splits]") {
  const int64_t keys = GENERATE(10, 128, 4096), groups = GENERATE(3, 8);
  on_every_machine([&](const Caches&, int threads) {
    const DecodingSplit cut(1, groups, keys, true, threads);
    REQUIRE((groups % cut.bundle == 0 && cut.spans == DecodingSplit(1, groups, keys, true, 1).spans));
    REQUIRE(cut.tasks >= std::min<int64_t>(threads, cut.spans * groups));
  });
}

}  // namespace
}  // namespace sardonyx::cpu
