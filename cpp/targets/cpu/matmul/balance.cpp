#include "targets/cpu/matmul/balance.h"

#include <array>
#include <atomic>
#include <cmath>
#include <numeric>

#include "targets/cpu/isa/paired_product.h"

namespace sardonyx::cpu {
namespace {

constexpr int64_t kColumns = kPairedColumns;
constexpr int64_t kSlabRows = 64;
constexpr int64_t kGrainElements = 32 << 10;
// A column is dense if at most one in so many of its balanced weights is negligible.
constexpr float kNegligible = 0x1p-10f;
constexpr int64_t kWeightsPerNegligible = 32, kAlwaysAllowed = 4;
// Scales stay where their products with activations cannot overflow.
constexpr int kLargestExponent = 60;

using Lanes = std::array<float, kColumns>;

// NaN if it is out of range, which then spoils every sum that it meets.
float unit_near(double size) {
  if (size == 0) return 0;
  const double exponent = std::round(std::log2(size));
  return std::abs(exponent) <= kLargestExponent ? std::ldexp(1.0f, static_cast<int>(exponent)) : NAN;
}

float scale_of(float unit) { return unit == 0 ? 0 : 1 / unit; }

class Balancer {
 public:
  Balancer(const Panels& panels, const FactorTypes& types, Balance& balance)
      : panels_(panels),
        widen_(types.packed, DType::Float32, types.isa),
        depth_(panels.panel_bytes / panels.step_bytes),
        balance_(balance) {}

  bool balance_depth(ThreadPool& pool) {
    std::vector<float> sizes(depth_);
    pool.run(divide_up(depth_, kSlabRows), [&](int64_t slab, int) {
      const int64_t first = slab * kSlabRows, rows = std::min(kSlabRows, depth_ - first);
      Lanes weights[kSlabRows], sums[kSlabRows] = {};
      for (int64_t panel = 0; panel < panels_.count; ++panel) {
        read(panel, first, rows, weights);
        for (int64_t k = 0; k < rows; ++k) {
          for (int j = 0; j < kColumns; ++j) sums[k][j] += std::abs(weights[k][j]);
        }
      }
      for (int64_t k = 0; k < rows; ++k) sizes[first + k] = std::reduce(sums[k].begin(), sums[k].end());
    });
    const double mean = std::accumulate(sizes.begin(), sizes.end(), 0.0) / static_cast<double>(depth_);
    if (!std::isfinite(mean) || mean == 0) return false;
    for (const float size : sizes) {
      balance_.depth_units.push_back(unit_near(size / mean));
      balance_.depth_scales.push_back(scale_of(balance_.depth_units.back()));
    }
    return true;
  }

  bool balance_columns(ThreadPool& pool) {
    for (auto* each : {&balance_.column_scales, &balance_.column_units, &balance_.column_surpluses})
      each->resize(panels_.count * kColumns);
    std::atomic<bool> dense = true;
    pool.split(panels_.count, divide_up(kGrainElements, depth_ * kColumns),
               [&](int64_t begin, int64_t end, int) {
                 std::vector<Lanes> weights(depth_);
                 for (int64_t panel = begin; panel < end && dense; ++panel) {
                   if (!balance_panel(panel, weights)) dense = false;
                 }
               });
    return dense;
  }

 private:
  void read(int64_t panel, int64_t first, int64_t rows, Lanes* to) const {
    widen_(panels_.at(0, panel) + first * panels_.step_bytes, {0, 1}, reinterpret_cast<std::byte*>(to),
           {0, 1}, 1, rows * kColumns);
  }

  bool balance_panel(int64_t panel, std::vector<Lanes>& weights) const {
    read(panel, 0, depth_, weights.data());
    Lanes sizes{}, rough{}, powers{}, negligible{};
    for (int64_t k = 0; k < depth_; ++k) {
      const float scale = balance_.depth_scales[k];
      for (int j = 0; j < kColumns; ++j) sizes[j] += std::abs(weights[k][j] *= scale);
    }
    // A first scale keeps the fourth powers in range.
    const auto depth = static_cast<double>(depth_);
    for (int j = 0; j < kColumns; ++j) rough[j] = scale_of(unit_near(sizes[j] / depth));
    for (int64_t k = 0; k < depth_; ++k) {
      const float least = balance_.depth_scales[k] == 0 ? 0 : kNegligible;
      for (int j = 0; j < kColumns; ++j) {
        const float weight = weights[k][j] * rough[j];
        powers[j] += (weight * weight) * (weight * weight);
        negligible[j] += std::abs(weight) < least ? 1.0f : 0.0f;
      }
    }

    Lanes scales, surpluses{};
    for (int j = 0; j < kColumns; ++j) {
      const auto allowed = static_cast<float>(std::max(depth_ / kWeightsPerNegligible, kAlwaysAllowed));
      const float unit = sizes[j] == 0 ? 0 : unit_near(std::pow(powers[j] / depth, 0.25) / rough[j]);
      if (std::isnan(unit) || (unit != 0 && negligible[j] > allowed)) return false;
      balance_.column_units[panel * kColumns + j] = unit;
      balance_.column_scales[panel * kColumns + j] = scales[j] = scale_of(unit);
    }
    for (int64_t k = 0; k < depth_; k += kPairedChunk / 2) {
      const float sign = k / kPairedChunk % 2 ? -1 : 1;
      for (int j = 0; j < kColumns; ++j)
        surpluses[j] += sign * (weights[k][j] * scales[j]) * (weights[k + 1][j] * scales[j]);
    }
    std::ranges::copy(surpluses, balance_.column_surpluses.begin() + panel * kColumns);
    return true;
  }

  const Panels& panels_;
  BlockConverter widen_;
  int64_t depth_;
  Balance& balance_;
};

}  // namespace

std::shared_ptr<const Balance> balance_of(const Panels& panels, const FactorTypes& types, ThreadPool& pool) {
  auto balance = std::make_shared<Balance>();
  Balancer balancer(panels, types, *balance);
  return balancer.balance_depth(pool) && balancer.balance_columns(pool) ? balance : nullptr;
}

}  // namespace sardonyx::cpu
