#include "ops/nn/window.h"

namespace sardonyx::ops {

AutoPad auto_pad(const Node& node) {
  // Some exporters write the default as an empty string.
  if (node.text("auto_pad", "").empty()) return AutoPad::NotSet;
  const auto mode =
      static_cast<AutoPad>(node.choice("auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"}));
  for (const int64_t pad : node.integers("pads")) {
    require(mode == AutoPad::NotSet || pad == 0, "auto_pad excludes pads, got ", node.text("auto_pad"),
            " and ", node.integers("pads"));
  }
  return mode;
}

Window read_window(const Node& node, const Dims& image, Shape kernel) {
  const int rank = static_cast<int>(image.size());
  const Shape pads = integer_list(node, "pads", 2 * rank, 0);
  const AutoPad mode = auto_pad(node);
  // With auto_pad, the spec's formulas give the same extents whether ceil_mode is set or not.
  const bool round_up = node.flag("ceil_mode") && mode == AutoPad::NotSet;

  Window window{std::move(kernel),
                {integer_list(node, "strides", rank, 1), integer_list(node, "dilations", rank, 1)}};
  for (int axis = 0; axis < rank; ++axis) {
    const Dim size = image[axis];
    const int64_t stride = window.sliding.strides[axis];
    const int64_t extent = window.extent(axis);
    Dim before = pads[axis];
    Dim after = pads[rank + axis];
    Dim positions;
    if (mode == AutoPad::SameUpper || mode == AutoPad::SameLower) {
      positions = ceil_divide(size, stride);
      const Dim total = stride == 1 ? extent - 1 : max((positions - 1) * stride + extent - size, 0);
      before = mode == AutoPad::SameUpper ? total / 2 : total - total / 2;
      after = total - before;
    } else if (round_up) {
      // A window that would start in the trailing padding is dropped.
      positions =
          min(ceil_divide(size + before + after - extent, stride) + 1, ceil_divide(size + before, stride));
    } else {
      positions = (size + (before + after - extent + stride)) / stride;
    }
    if (positions < 0) positions = 0;
    window.sliding.pads_before.push_back(before);
    window.sliding.positions.push_back(positions);
    window.pads_after.push_back(after);
  }
  return window;
}

Shape kernel_of(const Node& node, Value weights) {
  Shape kernel = pin(spatial_shape(weights));
  const Shape& declared = node.integers("kernel_shape");
  require(declared.empty() || declared == kernel, "kernel_shape is ", declared, ", but W is ", weights);
  for (const int64_t extent : kernel) {
    require(extent >= 1 && extent <= kMaxAttribute, "the kernel's extents must be from 1 to ", kMaxAttribute,
            ", but W is ", weights);
  }
  return kernel;
}

Window convolution_window(const Node& node, Value x, Value weights, int64_t groups) {
  with_rank(weights, "W", with_rank_at_least(x, "X", 3).rank());
  require(x.dim(1) == weights.dim(1) * groups, "X must have ", weights.dim(1) * groups,
          " channels, since W is ", weights, " and group is ", groups, ", got ", x);
  require(weights.dim(0) % groups == 0, "the filters must divide into ", groups, " groups, but W is ",
          weights);
  const Dims image = spatial_shape(x);
  Window window = read_window(node, image, kernel_of(node, weights));
  for (size_t axis = 0; axis < image.size(); ++axis) {
    // The formula gives no position up to a stride short of the kernel, and a negative number beyond that.
    const Dim padded = image[axis] + window.sliding.pads_before[axis] + window.pads_after[axis];
    require(padded + window.sliding.strides[axis] >= window.extent(axis) || image[axis] == 0,
            "the kernel must fit in the padded input, but on spatial axis ", axis, " it spans ",
            window.extent(axis), " and the input ", padded);
  }
  return window;
}

}  // namespace sardonyx::ops
