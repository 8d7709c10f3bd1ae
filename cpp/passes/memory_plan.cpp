#include "passes/memory_plan.h"

#include <algorithm>
#include <map>
#include <queue>
#include <set>

#include "core/buffer.h"
#include "core/error.h"

namespace sardonyx::passes {
namespace {

constexpr int64_t kLargestArena = int64_t{1} << 60;

// Best fit, with neighbouring gaps merged.
class Arena {
 public:
  int64_t size() const { return size_; }

  int64_t take(int64_t bytes) {
    if (const auto fit = by_size_.lower_bound({bytes, 0}); fit != by_size_.end()) {
      const auto [length, offset] = *fit;
      remove(offset, length);
      if (length > bytes) add(offset + bytes, length - bytes);
      return offset;
    }
    const int64_t offset = start_of_gap_ending_at(size_);
    size_ = offset + bytes;
    if (size_ > kLargestArena) fail(ErrorKind::OutOfMemory, "the run needs more than 2^60 bytes");
    return offset;
  }

  void give_back(int64_t offset, int64_t bytes) {
    int64_t end = offset + bytes;
    if (const auto next = by_offset_.find(end); next != by_offset_.end()) {
      end += next->second;
      remove(next->first, next->second);
    }
    const int64_t start = start_of_gap_ending_at(offset);
    add(start, end - start);
  }

 private:
  // Removes that gap, if there is one.
  int64_t start_of_gap_ending_at(int64_t end) {
    const auto after = by_offset_.lower_bound(end);
    if (after == by_offset_.begin()) return end;
    const auto [offset, length] = *std::prev(after);
    if (offset + length != end) return end;
    remove(offset, length);
    return offset;
  }
  void add(int64_t offset, int64_t length) {
    by_offset_.emplace(offset, length);
    by_size_.emplace(length, offset);
  }
  void remove(int64_t offset, int64_t length) {
    by_offset_.erase(offset);
    by_size_.erase({length, offset});
  }

  std::map<int64_t, int64_t> by_offset_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
  int64_t size_ = 0;
};

int64_t padded(int64_t bytes) {
  constexpr auto kUnit = static_cast<int64_t>(kAlignment);
  return std::max<int64_t>((bytes + kUnit - 1) / kUnit, 1) * kUnit;
}

}  // namespace

bool Block::resize(int64_t needed, bool tight) {
  needed = padded(needed);
  if (needed == bytes || (!tight && needed < bytes && needed >= bytes / 2)) return false;
  const bool grows_slowly = !tight && needed > bytes && needed <= 2 * bytes;
  bytes = grows_slowly ? std::max(needed, padded(bytes + bytes / 4)) : needed;
  return true;
}

int64_t plan_memory(std::span<Block> blocks) {
  Arena arena;
  using Death = std::pair<int, size_t>;
  std::priority_queue<Death, std::vector<Death>, std::greater<>> alive;
  for (size_t i = 0; i < blocks.size(); ++i) {
    for (; !alive.empty() && alive.top().first < blocks[i].first_step; alive.pop()) {
      const Block& dead = blocks[alive.top().second];
      arena.give_back(dead.offset, padded(dead.bytes));
    }
    blocks[i].offset = arena.take(padded(blocks[i].bytes));
    alive.emplace(blocks[i].last_step, i);
  }
  return arena.size();
}

}  // namespace sardonyx::passes
