// Lays out an arena so that blocks which are alive at the same time do not overlap.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace sardonyx::passes {

struct Block {
  int first_step;  // that writes it
  int last_step;   // that reads it
  int64_t bytes = 0;
  int64_t offset = 0;  // the result; a multiple of kAlignment
};

// The room that a block of this size takes. The layout depends on sizes through this alone.
int64_t padded(int64_t bytes);

// The blocks come in the order of their first steps. Returns the arena's size. O(n log n), since it runs
// again for each new set of sizes.
int64_t plan_memory(std::span<Block> blocks);

}  // namespace sardonyx::passes
