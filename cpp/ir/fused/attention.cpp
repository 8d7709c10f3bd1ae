#include "ir/fused/attention.h"

#include <cmath>

#include "ir/build.h"
#include "ir/builder.h"
#include "ir/fused/rows.h"

namespace sardonyx::ir {
namespace {

Value decomposed(const Values& inputs, const AttentionOptions& options) {
  const Dim groups = inputs[1].dim(1);
  const Dims heads = {groups, inputs[0].dim(1) / groups};
  const Value keys = swap_axes(unsqueeze(inputs[1], 2), -1, -2);
  const auto reached = [&](ScoreStage stage, Value x) { return options.visit ? options.visit(stage, x) : x; };
  Value scores =
      reached(ScoreStage::Scaled, flatten(matmul(unflatten(inputs[0], 1, heads), keys), 1, 2) * inputs[3]);
  scores = add_mask(reached(ScoreStage::Capped, scores), inputs[4]);
  if (options.causal_offset) {
    const Value last_seen = unsqueeze(arange(scores.dim(2)), 1) + *options.causal_offset;
    scores = add_mask(scores, less_equal(arange(scores.dim(3)), last_seen));
  }
  Value weights = reached(ScoreStage::Weights, softmax(reached(ScoreStage::Masked, scores), -1));
  if (options.zero_nan_rows) weights = where(is_nan(weights), 0, weights);
  return flatten(matmul(unflatten(weights, 1, heads), unsqueeze(inputs[2], 2)), 1, 2);
}

}  // namespace

Value add_mask(Value scores, Value mask) {
  if (!mask) return scores;
  return mask.dtype() == DType::Bool ? where(mask, scores, -INFINITY) : scores + cast(mask, scores.dtype());
}

Value attention(Value query, Value key, Value value, const AttentionOptions& options) {
  const DType accumulator = compute_type(query.dtype());
  require(query.rank() == 4 && key.rank() == 4 && value.rank() == 4 && is_float(query.dtype()) &&
              compute_type(key.dtype()) == accumulator && compute_type(value.dtype()) == accumulator &&
              query.dim(0) == key.dim(0) && query.dim(3) == key.dim(3) && key.dim(0) == value.dim(0) &&
              key.dim(1) == value.dim(1) && key.dim(2) == value.dim(2) && key.dim(1) > 0 &&
              query.dim(1) % key.dim(1) == 0,
          "expected Q[B, H, S, D], K[B, G, T, D] and V[B, G, T, E] with G dividing H, got ", query, ", ", key,
          " and ", value);
  Value mask = options.mask;
  if (mask) {
    const bool is_usable = mask.dtype() == DType::Bool || compute_type(mask.dtype()) == accumulator;
    mask = broadcast_to(is_usable ? mask : cast(mask, accumulator),
                        {query.dim(0), query.dim(1), query.dim(2), key.dim(2)});
  }
  const Value scale = options.scale ? cast(reshape(options.scale, {}), accumulator) : scalar(1, accumulator);
  const Values inputs = {query, key, value, scale, mask};

  Builder& builder = Builder::current();
  auto primitive = std::make_shared<Attention>();
  primitive->zero_nan_rows = options.zero_nan_rows;
  if (options.visit || !builder.accepts(*primitive, inputs)) return decomposed(inputs, options);
  return swap_axes(builder.emit(std::move(primitive), inputs, accumulator,
                                {query.dim(0), query.dim(2), query.dim(1), value.dim(3)},
                                options.causal_offset ? Dims{*options.causal_offset} : Dims()),
                   1, 2);
}

}  // namespace sardonyx::ir
