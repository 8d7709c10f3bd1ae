// The adjoints of sliding a window: ConvTranspose and Col2Im.
#include <algorithm>
#include <numeric>

#include "ir/finite.h"
#include "ir/layout.h"
#include "ops/nn/window.h"

namespace sardonyx::ops {
namespace {

// Before cropping, output position q * stride + r belongs to phase r. The positions of one phase all use the
// same taps of the kernel, so they are an ordinary convolution of the input, with no inserted zeros.
struct PhaseRun {
  int64_t phases = 1;  // neighbouring phases whose taps are neighbours too share a Conv
  int64_t taps = 0;
  int64_t first_tap = 0;
  int64_t lag = 0;  // the first tap reads input position q - lag
};

struct TransposedAxis {
  int64_t stride;
  int64_t dilation;
  int64_t tap_step;  // between the taps of one phase, in the kernel
  int64_t input_step;
  std::vector<PhaseRun> runs;  // they cover the phases in order
  Dim first_period;            // the q from which outputs are kept
  Dim periods;
  Dim crop;
  Dim extent;

  // The zeros before the input in the Conv of a run.
  Dim lead(const PhaseRun& run) const { return run.lag + (run.taps - 1) * input_step - first_period; }
};

TransposedAxis plan_axis(int64_t kernel, int64_t stride, int64_t dilation, Dim before, Dim extent,
                         bool merge) {
  const int64_t common = std::gcd(stride, dilation);
  TransposedAxis axis{stride, dilation, stride / common, dilation / common};
  std::vector<std::pair<int64_t, int64_t>> starts;  // each phase that has taps, and its first one
  for (int64_t tap = 0; tap < std::min(kernel, axis.tap_step); ++tap)
    starts.emplace_back(tap * dilation % stride, tap);
  std::sort(starts.begin(), starts.end());
  int64_t next = 0;
  for (const auto& [phase, tap] : starts) {
    if (phase > next) axis.runs.push_back({phase - next});
    const int64_t taps = (kernel - tap - 1) / axis.tap_step + 1;
    if (merge && dilation == 1 && tap > 0 && axis.runs.back().taps == taps) {
      ++axis.runs.back().phases;
    } else {
      axis.runs.push_back({1, taps, tap, tap * dilation / stride});
    }
    next = phase + 1;
  }
  if (stride > next) axis.runs.push_back({stride - next});
  axis.first_period = before / stride;
  axis.crop = before % stride;
  axis.periods = ceil_divide(axis.crop + extent, stride);
  axis.extent = extent;
  return axis;
}

struct Transposed {
  Value x;
  Value weights;  // [G, C / G, M / G, kernel...]
  Value bias;     // [G, M / G], or absent
  std::vector<TransposedAxis> axes;
};

// One run of each axis, as [N, periods1, phases1, periods2, phases2, ..., G, M / G].
Value convolve_runs(const Transposed& problem, const std::vector<PhaseRun>& runs) {
  const int64_t rank = std::ssize(runs);
  const Dim groups = problem.weights.dim(0);
  const Dim filters = problem.weights.dim(2);
  const DType dtype = problem.x.dtype();
  Dims shape = {problem.x.dim(0)};
  for (int axis = 0; axis < rank; ++axis)
    shape = joined(shape, {problem.axes[axis].periods, runs[axis].phases});
  shape = joined(shape, {groups, filters});
  if (std::any_of(runs.begin(), runs.end(), [](const PhaseRun& run) { return run.taps == 0; })) {
    return problem.bias ? broadcast_to(problem.bias, shape) : full(shape, 0, dtype);
  }

  Value weights = swap_axes(problem.weights, 1, 2);
  Sliding sliding{Shape(rank, 1)};
  Dims channels = {groups};
  Dims kernel;
  for (int axis = 0; axis < rank; ++axis) {
    const TransposedAxis& plan = problem.axes[axis];
    const PhaseRun& run = runs[axis];
    const int64_t at = 3 + 2 * axis;
    weights = slice(weights, at, run.first_tap, weights.dim(at) - run.first_tap);
    weights = flip(windows(weights, at, run.phases, run.taps, 1, plan.tap_step), at + 1);
    weights = move_axis(weights, at, 1 + axis);
    sliding.dilations.push_back(plan.input_step);
    sliding.pads_before.push_back(plan.lead(run));
    sliding.positions.push_back(plan.periods);
    channels.emplace_back(run.phases);
    kernel.emplace_back(run.taps);
  }
  channels.push_back(filters);
  weights = reshape(weights, joined({product(channels), problem.weights.dim(1)}, kernel));
  Value y = move_axis(conv(problem.x, weights, sliding, groups.pin()), 1, -1);
  if (problem.bias) {
    const Value bias = reshape(problem.bias, joined(joined({groups}, Dims(rank, 1)), {filters}));
    y = y + widen(reshape(broadcast_to(bias, channels), {product(channels)}));
  }
  Axes order = {0};
  for (int axis = 0; axis < rank; ++axis) order.insert(order.end(), {1 + axis, rank + 2 + axis});
  order.insert(order.end(), {rank + 1, 2 * rank + 2});
  return transpose(unflatten(cast(y, dtype), -1, channels), order);
}

// Joins the runs of the axes for which none has been chosen yet.
Value interleave(const Transposed& problem, std::vector<PhaseRun>& chosen) {
  const int64_t axis = std::ssize(chosen);
  if (chosen.size() == problem.axes.size()) return convolve_runs(problem, chosen);
  Values parts;
  for (const PhaseRun& run : problem.axes[axis].runs) {
    chosen.push_back(run);
    parts.push_back(interleave(problem, chosen));
    chosen.pop_back();
  }
  return parts.size() == 1 ? parts[0] : concat(parts, 2 + 2 * axis);
}

std::vector<TransposedAxis> plan_axes(const Node& node, const Dims& image, const Shape& kernel,
                                      int64_t groups) {
  const int rank = static_cast<int>(image.size());
  const Shape strides = integer_list(node, "strides", rank, 1);
  const Shape dilations = integer_list(node, "dilations", rank, 1);
  const Shape pads = integer_list(node, "pads", 2 * rank, 0);
  const Shape extra = integer_list(node, "output_padding", rank, 0);
  const AutoPad mode = auto_pad(node);
  // Some exporters put the batch and the channels in front.
  const int given = static_cast<int>(node.integers("output_shape").size());
  const Shape target = integer_list(node, "output_shape", given == rank + 2 ? given : rank, 0);

  // A depthwise Conv is quickest with one filter per channel, so its phases stay apart while they are few.
  constexpr double kMostSeparatePhases = 16;
  const bool merge = groups == 1 || std::accumulate(strides.begin(), strides.end(), 1.0, std::multiplies()) >
                                        kMostSeparatePhases;

  std::vector<TransposedAxis> axes;
  for (int axis = 0; axis < rank; ++axis) {
    const Dim whole =
        (image[axis] - 1) * strides[axis] + extra[axis] + (kernel[axis] - 1) * dilations[axis] + 1;
    Dim before = pads[axis];
    Dim extent = whole - before - pads[rank + axis];
    if (given > 0 || mode == AutoPad::SameUpper || mode == AutoPad::SameLower) {
      extent = given > 0 ? target[target.size() - rank + axis] : image[axis] * strides[axis];
      const Dim total = max(whole - extent, 0);
      before = mode == AutoPad::SameUpper ? total / 2 : total - total / 2;
    }
    require(extent >= 0, "the pads ", pads, " crop more than the ", whole, " positions of spatial axis ",
            axis);
    axes.push_back(plan_axis(kernel[axis], strides[axis], dilations[axis], before, extent, merge));
  }
  return axes;
}

// Adds columns[N, C, taps, blocks] into a flat image at places[taps, blocks].
Value fold(Value columns, Value places, Dim image_size, bool overlapping) {
  const DType dtype = columns.dtype();
  Reduction op = Reduction::Replace;
  if (overlapping) {
    require(dtype != DType::String, "strings cannot be added, so their blocks must not overlap");
    op = dtype == DType::Bool ? Reduction::Max : Reduction::Sum;
    if (is_float(dtype)) columns = widen(columns);
  }
  const auto per_block = [&](Value image) {
    return broadcast_to(unsqueeze(unsqueeze(image, 2), 2), joined(columns.shape(), {image_size}));
  };
  const Value blank = zeros({columns.dim(0), columns.dim(1), image_size}, columns.dtype());
  return cast(scatter(blank, per_block, {places}, columns, op), dtype);
}

// columns[N, C, block..., positions...] without a scatter. Tap j * stride + r of the block at p falls on
// (p + j) * stride + r, so each pixel is a sum over j, along a diagonal of the columns padded with zeros. An
// axis with a dilation has no stride, and a steeper diagonal.
Value overlap_and_add(Value columns, const Shape& strides, const Shape& dilations) {
  const int rank = static_cast<int>(strides.size());
  Dims before(columns.rank(), 0);
  Dims after = before;
  for (int axis = 0; axis < rank; ++axis) {
    const Dim overlap = ceil_divide(columns.dim(2 + axis), strides[axis]);
    after[2 + axis] = overlap * strides[axis] - columns.dim(2 + axis);
    before[2 + rank + axis] = after[2 + rank + axis] = (overlap - 1) * dilations[axis];
  }
  const Value padded = pad(columns, before, after, 0);
  Dims shape = {padded.dim(0), padded.dim(1)};
  Dims steps = {padded.strides()[0], padded.strides()[1]};
  Dims image = shape;
  Dim offset = padded.offset();
  Axes summed;
  for (int axis = 0; axis < rank; ++axis) {
    const Dim tap_step = padded.strides()[2 + axis], step = padded.strides()[2 + rank + axis];
    const Dim reach = before[2 + rank + axis], periods = columns.dim(2 + rank + axis) + reach;
    summed.push_back(std::ssize(shape));
    shape = joined(shape, {reach / dilations[axis] + 1, periods, strides[axis]});
    steps = joined(steps, {tap_step * strides[axis] - step * dilations[axis], step, tap_step});
    offset = offset + reach * step;
    image.push_back(periods * strides[axis]);
  }
  const Value sums =
      cast(reduce(Reduction::Sum, strided(padded, shape, steps, offset), summed), columns.dtype());
  if (!is_channels_last(columns)) return reshape(sums, image);
  std::rotate(image.begin() + 1, image.begin() + 2, image.end());
  return move_axis(reshape(move_axis(sums, 1, -1), image), -1, 1);
}

// Adds columns[N, C, block..., positions...] where the blocks land in an image with these extents.
Value add_blocks(Value columns, const Window& window, const Dims& image) {
  const Sliding& sliding = window.sliding;
  const int rank = static_cast<int>(image.size());
  // The zeros must stay fewer than the columns' own elements, or so.
  bool is_regular = rank <= 3 && is_float(columns.dtype());
  for (int axis = 0; axis < rank; ++axis) {
    is_regular = is_regular &&
                 sliding.strides[axis] <= (sliding.dilations[axis] == 1 ? window.kernel[axis] : 1) &&
                 sliding.positions[axis] * sliding.strides[axis] >= 2 * window.extent(axis);
  }
  if (is_regular) {
    const Value sums = overlap_and_add(columns, sliding.strides, sliding.dilations);
    Dims before = {0, 0};
    Dims after = before;
    for (int axis = 0; axis < rank; ++axis) {
      before.push_back(-sliding.pads_before[axis]);
      after.push_back(image[axis] + sliding.pads_before[axis] - sums.dim(2 + axis));
    }
    return pad(sums, before, after, 0);
  }

  Dims padded;
  Value places = scalar(0, DType::Int64);
  bool overlapping = false;
  for (int axis = 0; axis < rank; ++axis) {
    const Dim reach = (sliding.positions[axis] - 1) * sliding.strides[axis] + window.extent(axis);
    padded.push_back(max(image[axis] + sliding.pads_before[axis], reach));
    places = places * padded[axis] +
             positions_along(window.kernel[axis], axis, 2 * rank) * sliding.dilations[axis] +
             positions_along(sliding.positions[axis], rank + axis, 2 * rank) * sliding.strides[axis];
    // Two blocks meet if a multiple of the stride is also one of the dilation, within a block's reach.
    overlapping |= std::lcm(sliding.strides[axis], sliding.dilations[axis]) < window.extent(axis) &&
                   sliding.positions[axis] > 1;
  }
  const Dims blocks = {element_count(window.kernel), product(sliding.positions)};
  columns = reshape(columns, joined({columns.dim(0), columns.dim(1)}, blocks));
  Value y = unflatten(fold(columns, reshape(places, blocks), product(padded), overlapping), 2, padded);
  for (int axis = 0; axis < rank; ++axis) y = slice(y, 2 + axis, sliding.pads_before[axis], image[axis]);
  return y;
}

Results columns_to_image(Node& node) {
  const Value input = with_rank(node.input(0), "the input", 3);
  const Dims image = node.read_dims(with_rank(node.input(1), "image_shape", 1));
  const int rank = static_cast<int>(image.size());
  const Shape block = pin(node.read_dims(with_shape(node.input(2), "block_shape", {rank})));
  for (int axis = 0; axis < rank; ++axis) {
    require(image[axis] >= 0 && image[axis] <= kMaxElements, "image_shape must hold extents, got ", image);
    require(block[axis] >= 1 && block[axis] <= kMaxAttribute, "block_shape must be from 1 to ", kMaxAttribute,
            ", got ", block);
  }
  const Window window = read_window(node, image, block);
  const Sliding& sliding = window.sliding;
  const Dim taps = element_count(block);
  const Dim blocks = product(sliding.positions);
  require(input.dim(1) % taps == 0 && input.dim(2) == blocks, "the input must have shape [N, C * ", taps,
          ", ", blocks, "], got ", input);
  const Dims split = joined(joined({input.dim(0), input.dim(1) / taps}, to_dims(block)), sliding.positions);
  return add_blocks(reshape(input, split), window, image);
}

// A Conv for each run of phases.
Value by_phases(const Transposed& problem) {
  Dims shape = {problem.x.dim(0)};
  for (const TransposedAxis& axis : problem.axes) shape.push_back(axis.periods * axis.stride);
  shape.push_back(problem.weights.dim(0) * problem.weights.dim(2));
  std::vector<PhaseRun> chosen;
  Value y = reshape(interleave(problem, chosen), shape);
  for (int axis = 0; axis < std::ssize(problem.axes); ++axis) {
    y = slice(y, 1 + axis, problem.axes[axis].crop, problem.axes[axis].extent);
  }
  return move_axis(y, -1, 1);
}

// Whether any of those Convs reads zeros beyond the input.
bool phases_need_padding(const Transposed& problem) {
  for (int axis = 0; axis < std::ssize(problem.axes); ++axis) {
    const TransposedAxis& plan = problem.axes[axis];
    for (const PhaseRun& run : plan.runs) {
      const Dim end = plan.first_period + plan.periods - run.lag;
      if (run.taps > 0 && (plan.lead(run) > 0 || end > problem.x.dim(2 + axis))) return true;
    }
  }
  return false;
}

// Each pixel times each tap, as [N, M, taps, spatial...] in the memory order of x.
Value tap_products(Value x, Value weights) {
  const int rank = x.rank() - 2;
  weights = flatten(weights, 3, -1);
  const Dim groups = weights.dim(0), channels = weights.dim(1), filters = weights.dim(2),
            taps = weights.dim(3);
  if (!is_channels_last(x)) {
    const Value planes = reshape(x, {x.dim(0), groups, channels, product(spatial_shape(x))});
    return reshape(matmul(swap_axes(flatten(weights, 2, 3), 1, 2), planes),
                   joined({x.dim(0), groups * filters, taps}, spatial_shape(x)));
  }
  const Value pointwise =
      reshape(swap_axes(weights, 1, 3), joined({groups * taps * filters, channels}, Dims(rank, 1)));
  const Value products =
      conv(x, pointwise, {Shape(rank, 1), Shape(rank, 1), Dims(rank, 0), spatial_shape(x)}, groups.pin());
  return flatten(swap_axes(unflatten(products, 1, {groups, taps, filters}), 2, 3), 1, 2);
}

// As it is defined: each pixel times the kernel is a block, and the blocks are added where they land.
Value by_blocks(const Transposed& problem, const Shape& kernel) {
  Window window{kernel, {.positions = spatial_shape(problem.x)}};
  Dims image;
  for (const TransposedAxis& axis : problem.axes) {
    window.sliding.strides.push_back(axis.stride);
    window.sliding.dilations.push_back(axis.dilation);
    window.sliding.pads_before.push_back(axis.first_period * axis.stride + axis.crop);
    image.push_back(axis.extent);
  }
  const Value columns = tap_products(problem.x, problem.weights);
  const Value y = add_blocks(unflatten(columns, 2, to_dims(kernel)), window, image);
  return cast(add_channel_bias(y, problem.bias ? flatten(problem.bias, 0, 1) : Value()), problem.x.dtype());
}

Results conv_transpose(Node& node) {
  const Value x = with_rank_at_least(node.input(0), "X", 3);
  const Value weights = with_rank(node.input(1), "W", x.rank());
  const int64_t groups = positive_integer(node, "group", 1);
  require(x.dim(1) == weights.dim(0), "X must have ", weights.dim(0), " channels, since W is ", weights,
          ", got ", x);
  require(x.dim(1) % groups == 0, "the channels must divide into ", groups, " groups, but X is ", x);
  const Dim filters = weights.dim(1) * groups;
  const Value bias = with_shape(node.optional_input(2), "the bias", {filters});
  const Shape kernel = kernel_of(node, weights);
  const Transposed problem{x, unflatten(weights, 0, {groups, weights.dim(0) / groups}),
                           bias ? reshape(bias, {groups, weights.dim(1)}) : bias,
                           plan_axes(node, spatial_shape(x), kernel, groups)};
  // Each phase would transpose a planar input, which costs more than adding up the blocks of a few filters.
  constexpr int64_t kFewFilters = 16;
  if (!is_channels_last(x) && groups == 1 && filters <= kFewFilters &&
      filters * element_count(kernel) < x.dim(1) * 4)
    return by_blocks(problem, kernel);
  // Otherwise the phases are quicker, but their padding is no part of the operator: times an infinite weight
  // it is NaN. Around a single pixel, as in a generator's first layer, it would be nearly all of their work.
  const bool shuns_padding = !is_known_finite(weights) || product(spatial_shape(x)) == 1;
  return shuns_padding && phases_need_padding(problem) ? by_blocks(problem, kernel) : by_phases(problem);
}

const Family kTransposedFamily("", {{"ConvTranspose", conv_transpose}, {"Col2Im", columns_to_image}});

}  // namespace
}  // namespace sardonyx::ops
