#include "targets/cpu/gemm/byte_quads.h"

#include "targets/cpu/gemm/packing.h"

namespace sardonyx::cpu {
namespace {

constexpr int kLargestPair = INT16_MAX / UINT8_MAX;
// An excess costs about as much as quads save on half this many pairs.
constexpr int64_t kFewestPairsForEachExcess = 200;
constexpr int64_t kSampledPairs = 16 << 10;
constexpr int64_t kCuttingGrain = 32 << 10;

// Where the signs differ, neither product alone can pass the limit, and nor can the sum of the weights.
int excess_of(const int8_t* pair) {
  const int sum = pair[0] + pair[1];
  return sum - std::clamp(sum, -kLargestPair, kLargestPair);
}

// Whether so few pairs are cut that it pays. Neighbours in memory stand in for those in depth: this decides
// only the speed.
bool has_few_excesses(const Tensor& weights) {
  const int64_t pairs = weights.size() / 2, step = pairs / kSampledPairs | 1;
  int64_t excesses = 0;
  for (int64_t i = 0; i < pairs; i += step)
    excesses += excess_of(reinterpret_cast<const int8_t*>(weights.data) + 2 * i) != 0;
  return excesses * step * kFewestPairsForEachExcess <= pairs;
}

void cut_pairs(Panels& panels, ThreadPool& pool) {
  panels.excesses.resize(panels.count);
  pool.for_each(panels.count, kCuttingGrain / (panels.panel_bytes + 1) + 1, [&](int64_t panel, int) {
    auto* const weights = reinterpret_cast<int8_t*>(panels.data + panel * panels.panel_bytes);
    for (int64_t i = 0; i < panels.panel_bytes; i += 2) {
      const int excess = excess_of(weights + i);
      if (excess == 0) continue;
      weights[i] = static_cast<int8_t>(weights[i] - excess);
      panels.excesses[panel].push_back(
          {i / panels.step_bytes * 4 + i % 4, static_cast<int32_t>(i % panels.step_bytes / 4), excess});
    }
  });
}

void restore_pairs(Panels& panels) {
  for (int64_t panel = 0; panel < panels.count; ++panel) {
    auto* const weights = reinterpret_cast<int8_t*>(panels.data + panel * panels.panel_bytes);
    for (const auto [position, column, excess] : panels.excesses[panel]) {
      int8_t& weight = weights[position / 4 * panels.step_bytes + int64_t{column} * 4 + position % 4];
      weight = static_cast<int8_t>(weight + excess);
    }
  }
}

void add_excesses(const Panels& panels, int64_t panel, int64_t step, const GemmCall& call) {
  const int64_t segment_bytes = 4 * call.depth;
  for (int64_t column = 0; column < call.columns; column += panels.width) {
    for (const Panels::Excess& excess : panels.excesses[panel++]) {
      const int64_t position = excess.position - 4 * step;
      if (position < 0 || position >= call.segments * segment_bytes) continue;
      const int64_t segment = position / segment_bytes, offset = position % segment_bytes;
      auto* sum = static_cast<uint32_t*>(call.c) + column + excess.column;
      for (int64_t row = 0; row < call.rows; ++row, sum += call.c_pitch / 4)
        *sum += excess.weight * static_cast<const uint8_t*>(start_of(call, segment, row))[offset];
    }
  }
}

}  // namespace

const WeightRule kUnsaturatedPairs{has_few_excesses, cut_pairs, restore_pairs, add_excesses};

}  // namespace sardonyx::cpu
