#include "targets/cpu/conv/weights.h"

#include <utility>

namespace sardonyx::cpu {

WeightLayout::WeightLayout(const Argument& weights, int64_t groups, bool depthwise, const GemmTypes& types,
                           int threads) {
  const size_t last = weights.shape.size() - 1;
  const int64_t lanes = types.loop->lanes;
  if (depthwise) groups = 1;
  depth = weights.shape[last];
  columns = weights.shape[0] / groups;
  strides = {weights.strides[last], weights.strides[0]};
  matrices.push({groups, {columns * weights.strides[0]}});
  for (size_t axis = 1; axis < last; ++axis) segments.push({weights.shape[axis], {weights.strides[axis]}});
  panel_width = depthwise ? std::max(round_up(columns, lanes), lanes)
                          : types.packed_width(segments.size(), depth, columns, threads);
}

std::shared_ptr<const Panels> pack_constant_weights(ir::Value weights, int64_t groups, bool depthwise,
                                                    const GemmTypes& types, ThreadPool& pool,
                                                    bool joins_taps) {
  std::optional<Argument> view = static_view(weights);
  if (!view) return nullptr;
  if (joins_taps) view->shape.back() *= std::exchange(view->shape.end()[-2], 1);
  const WeightLayout layout(*view, groups, depthwise, types, pool.threads());
  return pack_constant(weights, layout, types, layout.panel_width, pool);
}

// The microkernel can read every packed form: here as one long column of vectors.
bool are_finite(const Panels& weights, const GemmTypes& types) {
  if (types.sum != DType::Float32 || weights.bytes() == 0) return false;
  const int lanes = weights.loop->lanes;
  const int64_t pitch = weights.step_bytes / weights.width * lanes;
  const std::vector<float> zeros(weights.bytes() / pitch);
  std::vector<float> sums(lanes);
  weights.loop->multiply({.a = zeros.data(),
                          .b = weights.data,
                          .b_pitch = pitch,
                          .panel_vectors = 1,
                          .c = sums.data(),
                          .rows = 1,
                          .columns = lanes,
                          .depth = std::ssize(zeros)});
  return std::ranges::all_of(sums, [](float sum) { return sum == 0; });
}

}  // namespace sardonyx::cpu
