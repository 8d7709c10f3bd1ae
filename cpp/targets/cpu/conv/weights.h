// A convolution's weights[M, kernel..., C / groups] as the right-hand factor of a product.
#pragma once

#include "targets/cpu/gemm/packing.h"

namespace sardonyx::cpu {

// Depthwise weights are one matrix, and one panel as wide as all the filters.
struct WeightLayout : MatrixLayout {
  WeightLayout(const Argument& weights, int64_t groups, bool depthwise, const GemmTypes& types, int threads);

  int64_t panel_width;
};

// Null unless they have a static_view. `joins_taps` takes those along the last axis as more channels.
std::shared_ptr<const Panels> pack_constant_weights(ir::Value weights, int64_t groups, bool depthwise,
                                                    const GemmTypes& types, ThreadPool& pool,
                                                    bool joins_taps = false);

// Whether zero times each is zero, so that padding can be skipped. False unless the sums are float32.
bool are_finite(const Panels& weights, const GemmTypes& types);

}  // namespace sardonyx::cpu
