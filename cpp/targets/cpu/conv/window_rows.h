// A convolution's windows as the rows of a product, through a table of addresses.
#pragma once

#include "targets/cpu/conv/geometry.h"
#include "targets/cpu/gemm/sources.h"

namespace sardonyx::cpu {

class WindowRows final : public RowSource {
 public:
  WindowRows(const Geometry& geometry, int64_t line_taps, int element_bytes, const std::byte* zeros,
             bool skips_zeros)
      : geometry_(geometry),
        outer_taps_(geometry.outer_taps()),
        line_taps_(line_taps),
        element_bytes_(element_bytes),
        zeros_(zeros),
        skips_zeros_(skips_zeros) {}

  int64_t segments() const { return outer_taps_ * line_taps_; }

  // The table, and room for the list of lines.
  int64_t scratch_per_row() const override {
    return (segments() + outer_taps_) * static_cast<int64_t>(sizeof(std::byte*));
  }

  void fetch(int64_t, int64_t first, int64_t count, std::byte* scratch, GemmCall& call) const override;

 private:
  const Geometry& geometry_;
  int64_t outer_taps_;
  int64_t line_taps_;
  int element_bytes_;
  const std::byte* zeros_;
  bool skips_zeros_;
};

}  // namespace sardonyx::cpu
