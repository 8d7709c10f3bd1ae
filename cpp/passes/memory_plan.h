// Lays out an arena so that blocks which are alive at the same time do not overlap.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace sardonyx::passes {

struct Block {
  int first_step;      // that writes it
  int last_step;       // that reads it
  int64_t bytes = 0;   // its room
  int64_t offset = 0;  // the result; a multiple of kAlignment

  // Gives it room for so many bytes. True if that changed it, so that the arena must be laid out again.
  // Unless `tight`, one that grows slowly, as a decoder's do, takes room for more.
  bool resize(int64_t needed, bool tight);
};

// The blocks come in the order of their first steps. Returns the arena's size. O(n log n), since it runs
// again for each new set of sizes.
int64_t plan_memory(std::span<Block> blocks);

}  // namespace sardonyx::passes
