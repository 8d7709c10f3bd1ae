// Operators that cut, join, repeat and pad tensors along their axes.
#include <numeric>

#include "ir/mosaic.h"
#include "ops/elements.h"
#include "ops/node.h"

namespace sardonyx::ops {
namespace {

// The axes that a list of `count` parameters is for: those given, or else the first ones.
std::vector<int> listed_axes(const std::optional<Dims>& given, size_t count, Value x) {
  Axes axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return normalize_axes(given ? pin(*given) : axes, x.rank());
}

Results concat_op(Node& node) {
  for (int i = 0; i < std::ssize(node.inputs()); ++i) node.input(i);
  return concat(node.inputs(), node.version() < 4 ? node.integer("axis", 1) : node.integer("axis"));
}

Dims equal_parts(const Node& node, Dim extent) {
  const int count = node.output_count();
  require(count > 0, "expected at least one output");
  if (!node.has("num_outputs")) {
    require(extent % count == 0, "cannot split an axis of ", extent, " into ", count, " equal parts");
    return Dims(count, extent / count);
  }
  require(node.integer("num_outputs") == count, "num_outputs must be the number of outputs, ", count,
          ", got ", node.integer("num_outputs"));
  const Dim longest = ceil_divide(extent, count);
  Dims parts;
  for (int i = 0; i < count; ++i) {
    parts.push_back(i + 1 == count || extent < longest ? extent : longest);
    extent = extent - parts.back();
  }
  return parts;
}

Results split(Node& node) {
  const Value x = node.input(0);
  const int axis = x.axis(node.integer("axis", 0));
  const Dims given = node.dims_input_or_attribute(1, "split").value_or(Dims());
  require(given.empty() || !node.has("num_outputs"), "expected either split or num_outputs, got both");
  const Dims lengths = given.empty() ? equal_parts(node, x.dim(axis)) : given;
  require(std::ssize(lengths) == node.output_count(), "split must have a length for each of the ",
          node.output_count(), " outputs, got ", lengths);
  Values parts;
  Dim start = 0;
  for (const Dim length : lengths) {
    if (length < 0 || length > x.dim(axis) - start) break;
    parts.push_back(slice(x, axis, start, length));
    start = start + length;
  }
  require(parts.size() == lengths.size() && start == x.dim(axis),
          "split must be lengths that add up to axis ", axis, " of ", x, ", got ", lengths);
  return parts;
}

// Comparisons rather than min and max: they seldom change their answer, and leave plain formulas.
Dim slice_bound(Dim bound, Dim extent, Dim lowest, Dim highest) {
  if (bound < 0) bound = bound + extent;
  return bound < lowest ? lowest : bound > highest ? highest : bound;
}

Value slice_axis(Value x, int axis, Dim start, Dim end, Dim step) {
  require(step != 0, "steps must not be 0");
  const Dim extent = x.dim(axis);
  // Any step past the axis takes one element. Below this, its product with a stride cannot overflow.
  constexpr int64_t kLongStep = int64_t{1} << 14;
  if (step > kLongStep) step = min(step, max(extent, 1));
  if (step < -kLongStep) step = max(step, min(-extent, -1));
  if (step > 0) {
    start = slice_bound(start, extent, 0, extent);
    end = slice_bound(end, extent, 0, extent);
    if (start <= end) return slice(x, axis, start, ceil_divide(end - start, step), step);
  } else if (extent > 0) {
    start = slice_bound(start, extent, 0, extent - 1);
    end = slice_bound(end, extent, -1, extent - 1);
    if (end <= start) return slice(x, axis, start, ceil_divide(start - end, -step), step);
  }
  return slice(x, axis, 0, 0);
}

Results slice_op(Node& node) {
  Value x = node.input(0);
  const std::optional<Dims> starts = node.dims_input_or_attribute(1, "starts");
  const std::optional<Dims> ends = node.dims_input_or_attribute(2, "ends");
  if (!starts || !ends) fail(ErrorKind::Model, "starts or ends is missing");
  const size_t count = starts->size();
  const std::vector<int> axes = listed_axes(node.dims_input_or_attribute(3, "axes"), count, x);
  const Dims steps = node.optional_input(4) ? node.read_dims(node.input(4)) : Dims(count, 1);
  require(ends->size() == count && axes.size() == count && steps.size() == count,
          "starts, ends, axes and steps must be equally long, got ", *starts, ", ", *ends, ", ", axes,
          " and ", steps);
  for (size_t i = 0; i < count; ++i) x = slice_axis(x, axes[i], (*starts)[i], (*ends)[i], steps[i]);
  return x;
}

Results tile(Node& node) {
  const Value x = node.input(0);
  Dims repeats(x.rank(), 1);
  if (node.version() < 6) {
    const auto read = [&](int index) { return node.read_dim(cast(node.input(index), DType::Int64)); };
    repeats[x.axis(read(2).pin())] = read(1);
  } else {
    repeats = node.read_dims(node.input(1));
  }
  require(std::ssize(repeats) == x.rank(), "repeats must have an entry for each axis of ", x, ", got ",
          repeats);
  Value copies = x;
  Dims tiled = x.shape();
  for (int axis = x.rank(); axis-- > 0;) {
    if (repeats[axis].is(1)) continue;
    require(repeats[axis] >= 0, "repeats must not be negative, got ", repeats);
    if (copies.rank() == kMaxRank) copies = reshape(copies, tiled);
    Dims shape = copies.shape();
    shape.insert(shape.begin() + axis, repeats[axis]);
    copies = broadcast_to(unsqueeze(copies, axis), shape);
    tiled[axis] = tiled[axis] * repeats[axis];
  }
  return reshape(copies, tiled);
}

enum class PadMode : uint8_t { Constant, Reflect, Edge, Wrap };

// The parts that, joined along the axis, extend it with its own elements. Negative amounts crop first.
Values extend_axis(Value x, int axis, Dim before, Dim after, PadMode mode) {
  const Dim cut_before = before < 0 ? -before : 0, cut_after = after < 0 ? -after : 0;
  const Dim extent = x.dim(axis) - cut_before - cut_after;
  require(extent >= 0, "cannot crop ", cut_before + cut_after, " elements from axis ", axis, " of ", x);
  x = slice(x, axis, cut_before, extent);
  before = before + cut_before;
  after = after + cut_after;
  if (before.is(0) && after.is(0)) return {x};
  if (extent == 0) {
    require(before + after == 0, "only mode 'constant' can pad the empty axis ", axis, " of ", x);
    return {x};
  }
  const auto repeated = [&](Dim position, Dim count) {
    Dims shape = x.shape();
    shape[axis] = count;
    return broadcast_to(slice(x, axis, position, 1), shape);
  };
  if (mode == PadMode::Edge || extent == 1) {
    return {repeated(0, before), x, repeated(extent - 1, after)};
  }
  if (mode == PadMode::Wrap && before <= extent && after <= extent) {
    return {slice(x, axis, extent - before, before), x, slice(x, axis, 0, after)};
  }
  if (mode == PadMode::Reflect && before < extent && after < extent) {
    return {slice(x, axis, before, before, -1), x, slice(x, axis, extent - 2, after, -1)};
  }
  // Wider than the axis, so the pattern repeats.
  const Dim period = mode == PadMode::Wrap ? extent : 2 * (extent - 1);
  const Value phase = modulo(arange(before + extent + after) - before, period);
  return {take(x, mode == PadMode::Wrap ? phase : minimum(phase, period - phase), axis)};
}

// Up to three axes are extended by one copy of 27 pieces.
Value pad_from_itself(Value x, const std::vector<int>& axes, const Dims& before, const Dims& after,
                      PadMode mode) {
  constexpr size_t kMostPiecesToSplit = 9;
  const Dims origin(x.rank(), 0);
  std::vector<ir::MosaicPiece> pieces{{x, origin}};
  for (const int axis : axes) {
    if (pieces.size() > kMostPiecesToSplit) pieces = {{mosaic(pieces), origin}};
    std::vector<ir::MosaicPiece> split;
    for (auto [value, corner] : pieces) {
      for (const Value part : extend_axis(value, axis, before[axis], after[axis], mode)) {
        split.push_back({part, corner});
        corner[axis] = corner[axis] + part.dim(axis);
      }
    }
    pieces = std::move(split);
  }
  return mosaic(pieces);
}

Results pad_op(Node& node) {
  Value x = node.input(0);
  const std::optional<Dims> pads = node.dims_input_or_attribute(1, node.version() < 2 ? "paddings" : "pads");
  if (!pads) fail(ErrorKind::Model, "pads is missing");
  const std::vector<int> axes = listed_axes(node.dims_input_or_attribute(3, "axes"), x.rank(), x);
  require(pads->size() == 2 * axes.size(), "pads must have 2 entries for each of ", axes.size(),
          " axes, got ", *pads);
  Dims before(x.rank(), 0), after(x.rank(), 0);
  for (const Dim amount : *pads) {
    require(amount >= -kMaxElements && amount <= kMaxElements, "pads must be within 2^48, got ", *pads);
  }
  for (size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = (*pads)[i];
    after[axes[i]] = (*pads)[i + axes.size()];
  }
  const auto mode = static_cast<PadMode>(node.choice("mode", {"constant", "reflect", "edge", "wrap"}));
  const Value given = node.input_or_attribute(2, "value");
  if (mode == PadMode::Constant) return pad(x, before, after, given && given.size() != 0 ? Term(given) : 0);
  return pad_from_itself(x, axes, before, after, mode);
}

Results center_crop_pad(Node& node) {
  const Value x = node.input(0);
  const Dims extents = node.read_dims(node.input(1));
  const std::vector<int> axes = listed_axes(node.dims_input_or_attribute(2, "axes"), x.rank(), x);
  require(extents.size() == axes.size(), "shape must have an extent for each of axes ", axes, ", got ",
          extents);
  Dims before(x.rank(), 0), after(x.rank(), 0);
  for (size_t i = 0; i < axes.size(); ++i) {
    require(extents[i] >= 0, "extents must not be negative, got shape ", extents);
    const Dim growth = extents[i] - x.dim(axes[i]);
    before[axes[i]] = growth < 0 ? -(-growth / 2) : growth / 2;
    after[axes[i]] = growth - before[axes[i]];
  }
  return pad(x, before, after, 0);
}

Dim block_size(const Node& node) {
  require(node.input(0).rank() == 4, "the input must be [N, C, H, W], got ", node.input(0));
  const int64_t block = node.integer("blocksize");
  require(block > 0 && block <= kMaxElements / block, "blocksize must be in [1, 2^24], got ", block);
  return block;
}

bool depth_first(const Node& node) { return node.choice("mode", {"DCR", "CRD"}) == 0; }

Results depth_to_space(Node& node) {
  const Value x = node.input(0);
  const Dim block = block_size(node), channels = x.dim(1) / (block * block);
  require(channels * block * block == x.dim(1), "the channels must be a multiple of ", block * block,
          ", got ", x);
  const Value blocks = depth_first(node)
                           ? transpose(unflatten(x, 1, {block, block, channels}), {0, 3, 4, 1, 5, 2})
                           : transpose(unflatten(x, 1, {channels, block, block}), {0, 1, 4, 2, 5, 3});
  return reshape(blocks, {x.dim(0), channels, x.dim(2) * block, x.dim(3) * block});
}

Results space_to_depth(Node& node) {
  const Value x = node.input(0);
  const Dim block = block_size(node), height = x.dim(2) / block, width = x.dim(3) / block;
  require(height * block == x.dim(2) && width * block == x.dim(3), "height and width must be multiples of ",
          block, ", got ", x);
  const Value blocks = unflatten(unflatten(x, 3, {width, block}), 2, {height, block});
  const Axes order = depth_first(node) ? Axes{0, 3, 5, 1, 2, 4} : Axes{0, 1, 3, 5, 2, 4};
  return flatten(transpose(blocks, order), 1, 3);
}

const Family kLayoutFamily("", {
                                   {"CenterCropPad", center_crop_pad},
                                   {"Concat", concat_op},
                                   {"DepthToSpace", depth_to_space},
                                   {"DynamicSlice", slice_op},
                                   {"Pad", pad_op},
                                   {"Slice", slice_op},
                                   {"SpaceToDepth", space_to_depth},
                                   {"Split", split},
                                   {"Tile", tile},
                               });

}  // namespace
}  // namespace sardonyx::ops
