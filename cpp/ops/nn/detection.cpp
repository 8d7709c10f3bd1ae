// Regions of interest: RoiAlign, MaxRoiPool and NonMaxSuppression.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/fractions.h"
#include "ops/nn/interpolation.h"

namespace sardonyx::ops {
namespace {

// Gives [regions, C, rows, columns], from the taps[regions, bins, taps] of the two spatial axes. A bin with
// no tap is 0.
Value pool_regions(Value x, Value images, const Taps& rows, const Taps& columns, Reduction op) {
  const Dim regions = images.dim(0);
  const auto aligned = [](const Taps& taps, int missing_axis) {
    return Taps{unsqueeze(unsqueeze(taps.positions, missing_axis), 3),
                unsqueeze(unsqueeze(taps.weights, missing_axis), 3)};
  };
  // Taking refuses an image that is not in the batch.
  const Value image = reshape(take(arange(x.dim(0)), images, 0), {regions, 1, 1, 1, 1});
  const double places = static_cast<double>(rows.positions.size().hint()) *
                        static_cast<double>((columns.positions.dim(1) * columns.positions.dim(2)).hint());
  const Value pixels = swap_axes(arranged_for_reads(x, places), 0, 1);

  const Taps down = aligned(rows, 2);
  const Taps across = aligned(columns, 1);
  Value y = resample(pixels, {{image, full({1}, 1, DType::Float32)}, down, across}, op);
  if (op == Reduction::Max) {
    const auto any = [](const Taps& taps) {
      return less_equal(0, reduce(Reduction::Max, taps.positions, {-1}));
    };
    y = where(any(down) & any(across), y, 0);
  }
  return move_axis(cast(y, x.dtype()), -1, 1);
}

// The largest of some counts that depend on the regions, and at least 1.
Dim most(const Node& node, Value counts) {
  const Dim count =
      max(node.read_dim(cast(reduce(Reduction::Max, counts, axis_range(0, counts.rank())), DType::Int64)), 1);
  if (count > kMaxAttribute)
    fail(ErrorKind::Input, "a region needs ", count, " samples per bin; the limit is ", kMaxAttribute);
  return count;
}

// Corners in the pixels of the feature map.
Value on_feature_map(const Node& node, Value rois) {
  const Scalar scale = convert(Number::of(node.real("spatial_scale")), DType::Float32);
  return widen(rois) * cast(intended_fraction(scale).quotient(), compute_type(rois.dtype()));
}

Value counting(Dim count, int axis, int rank, DType dtype) {
  return cast(positions_along(count, axis, rank), dtype);
}

// Along one axis, for regions that span start[regions, 1, 1] to start + length.
Taps aligned_taps(const Node& node, Value start, Value length, int64_t bins, Dim size, Reduction op) {
  const DType dtype = start.dtype();
  const int64_t ratio = node.integer("sampling_ratio");
  require(ratio <= kMaxAttribute, "sampling_ratio must be at most ", kMaxAttribute, ", got ", ratio);
  const Value bin = length / bins;
  const Value samples =
      ratio > 0 ? full({1, 1, 1}, static_cast<double>(ratio), dtype) : where(greater(bin, 0), ceil(bin), 0);
  const Value sample = counting(ratio > 0 ? ratio : most(node, samples), 2, 3, dtype);
  const Value coordinate = start + counting(bins, 1, 3, dtype) * bin + (sample + 0.5) * bin / samples;

  const Taps around = taps_around(clamp(coordinate, 0, size - 1), Filter());
  const Value used = unsqueeze(less(sample, samples), -1);
  // A sample more than a pixel outside the image is 0, which takes part in a maximum.
  const Value near = unsqueeze(less_equal(-1, coordinate) & less_equal(coordinate, size), -1);
  const bool averages = op == Reduction::Sum;
  const Value positions = where(averages ? used & near : used, minimum(around.positions, size - 1), -1);
  const Value weights = averages ? around.weights / unsqueeze(samples, -1) : where(near, around.weights, 0);
  return {flatten(positions, 2, 3), flatten(weights, 2, 3)};
}

Results roi_align(Node& node) {
  const Value x = with_rank(node.input(0), "X", 4);
  const Value images = with_rank(node.input(2), "batch_indices", 1);
  const Value rois = with_shape(node.input(1), "rois", {images.dim(0), 4});
  const Reduction op = node.choice("mode", {"avg", "max"}) == 0 ? Reduction::Sum : Reduction::Max;
  const bool half_pixel =
      node.choice("coordinate_transformation_mode", {"output_half_pixel", "half_pixel"}) == 1;
  const Value corners =
      reshape(on_feature_map(node, rois) - (half_pixel ? 0.5 : 0.0), {rois.dim(0), 1, 1, 4});
  const auto taps = [&](int column, std::string_view bins, Dim size) {
    const Value start = select(corners, -1, column);
    const Value length = select(corners, -1, column + 2) - start;
    return aligned_taps(node, start, half_pixel ? length : maximum(length, 1), positive_integer(node, bins),
                        size, op);
  };
  const Taps rows = taps(1, "output_height", x.dim(2));
  return pool_regions(x, images, rows, taps(0, "output_width", x.dim(3)), op);
}

// As in Fast R-CNN: corners are rounded half away from zero and are inclusive, and bins round outward.
// Their edges are multiples of a rounded size, as they were in training.
Results max_roi_pool(Node& node) {
  const Value x = with_rank(node.input(0), "X", 4);
  const Dim regions = with_rank(node.input(1), "rois", 2).dim(0);
  const Value rois = widen(with_shape(node.input(1), "rois", {regions, 5}));
  require(!node.integers("pooled_shape").empty(), "pooled_shape is required");
  const Shape bins = integer_list(node, "pooled_shape", 2, 1);
  const Value scaled = cast(reshape(on_feature_map(node, rois), {regions, 1, 1, 5}), DType::Float64);
  const Value rounded = map(ScalarOp::Sign, {scaled}) * floor(abs(scaled) + 0.5);
  const auto taps = [&](int column, int64_t count, Dim size) {
    const Value start = select(rounded, -1, column);
    const Value length = maximum(select(rounded, -1, column + 2) - start + 1, 1);
    const Value bin = counting(count, 1, 3, rois.dtype());
    const Value bin_size = cast(length, rois.dtype()) / count;
    const auto edge = [&](Value offset) {
      return cast(clamp(start + cast(offset, DType::Float64), 0, size), DType::Int64);
    };
    const Value first = edge(floor(bin * bin_size));
    const Value end = edge(ceil((bin + 1) * bin_size));
    const Value positions = first + arange(most(node, end - first));
    return Taps{where(less(positions, end), positions, -1), full({1, 1, 1}, 1, DType::Float32)};
  };
  const Taps rows = taps(2, bins[0], x.dim(2));
  return pool_regions(x, cast(select(rois, 1, 0), DType::Int64), rows, taps(1, bins[1], x.dim(3)),
                      Reduction::Max);
}

struct Box {
  float low[2];
  float high[2];

