#include "ir/fused/attention.h"

#include <cmath>

#include "core/error.h"
#include "ir/build.h"
#include "ir/builder.h"
#include "ir/fused/rows.h"

namespace sardonyx::ir {
namespace {

Values inputs_of(Value query, Value key, Value value, const AttentionOptions& options) {
  const DType accumulator = compute_type(query.dtype());
  require(query.rank() == 4 && key.rank() == 4 && value.rank() == 4 && is_float(query.dtype()) &&
              compute_type(key.dtype()) == accumulator && compute_type(value.dtype()) == accumulator &&
              query.dim(0) == key.dim(0) && query.dim(3) == key.dim(3) && key.dim(0) == value.dim(0) &&
              key.dim(1) == value.dim(1) && key.dim(2) == value.dim(2) && key.dim(1) > 0 &&
              query.dim(1) % key.dim(1) == 0,
          "expected Q[B, H, S, D], K[B, G, T, D] and V[B, G, T, E] with G dividing H, got ", query, ", ", key,
          " and ", value);
  const auto for_each_score = [&](Value x) {
    if (!x) return x;
    const bool is_usable = x.dtype() == DType::Bool || compute_type(x.dtype()) == accumulator;
    return broadcast_to(is_usable ? x : cast(x, accumulator),
                        {query.dim(0), query.dim(1), query.dim(2), key.dim(2)});
  };
  return {query,
          key,
          value,
          options.scale ? cast(reshape(options.scale, {}), accumulator) : scalar(1, accumulator),
          for_each_score(options.bias),
          for_each_score(options.mask),
          options.sinks ? broadcast_to(cast(options.sinks, accumulator), {query.dim(1)}) : Value()};
}

Value weights_of(Value scores, Value sinks) {
  if (!sinks) return softmax(scores, -1);
  const Value column =
      broadcast_to(along_axis(sinks, 1, 4), {scores.dim(0), scores.dim(1), scores.dim(2), 1});
  return slice(softmax(concat({scores, column}, 3), 3), 3, 0, scores.dim(3));
}

Value decomposed(const Values& inputs, const AttentionOptions& options) {
  const Dim groups = inputs[Attention::kKey].dim(1);
  const Dims heads = {groups, inputs[Attention::kQuery].dim(1) / groups};
  const Value keys = swap_axes(unsqueeze(inputs[Attention::kKey], 2), -1, -2);
  const auto reached = [&](ScoreStage stage, Value x) { return options.visit ? options.visit(stage, x) : x; };
  Value scores = reached(ScoreStage::Scaled,
                         flatten(matmul(unflatten(inputs[Attention::kQuery], 1, heads), keys), 1, 2) *
                             inputs[Attention::kScale]);
  if (options.softcap > 0) scores = tanh(scores / options.softcap) * options.softcap;
  scores = add_mask(add_mask(reached(ScoreStage::Capped, scores), inputs[Attention::kBias]),
                    inputs[Attention::kMask]);
  if (options.causal_offset) {
    const Value last_seen = unsqueeze(arange(scores.dim(2)), 1) + *options.causal_offset;
    scores = add_mask(scores, less_equal(arange(scores.dim(3)), last_seen));
  }
  Value weights = reached(ScoreStage::Weights,
                          weights_of(reached(ScoreStage::Masked, scores), inputs[Attention::kSinks]));
  if (options.zero_nan_rows) weights = where(is_nan(weights), 0, weights);
  return flatten(matmul(unflatten(weights, 1, heads), unsqueeze(inputs[Attention::kValue], 2)), 1, 2);
}

}  // namespace

std::string Attention::attributes() const {
  return cat(softcap > 0 ? cat("softcap=", softcap, " ") : "", zero_nan_rows ? "zero_nan_rows" : "");
}

Value add_mask(Value scores, Value mask) {
  if (!mask) return scores;
  return mask.dtype() == DType::Bool ? where(mask, scores, -INFINITY) : scores + cast(mask, scores.dtype());
}

Value attention(Value query, Value key, Value value, const AttentionOptions& options) {
  const Value fused = options.visit ? Value() : try_attention(query, key, value, options);
  return fused ? fused : decomposed(inputs_of(query, key, value, options), options);
}

Value try_attention(Value query, Value key, Value value, const AttentionOptions& options) {
  const Values inputs = inputs_of(query, key, value, options);
  Builder& builder = Builder::current();
  auto primitive = std::make_shared<Attention>();
  primitive->softcap = options.softcap;
  primitive->zero_nan_rows = options.zero_nan_rows;
  if (!builder.accepts(*primitive, inputs)) return {};
  return swap_axes(builder.emit(std::move(primitive), inputs, compute_type(query.dtype()),
                                {query.dim(0), query.dim(2), query.dim(1), value.dim(3)},
                                options.causal_offset ? Dims{*options.causal_offset} : Dims()),
                   1, 2);
}

}  // namespace sardonyx::ir
