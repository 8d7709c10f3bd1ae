// Operators that read an image at computed coordinates: GridSample, AffineGrid and DeformConv.
#include "ops/nn/interpolation.h"
#include "ops/nn/window.h"

namespace sardonyx::ops {
namespace {

enum class Padding : uint8_t { Zeros, Border, Reflection };

// Brings whole positions inside the axis, unless the padding is zeros.
Value pad_positions(Value positions, Dim size, Padding padding, bool align_corners) {
  if (padding == Padding::Zeros) return positions;
  if (padding == Padding::Reflection) {
    // The mirrors are at the centres of the outermost pixels, or at their far edges.
    const Dim period = max(align_corners ? size * 2 - 2 : size * 2, 1);
    const Value phase = modulo(positions, period);
    positions = minimum(phase, (align_corners ? period : period - 1) - phase);
  }
  return clamp(positions, 0, size - 1);
}

// Of pixels[N, 1, C, image...] at coordinates[N, points, 1] for each axis. Elements of any dtype stay exact.
Value sample_nearest(Value pixels, const Values& coordinates, Padding padding, bool align_corners) {
  Values positions;
  Value inside = scalar(1, DType::Bool);
  for (const Value coordinate : coordinates) {
    const Dim size = pixels.dim(3 + std::ssize(positions));
    const Value position = pad_positions(round(coordinate), size, padding, align_corners);
    positions.push_back(cast(clamp(position, 0, size - 1), DType::Int64));
    inside = inside & less_equal(0, position) & less(position, size);
  }
  const Value y = gather(pixels, positions);
  return padding == Padding::Zeros ? where(inside, y, zeros({}, y.dtype())) : y;
}

// Integers are truncated, as the spec's cast does, but not for what the weights' rounding took off them.
Value as_pixels(Value y, DType dtype) {
  if (!is_integer(dtype)) return cast(y, dtype);
  const double rounding = y.dtype() == DType::Float64 ? 0x1p-49 : 0x1p-20;
  return saturate(where(less_equal(abs(y - round(y)), abs(y) * rounding), y, map(ScalarOp::Truncate, {y})),
                  dtype);
}

Results grid_sample(Node& node) {
  const Value x = with_rank_at_least(node.input(0), "X", 3);
  const Value grid = with_rank(node.input(1), "the grid", x.rank());
  const int rank = x.rank() - 2;
  const Dims points(grid.shape().begin() + 1, grid.shape().end() - 1);
  with_shape(grid, "the grid", joined(joined({x.dim(0)}, points), {rank}));
  const Filter filter{static_cast<Interpolation>(node.version() < 20
                                                     ? node.choice("mode", {"nearest", "bilinear", "bicubic"})
                                                     : node.choice("mode", {"nearest", "linear", "cubic"}))};
  const auto padding = static_cast<Padding>(node.choice("padding_mode", {"zeros", "border", "reflection"}));
  const bool align_corners = node.flag("align_corners");
  if (x.size() == 0) return zeros(joined({x.dim(0), x.dim(1)}, points), x.dtype());

  const bool wide = x.dtype() == DType::Float64 || x.dtype() == DType::Complex128;
  const Value locations = wide ? cast(grid, DType::Float64) : widen(grid);
  Values coordinates;
  for (int axis = 0; axis < rank; ++axis) {
    const Dim size = x.dim(2 + axis);
    // The grid lists the innermost axis first.
    Value unit = reshape(select(locations, -1, rank - 1 - axis), {x.dim(0), product(points), 1}) + 1;
    // Further out than these bounds no tap changes, and infinity would turn the weights into NaN.
    if (align_corners && padding != Padding::Reflection) unit = clamp(unit, -8, 10);
    const Value coordinate = align_corners ? unit / 2 * (size - 1) : (unit * size - 1) / 2;
    coordinates.push_back(padding == Padding::Reflection ? coordinate : clamp(coordinate, -3, size + 2));
  }
  const Value pixels = unsqueeze(arranged_for_reads(x, static_cast<double>(grid.size().hint())), 1);
  Value y;
  if (filter.mode == Interpolation::Nearest) {
    y = sample_nearest(pixels, coordinates, padding, align_corners);
  } else {
    std::vector<Taps> taps;
    for (int axis = 0; axis < rank; ++axis) {
      const Taps around = taps_around(coordinates[axis], filter);
      taps.push_back(
          {pad_positions(around.positions, x.dim(2 + axis), padding, align_corners), around.weights});
    }
    y = by_parts(pixels,
                 [&](Value part) { return as_pixels(resample(interpolable(part), taps), part.dtype()); });
  }
  return move_axis(unflatten(y, 1, points), -1, 1);
}

Results affine_grid(Node& node) {
  const Dims size = node.read_dims(with_rank(node.input(1), "size", 1));
  require(size.size() == 4 || size.size() == 5, "size must have 4 or 5 elements, got ", size);
  for (const Dim extent : size) require(extent >= 0, "size must not be negative, got ", size);
  const int rank = static_cast<int>(size.size()) - 2;
  const Value theta = with_shape(node.input(0), "theta", {size[0], rank, rank + 1});
  const bool align_corners = node.flag("align_corners");

  const Value columns = widen(reshape(theta, joined(joined({size[0]}, Dims(rank, 1)), {rank, rank + 1})));
  Value grid = select(columns, -1, rank);
  for (int axis = 0; axis < rank; ++axis) {
    const Dim extent = size[2 + axis];
    const Value doubled =
        cast(positions_along(extent, 1 + axis, rank + 2) * 2 - (extent - 1), columns.dtype());
    const Value coordinate = doubled / max(align_corners ? extent - 1 : extent, 1);
    grid = grid + select(columns, -1, rank - 1 - axis) * coordinate;
  }
  return cast(grid, theta.dtype());
}

// Samples the input for each position and tap, and then convolves along the taps.
Results deformable_convolution(Node& node) {
  const Value x = node.input(0);
  const Value weights = node.input(1);
  const int64_t groups = positive_integer(node, "group", 1);
  const Window window = convolution_window(node, x, weights, groups);
  const Sliding& sliding = window.sliding;
  const int rank = x.rank() - 2;
  const int64_t offset_groups = positive_integer(node, "offset_group", 1);
  require(x.dim(1) % offset_groups == 0, "the channels must divide into ", offset_groups,
          " offset groups, but X is ", x);
  const Dim batch = x.dim(0);
  const Dim taps = element_count(window.kernel);
  const Dim points = product(sliding.positions);
  // As [N, points, taps, offset groups, 1, components], where the 1 is for a group's channels.
  const auto per_sample = [&](Value value, std::string_view name, int components) {
    with_shape(value, name, joined({batch, taps * offset_groups * components}, sliding.positions));
    return widen(
        transpose(reshape(value, {batch, offset_groups, taps, components, points, 1}), {0, 4, 2, 1, 5, 3}));
  };

  const Value offsets = per_sample(node.input(2), "the offsets", rank);
  std::vector<Taps> around;
  for (int axis = 0; axis < rank; ++axis) {
    const Value regular =
        positions_along(sliding.positions[axis], axis, 2 * rank) * sliding.strides[axis] +
        positions_along(window.kernel[axis], rank + axis, 2 * rank) * sliding.dilations[axis] -
        sliding.pads_before[axis];
    const Value origin = reshape(broadcast_to(regular, joined(sliding.positions, to_dims(window.kernel))),
                                 {points, taps, 1, 1});
    around.push_back(taps_around(cast(origin, offsets.dtype()) + select(offsets, -1, axis), Filter()));
  }

  const Value pixels = arranged_for_reads(x, static_cast<double>(offsets.size().hint()));
  const Value grouped = unflatten(pixels, 1, {1, 1, offset_groups, x.dim(1) / offset_groups});
  Value samples = resample(grouped, around);
  if (const Value mask = node.optional_input(4))
    samples = samples * squeeze(per_sample(mask, "the mask", 1), -1);
  const Value columns = move_axis(flatten(samples, 3, 4), -1, 1);
  const Value y = conv(columns, reshape(weights, {weights.dim(0), weights.dim(1), 1, taps}),
                       {{1, 1}, {1, 1}, {0, 0}, {points, 1}}, groups);
  return unflatten(squeeze(cast(add_channel_bias(y, node.optional_input(3)), x.dtype()), 3), 2,
                   sliding.positions);
}

const Family kSamplingFamily("", {{"GridSample", grid_sample, 1 << 1},
                                  {"AffineGrid", affine_grid},
                                  {"DeformConv", deformable_convolution}});

}  // namespace
}  // namespace sardonyx::ops
