// ONNX Runtime's operators on points and boxes: distances, and TensorFlow's crops.
#include "ops/microsoft/inputs.h"
#include "ops/nn/interpolation.h"

namespace sardonyx::ops {
namespace {

void check_distances(const Declaration& node) {
  const std::string metric = node.text("metric");
  refuse_if(metric != "sqeuclidean" && metric != "euclidean", cat("the metric '", metric, "'"));
}

// As |a|^2 - 2 a.b + |b|^2, which is a matrix product. That cancels for neighbours, so it is taken in
// float64, and about one of the points.
Results pairwise_distances(Node& node) {
  Value a = with_rank(wide_input(node, 0, "A", DType::Float64), "A", 2);
  Value b = with_rank(wide_input(node, 1, "B", DType::Float64), "B", 2);
  with_shape(b, "B", {b.dim(0), a.dim(1)});
  if (b.dim(0) > 0) {
    const Value first = select(b, 0, 0), origin = where(equal(first - first, 0), first, 0);
    a = a - origin;
    b = b - origin;
  }
  const Value norms =
      reduce(Reduction::Sum, square(a), {1}, /*keep_axes=*/true) + reduce(Reduction::Sum, square(b), {1});
  const Value squares = maximum(norms - matmul(a, swap_axes(b, 0, 1)) * 2, 0);
  return cast(node.text("metric") == "euclidean" ? sqrt(squares) : squares, node.input(0).dtype());
}

Results crop_and_resize(Node& node) {
  const Value x = with_rank(floats(node.input(0), "X"), "X", 4);
  const Value boxes = with_rank(wide_input(node, 1, "rois", compute_type(x.dtype())), "rois", 2);
  with_shape(boxes, "rois", {boxes.dim(0), 4});
  const Value images = with_shape(indices(node.input(2), "batch_indices"), "batch_indices", {boxes.dim(0)});
  const Dims size = node.read_dims(with_shape(indices(node.input(3), "crop_size"), "crop_size", {2}));
  require(size[0] > 0 && size[1] > 0, "crop_size must be positive, got ", size);
  const bool is_nearest = node.choice("mode", {"bilinear", "nearest"}) == 1;

  // All are shaped to broadcast with [boxes, channels, height, width].
  const Value image = unsqueeze(along_axis(images, 0, 4), 4);
  std::vector<Taps> taps = {{image, full(image.shape(), 1, boxes.dtype())}};
  Value is_inside = scalar(1, DType::Bool);
  for (int axis = 0; axis < 2; ++axis) {
    const Dim last = x.dim(2 + axis) - 1;
    const Value low = along_axis(select(boxes, 1, axis), 0, 4),
                high = along_axis(select(boxes, 1, 2 + axis), 0, 4);
    const Value steps = cast(positions_along(size[axis], 2 + axis, 4), boxes.dtype());
    Value at = (low + high) * 0.5 * last;
    if (size[axis] > 1)
      at = where(equal(steps, size[axis] - 1), high * last,
                 low * last + steps * ((high - low) * last / (size[axis] - 1)));
    is_inside = is_inside & greater_equal(at, 0) & less_equal(at, last);
    taps.push_back(taps_around(clamp(is_nearest ? floor(at + 0.5) : at, 0, last), Filter()));
  }
  const Value planes = unsqueeze(unsqueeze(swap_axes(x, 0, 1), 1), 1);
  return cast(where(is_inside, resample(planes, taps), node.real("extrapolation_value")), x.dtype());
}

const VendorFamily kMicrosoftGeometryFamily(
    kMicrosoft,
    {{"CDist", pairwise_distances, {{"metric", "sqeuclidean"}}, 0, check_distances},
     {"CropAndResize", crop_and_resize, {{"extrapolation_value", 0.0}, {"mode", "bilinear"}}, 1 << 1}});

}  // namespace
}  // namespace sardonyx::ops
