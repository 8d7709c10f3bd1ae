// Softmax, its relatives, and the losses that go with them.
#include "ir/fused/rows.h"
#include "ops/nn/operands.h"

namespace sardonyx::ops {
namespace {

// Before version 13, a row is all the axes from `axis` on.
Value over_rows(const Node& node, Value (*function)(Value x, int axis)) {
  const Value x = node.input(0);
  const int axis = x.axis(node.integer("axis"));
  const Value rows = node.version() < 13 ? flatten(x, axis, x.rank() - 1) : x;
  return reshape(cast(function(rows, axis), x.dtype()), x.shape());
}

Results soft_max(Node& node) {
  return over_rows(node, [](Value x, int axis) { return softmax(x, axis); });
}

Results log_soft_max(Node& node) {
  return over_rows(node, [](Value x, int axis) { return softmax(x, axis, /*logarithm=*/true); });
}

Results hard_max(Node& node) {
  return over_rows(node, [](Value x, int axis) {
    if (x.dim(axis) == 0) return x;
    return equal(iota(x.shape(), axis), arg_reduce(Reduction::ArgMax, x, axis, /*keep_axis=*/true));
  });
}

// Of log_probabilities[N, C, d...], with the node's targets[N, d...] and optional weights[C].
Value likelihood_loss(const Node& node, Value log_probabilities) {
  enum : uint8_t { kMean, kSum, kNone };
  const int reduction = node.choice("reduction", {"mean", "sum", "none"});
  const Value rows = move_axis(log_probabilities, 1, -1);
  const Dims shape(rows.shape().begin(), rows.shape().end() - 1);
  Value targets = cast(with_shape(node.input(1), "the targets", shape), DType::Int64);
  const Value ignored =
      node.has("ignore_index") ? equal(targets, node.integer("ignore_index")) : full(shape, 0, DType::Bool);
  targets = where(ignored, 0, targets);

  Value weights = full(shape, 1, compute_type(rows.dtype()));
  if (const Value per_class = with_shape(node.optional_input(2), "the weights", {rows.dim(-1)})) {
    weights = widen(take(per_class, targets, 0));
  }
  // Selected and not multiplied, since an ignored row may hold -inf.
  const Value losses = where(ignored, 0, -widen(gather(rows, {targets})) * weights);
  if (reduction == kNone) return losses;
  const Axes all = axis_range(0, losses.rank());
  const Value total = reduce(Reduction::Sum, losses, all);
  return reduction == kSum ? total : total / reduce(Reduction::Sum, where(ignored, 0, weights), all);
}

Results negative_log_likelihood_loss(Node& node) {
  const Value input = with_rank_at_least(node.input(0), "the input", 2);
  return cast(likelihood_loss(node, input), input.dtype());
}

Results softmax_cross_entropy_loss(Node& node) {
  const Value scores = with_rank_at_least(node.input(0), "the scores", 2);
  const Value log_probabilities = softmax(scores, 1, /*logarithm=*/true);
  return {cast(likelihood_loss(node, log_probabilities), scores.dtype()),
          cast(log_probabilities, scores.dtype())};
}

const Family kSoftmaxFamily("", {{"Softmax", soft_max},
                                 {"LogSoftmax", log_soft_max},
                                 {"Hardmax", hard_max},
                                 {"NegativeLogLikelihoodLoss", negative_log_likelihood_loss},
                                 {"SoftmaxCrossEntropyLoss", softmax_cross_entropy_loss}});

}  // namespace
}  // namespace sardonyx::ops