  float area() const { return (high[0] - low[0]) * (high[1] - low[1]); }
};

Box read_box(const float* numbers, bool centred) {
  Box box{};
  for (int axis = 0; axis < 2; ++axis) {
    const float first = numbers[axis];
    const float second = numbers[axis + 2];
    box.low[axis] = centred ? first - second / 2 : std::min(first, second);
    box.high[axis] = centred ? first + second / 2 : std::max(first, second);
  }
  return box;
}

bool overlaps(const Box& a, const Box& b, float threshold) {
  float intersection = 1;
  for (int axis = 0; axis < 2; ++axis) {
    const float side = std::min(a.high[axis], b.high[axis]) - std::max(a.low[axis], b.low[axis]);
    if (!(side > 0)) return false;
    intersection *= side;
  }
  return intersection / (a.area() + b.area() - intersection) > threshold;
}

struct Suppression {
  bool centred;
  int64_t limit;
  float overlap;
  std::optional<float> least_score;

  // The boxes to keep, best first. A heap spares sorting those that the limit makes irrelevant.
  std::vector<int64_t> keep(const float* boxes, std::span<const float> scores) const {
    std::vector<std::pair<float, int64_t>>
        candidates;  // the position is negated: of equal scores, the first wins
    for (int64_t box = 0; box < std::ssize(scores); ++box) {
      if (least_score && !(scores[box] > *least_score)) continue;
      candidates.emplace_back(std::isnan(scores[box]) ? -std::numeric_limits<float>::infinity() : scores[box],
                              -box);
    }
    std::make_heap(candidates.begin(), candidates.end());
    std::vector<int64_t> positions;
    std::vector<Box> kept;
    while (!candidates.empty() && std::ssize(kept) < limit) {
      std::pop_heap(candidates.begin(), candidates.end());
      const int64_t position = -candidates.back().second;
      candidates.pop_back();
      const Box box = read_box(boxes + 4 * position, centred);
      if (std::any_of(kept.begin(), kept.end(),
                      [&](const Box& other) { return overlaps(box, other, overlap); }))
        continue;
      kept.push_back(box);
      positions.push_back(position);
    }
    return positions;
  }
};

template <class T>
std::optional<T> setting(const Object& input, Run& run) {
  if (input.kind() == ObjectKind::None) return {};
  return run.to_host(input.tensor()).elements<T>()[0];
}

Results non_max_suppression(Node& node) {
  const Value scores = with_rank(node.input(1), "scores", 3);
  const Value boxes = with_shape(node.input(0), "boxes", {scores.dim(0), scores.dim(2), 4});
  const int64_t format = node.integer("center_point_box");
  require(format == 0 || format == 1, "center_point_box must be 0 or 1, got ", format);
  const auto optional = [&](int index, std::string_view name) {
    const Value value = node.optional_input(index);
    return value && value.size() != 0 ? single_element(value, name) : Value();
  };
  const auto single = [](Value value) { return value ? cast(value, DType::Float32) : value; };
  const Values inputs = {single(boxes), single(scores), optional(2, "max_output_boxes_per_class"),
                         single(optional(3, "iou_threshold")), single(optional(4, "score_threshold"))};
  return node.step("NonMaxSuppression", inputs, [format](std::span<const Object> given, Run& run) {
    const Suppression suppression{format == 1, setting<int64_t>(given[2], run).value_or(0),
                                  setting<float>(given[3], run).value_or(0), setting<float>(given[4], run)};
    const Tensor all_boxes = run.to_host(given[0].tensor());
    const Tensor all_scores = run.to_host(given[1].tensor());
    const int64_t classes = all_scores.shape[1];
    const int64_t count = all_scores.shape[2];
    std::vector<int64_t> selected;
    for (int64_t row = 0; row * count < all_scores.size(); ++row) {
      const float* image_boxes = all_boxes.elements<float>().data() + row / classes * count * 4;
      for (const int64_t box :
           suppression.keep(image_boxes, all_scores.elements<float>().subspan(row * count, count))) {
        selected.insert(selected.end(), {row / classes, row % classes, box});
      }
    }
    return std::vector<Object>{Tensor::of(DType::Int64, {std::ssize(selected) / 3, 3}, selected)};
  });
}

const Family kDetectionFamily("", {{"RoiAlign", roi_align, 1 << 1},
                                   {"MaxRoiPool", max_roi_pool, 1 << 1},
                                   {"NonMaxSuppression", non_max_suppression, kAllInputs}});

}  // namespace
}  // namespace sardonyx::ops
