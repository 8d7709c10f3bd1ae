// Decides where Winograd's transforms are as accurate as a plain sum must be: within max(n, 1024) units of
// roundoff of the sum of the sizes of its own n terms, and exact on whole numbers.
//
// A transform's error follows the L2 norm of its whole tile. An output's own terms are at least those of its
// core: some pixels that its window shares with its neighbour's. Their sizes add up to about the core's L1
// norm times the filter's mean weight, unless the inputs lie under "holes", weights far below that mean. By
// Cauchy and Schwarz, at most sqrt(holes) times the core's L2 norm does. What is left must outweigh the
// error.
//
// Each channel's inputs are scaled by its mean weight first, so that a channel in other units hides no other.
#pragma once

#include <optional>

#include "targets/cpu/conv/isa/winograd_guard.h"
#include "targets/cpu/gemm/packing.h"

namespace sardonyx::cpu {

// The taps, as numbered in the panels, that meet a core.
using CoreTaps = std::vector<int64_t>;

// Along one axis, outputs 2i and 2i + 1 of a tile share this pixel and the next.
constexpr int core_start(int core, int64_t outputs) {
  return static_cast<int>(std::min<int64_t>(2 * core + 1, outputs - 1));
}

class WinogradGuard {
 public:
  WinogradGuard(const Panels& weights, const GemmTypes& types, ThreadPool& pool);

  // For an algorithm whose products have this depth, and whose outputs meet their cores with one of these
  // sets of taps. `gain` is how much its transforms magnify rounding. Absent if hardly any tile would pass.
  std::optional<TileCheck> check_for(std::span<const CoreTaps> cores, int64_t depth, double gain) const;

 private:
  int64_t taps_;
  int64_t channels_;
  int64_t filters_;  // with the last panel's padding
  int64_t live_channels_ = 0;
  float weakness_ = 1;  // of the weakest tap of any filter
  std::vector<float> scales_;
  std::vector<float> holes_;  // [tap][filter]; empty if the weights rule the transforms out
};

}  // namespace sardonyx::cpu
