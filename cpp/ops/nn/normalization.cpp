// The normalizations. Each works in compute_type and rounds once, and no variance is a difference of means.
#include "ops/nn/normalization.h"

#include <limits>

#include "ir/fused/rows.h"

namespace sardonyx::ops {

Value scale_and_shift(Value y, Value scale, Value bias) {
  y = y * cast(broadcastable(scale, "the scale", y.shape()), y.dtype());
  return bias ? y + cast(broadcastable(bias, "the bias", y.shape()), y.dtype()) : y;
}

Moments moments(Value x, const Axes& axes, bool center) {
  const Value mean = center ? reduce(Reduction::Mean, x, axes, /*keep_axes=*/true) : Value();
  const Value deviation = center ? widen(x) - mean : widen(x);
  return {mean, reduce(Reduction::Mean, square(deviation), axes, /*keep_axes=*/true)};
}

Value stashed(const Node& node, Value x) {
  const DType stash = node.dtype("stash_type", DType::Float32);
  require(is_float(stash), "stash_type must be a floating-point type, got ", stash);
  return stash == DType::Float64 ? cast(x, stash) : x;
}

namespace {

// Up to version 6 an attribute says so, then the count of outputs, and from version 14 an attribute again.
bool is_training(const Node& node) {
  if (node.version() <= 6) return !node.flag("is_test");
  if (node.version() >= 14) return node.flag("training_mode");
  for (int output = 1; output < node.output_count(); ++output) {
    if (node.wants(output)) return true;
  }
  return false;
}

Results batch_normalization(Node& node) {
  const Value input = with_rank_at_least(node.input(0), "X", 1);
  const Value x = input.rank() == 1 ? unsqueeze(input, 1) : input;
  // With spatial=0, each position has parameters of its own.
  const int end = !node.flag("spatial", true) && node.input(1).rank() > 1 ? x.rank() : 2;
  // The scale's own extents are static where the input's may not be, and only static parameters fold.
  const Dims declared =
      with_shape(node.input(1), "scale", {x.shape().begin() + 1, x.shape().begin() + end}).shape();
  const Dims aligned = joined(joined({1}, declared), Dims(x.rank() - end, 1));
  DType wide = DType::Float32;
  for (const Value value : node.inputs()) {
    if (value && value.dtype() == DType::Float64) wide = DType::Float64;
  }
  const auto parameter = [&](int index, std::string_view name) {
    return cast(reshape(with_shape(node.input(index), name, declared), aligned), wide);
  };
  const Value scale = parameter(1, "scale");
  const Value bias = parameter(2, "B");
  const Value mean = parameter(3, "the mean");
  const Value variance = parameter(4, "the variance");
  const double epsilon = node.real("epsilon");
  const double momentum = node.real("momentum");
  const auto result = [&](Value y) { return reshape(cast(y, x.dtype()), input.shape()); };

  if (!is_training(node)) {
    for (int output = 1; output < node.output_count(); ++output) {
      require(!node.wants(output), "outside training there is one output, but the node has ",
              node.output_count());
    }
    // In this form the parameters fold, and then fold into a Conv. The mean goes first, or it would cancel.
    return result((cast(x, wide) + -mean) * (scale / sqrt(variance + epsilon)) + bias);
  }
  Axes axes = axis_range(end, x.rank());
  axes.insert(axes.begin(), 0);
  const Moments batch = moments(cast(x, wide), axes);
  const auto statistic = [&](Value value) { return reshape(cast(value, node.input(3).dtype()), declared); };
  return {result((cast(x, wide) - batch.mean) * (scale / sqrt(batch.variance + epsilon)) + bias),
          statistic(mean * momentum + batch.mean * (1 - momentum)),
          statistic(variance * momentum + batch.variance * (1 - momentum)), statistic(batch.mean),
          statistic(batch.variance)};
}

// Of x[N, groups, members, spatial...] whose channels are adjacent in memory. Sums run over the image first,
// so that every pass goes along the channels and the result keeps that order.
Value normalize_interleaved(Value x, Value scale, Value bias, double epsilon) {
  const Dims per_channel = joined({x.dim(0), x.dim(1), x.dim(2)}, Dims(x.rank() - 3, 1));
  const auto spread = [&](Value value) {
    return contiguous(broadcast_to(cast(value, compute_type(x.dtype())), per_channel));
  };
  const auto group_mean = [&](Value values) {
    const Value means = reduce(Reduction::Mean, values, axis_range(3, x.rank()), /*keep_axes=*/true);
    return spread(reduce(Reduction::Mean, means, {2}, /*keep_axes=*/true));
  };
  const Value mean = group_mean(x);
  const Value factor = spread(scale) / sqrt(group_mean(square(widen(x) - mean)) + epsilon);
  return (widen(x) - mean) * factor + spread(bias);
}

// Normalizes each of x[N, groups, members, spatial...]. The parameters are per group or per channel.
Value normalize_groups(const Node& node, Value x, Dim groups, Dim members, Dim parameters_per_group) {
  const Value grouped = unflatten(x, 1, {groups, members});
  const Dims aligned = joined({groups, parameters_per_group}, Dims(x.rank() - 2, 1));
  const auto parameter = [&](int index, std::string_view name) {
    return reshape(with_shape(node.input(index), name, {groups * parameters_per_group}), aligned);
  };
  const Value scale = parameter(1, "the scale");
  const Value bias = parameter(2, "the bias");
  const double epsilon = node.real("epsilon");
  const Value y = is_channels_last(x) ? normalize_interleaved(grouped, scale, bias, epsilon)
                                      : scale_and_shift(normalize(grouped, 2, epsilon), scale, bias);
  return reshape(cast(y, node.input(0).dtype()), x.shape());
}

Results instance_normalization(Node& node) {
  const Value x = with_rank_at_least(node.input(0), "the input", 2);
  return normalize_groups(node, x, x.dim(1), 1, 1);
}

// Before version 21 the scale and the bias are per group.
Results group_normalization(Node& node) {
  const Value x = with_rank_at_least(node.input(0), "X", 2);
  const int64_t groups = positive_integer(node, "num_groups");
  require(x.dim(1) % groups == 0, "the channels must divide into ", groups, " groups, but X is ", x);
  const Dim members = x.dim(1) / groups;
  return normalize_groups(node, stashed(node, x), groups, members, node.version() < 21 ? 1 : members);
}

Results layer_normalization(Node& node) {
  const Value x = stashed(node, node.input(0));
  const int axis = x.axis(node.integer("axis"));
  const double epsilon = node.real("epsilon");
  const Value y = cast(scale_and_shift(normalize(x, axis, epsilon), node.input(1), node.optional_input(2)),
                       node.input(0).dtype());
  if (!node.wants(1) && !node.wants(2)) return y;
  const Moments row = moments(x, axis_range(axis, x.rank()));
  const DType stash = node.working_type(node.dtype("stash_type", DType::Float32));
  return {y, cast(row.mean, stash), cast(1.0 / sqrt(row.variance + epsilon), stash)};
}

Results rms_normalization(Node& node) {
  const Value x = stashed(node, node.input(0));
  const Value scale = node.input(1);
  Value y = normalize(x, x.axis(node.integer("axis")), node.real("epsilon"), /*center=*/false);
  if (scale.dtype() == DType::Float64) y = cast(y, DType::Float64);
  return cast(scale_and_shift(y, scale, {}), scale.dtype());
}

Results lp_normalization(Node& node) {
  const Value input = node.input(0);
  const Axes axes = {input.axis(node.integer("axis"))};
  const int64_t p = node.integer("p");
  require(p == 1 || p == 2, "p must be 1 or 2, got ", p);
  // The result is at most 1, so the powers must neither overflow nor vanish on the way.
  const Value peak = reduce(Reduction::Max, abs(input), axes, /*keep_axes=*/true);
  const Value usable = greater(peak, 0) & less(peak, std::numeric_limits<double>::infinity());
  const Value x = widen(input) / where(usable, peak, 1);
  const Value sum = reduce(Reduction::Sum, p == 1 ? abs(x) : square(x), axes, /*keep_axes=*/true);
  return cast(x / where(equal(sum, 0), 1, p == 1 ? sum : sqrt(sum)), input.dtype());
}

// Before opset 9, flags chose the axes and whether to divide.
Results mean_variance_normalization(Node& node) {
  const Value x = node.input(0);
  Axes axes = node.integers("axes").empty() ? axis_range(0, x.rank()) : node.integers("axes");
  if (!node.flag("across_channels", true)) std::erase(axes, 1);
  const Moments all = moments(x, axes);
  const Value centred = widen(x) - all.mean;
  if (!node.flag("normalize_variance", true)) return cast(centred, x.dtype());
  return cast(centred / (sqrt(all.variance) + node.real("epsilon", 1e-9)), x.dtype());
}

Results local_response_normalization(Node& node) {
  const Value x = widen(with_rank_at_least(node.input(0), "X", 2));
  const int64_t size = positive_integer(node, "size");
  const Dim channels = x.dim(1);
  Dims before(x.rank());
  Dims after(x.rank());
  before[1] = min((size - 1) / 2, channels);
  after[1] = min(size / 2, channels);
  const Value neighbours =
      windows(pad(square(x), before, after, 0), 1, channels, before[1] + after[1] + 1, 1);
  const Value energy =
      reduce(Reduction::Sum, neighbours, {2}) * (node.real("alpha") / static_cast<double>(size));
  return cast(x / power(energy + node.real("bias"), node.real("beta")), node.input(0).dtype());
}

const Family kNormalizationFamily("", {{"BatchNormalization", batch_normalization},
                                       {"InstanceNormalization", instance_normalization},
                                       {"GroupNormalization", group_normalization},
                                       {"LayerNormalization", layer_normalization},
                                       {"RMSNormalization", rms_normalization},
                                       {"LpNormalization", lp_normalization},
                                       {"MeanVarianceNormalization", mean_variance_normalization},
                                       {"LRN", local_response_normalization}});

}  // namespace
}  // namespace sardonyx::ops
