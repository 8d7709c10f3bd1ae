// Resize and Upsample, one axis at a time. Coordinates are float64, and multiply before they divide, so that
// one that is exactly half-way stays so. Scales and roi are the fractions that their float32 values stand
// for.
#include <algorithm>

#include "ops/fractions.h"
#include "ops/nn/interpolation.h"

namespace sardonyx::ops {
namespace {

enum class Transform : uint8_t {
  HalfPixel,
  HalfPixelSymmetric,
  PyTorchHalfPixel,
  AlignCorners,
  Asymmetric,
  HalfPixelForNearest,
  CropAndResize
};
// Legacy, which is Resize-10's, rounds down when enlarging and up when shrinking.
enum class Rounding : uint8_t { HalfDown, HalfUp, Floor, Ceil, Legacy };

struct Method {
  Filter filter;
  Transform transform;
  Rounding rounding;
  bool antialias = false;
  bool exclude_outside = false;
  double extrapolation = 0;
};

// The Values are float64 scalars that are known on the host.
struct ResizedAxis {
  int axis;
  Dim before;
  Dim after;
  Value numerator;  // of the scale
  Value denominator;
  Fraction crop_start;
  Fraction crop_end;
};

Value as_double(Scalar number) { return cast(scalar(number), DType::Float64); }
Dim whole(const Node& node, Value number) { return node.read_dim(cast(number, DType::Int64)); }
bool is_true(const Node& node, Value condition) { return whole(node, condition) != 0; }

// Where each position of the result lies in the input.
Value source_coordinates(const ResizedAxis& axis, Transform transform) {
  const Value x = cast(arange(axis.after), DType::Float64);
  const auto unscaled = [&](Value position) { return position * axis.denominator / axis.numerator; };
  const Value several = greater(as_double(axis.after), 1);
  const Dim steps = max(axis.after - 1, 1);
  switch (transform) {
    case Transform::HalfPixel: return unscaled(x + 0.5) - 0.5;
    case Transform::HalfPixelSymmetric:
      return (as_double(axis.before) - unscaled(as_double(axis.after))) / 2 + unscaled(x + 0.5) - 0.5;
    case Transform::PyTorchHalfPixel: return where(several, unscaled(x + 0.5) - 0.5, 0);
    case Transform::AlignCorners: return x * (axis.before - 1) / steps;
    case Transform::Asymmetric: return unscaled(x);
    case Transform::HalfPixelForNearest: return unscaled(x + 0.5);
    case Transform::CropAndResize: break;
  }
  const Value start = axis.crop_start.numerator * axis.crop_end.denominator;
  const Value end = axis.crop_end.numerator * axis.crop_start.denominator;
  const Value denominator = axis.crop_start.denominator * axis.crop_end.denominator;
  return where(several, start * steps + x * (end - start), (start + end) / 2) * (axis.before - 1) /
         (denominator * steps);
}

// PyTorch and TensorFlow export their nearest neighbour as asymmetric and floor. Both multiply by a float32
// step, which at times falls just short of a whole position, and models are trained with that element.
Value floored_positions(const ResizedAxis& axis, Transform transform) {
  if (transform != Transform::Asymmetric) return floor(source_coordinates(axis, transform));
  const Value step = cast(axis.denominator / axis.numerator, DType::Float32);
  return cast(floor(cast(arange(axis.after), DType::Float32) * step), DType::Float64);
}

Value nearest_positions(const ResizedAxis& axis, const Method& method) {
  const Value x = source_coordinates(axis, method.transform);
  switch (method.rounding) {
    case Rounding::HalfDown: return ceil(x - 0.5);
    case Rounding::HalfUp: return floor(x + 0.5);
    case Rounding::Floor: return floored_positions(axis, method.transform);
    case Rounding::Ceil: return ceil(x);
    case Rounding::Legacy: break;
  }
  return where(less(axis.numerator, axis.denominator), ceil(x), floored_positions(axis, method.transform));
}

// Whether nearest interpolation merely repeats each element.
bool repeats(const Node& node, const ResizedAxis& axis, const Method& method) {
  const bool centred = method.transform <= Transform::PyTorchHalfPixel && method.rounding <= Rounding::HalfUp;
  const bool floored =
      (method.transform == Transform::Asymmetric || method.transform == Transform::HalfPixelForNearest) &&
      (method.rounding == Rounding::Floor || method.rounding == Rounding::Legacy);
  return (centred || floored) &&
         is_true(node, equal(axis.denominator * (axis.after / axis.before), axis.numerator));
}

Value resize_nearest(const Node& node, Value x, const std::vector<ResizedAxis>& axes, const Method& method) {
  Dims repetitions(x.rank(), 1);
  for (const ResizedAxis& axis : axes) {
    if (repeats(node, axis, method)) {
      repetitions[axis.axis] = axis.after / axis.before;
      continue;
    }
    const Value positions = nearest_positions(axis, method);
    x = take(x, cast(clamp(positions, 0, axis.before - 1), DType::Int64), axis.axis);
  }
  Dims shape = x.shape();
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    if (repetitions[axis].is(1)) continue;
    shape[axis] = shape[axis] * repetitions[axis];
    x = unsqueeze(x, axis + 1);
    Dims repeated = x.shape();
    repeated[axis + 1] = repetitions[axis];
    x = broadcast_to(x, repeated);
  }
  return reshape(x, shape);
}

// [after, taps]
Taps filter_taps(const Node& node, const ResizedAxis& axis, const Method& method) {
  const Value x = source_coordinates(axis, method.transform);
  Taps taps;
  if (method.antialias) {
    const Value stretch = maximum(axis.denominator / axis.numerator, 1);
    taps.positions = neighbours(x, whole(node, ceil(stretch * method.filter.radius())));
    taps.weights = method.filter.weight((taps.positions - unsqueeze(x, -1)) / stretch);
  } else {
    taps = taps_around(x, method.filter);
  }
  const Value inside = clamp(taps.positions, 0, axis.before - 1);
  if (method.exclude_outside) taps.weights = where(equal(inside, taps.positions), taps.weights, 0);
  if (method.exclude_outside || method.antialias) {
    taps.weights = taps.weights / reduce(Reduction::Sum, taps.weights, {1}, /*keep_axes=*/true);
  }
  return {inside, taps.weights};
}

Value resize_filtered(const Node& node, Value x, const std::vector<ResizedAxis>& axes, const Method& method) {
  Value y = interpolable(x);
  for (const ResizedAxis& axis : axes) {
    const Taps taps = filter_taps(node, axis, method);
    const Dims aligned =
        joined(joined({axis.after}, Dims(x.rank() - axis.axis - 1, 1)), {taps.positions.dim(1)});
    const Value rows = unsqueeze(move_axis(y, axis.axis, -1), axis.axis);
    y = resample(rows, {{reshape(taps.positions, aligned), reshape(taps.weights, aligned)}});
  }
  return x.dtype() == DType::Bool ? greater(y, 0.5) : saturate(y, x.dtype());
}

Value extrapolate(Value y, const std::vector<ResizedAxis>& axes, const Method& method) {
  Value inside = scalar(1, DType::Bool);
  for (const ResizedAxis& axis : axes) {
    const Value x = source_coordinates(axis, method.transform);
    inside = inside & along_axis(equal(x, clamp(x, 0, axis.before - 1)), axis.axis, y.rank());
  }
  const DType dtype = y.dtype();
  if (dtype == DType::String) return where(inside, y, zeros({}, dtype));
  return where(inside, y,
               is_integer(dtype) ? saturate(scalar(method.extrapolation, DType::Float64), dtype)
                                 : scalar(method.extrapolation, dtype));
}

Value resize_axes(const Node& node, Value x, std::vector<ResizedAxis> axes, const Method& method) {
  const bool crops = method.transform == Transform::CropAndResize;
  Dims shape = x.shape();
  for (const ResizedAxis& axis : axes) {
    require(axis.after >= 0 && axis.after <= kMaxElements, "axis ", axis.axis, " cannot be resized to ",
            axis.after);
    require(axis.before > 0 || axis.after == 0, "axis ", axis.axis, " is empty, so it cannot be resized to ",
            axis.after);
    shape[axis.axis] = axis.after;
  }
  if (element_count(hints(shape)) == 0 && product(shape) == 0) return zeros(shape, x.dtype());
  // A scale too near 1 to change the shape changes nothing in PyTorch, unless the filter is cubic.
  if (!crops && method.filter.mode != Interpolation::Cubic && shape == x.shape()) return x;
  std::erase_if(axes, [&](const ResizedAxis& axis) {
    return axis.after == axis.before && is_true(node, equal(axis.numerator, axis.denominator)) &&
           (!crops ||
            is_true(node, equal(axis.crop_start.quotient(), 0) & equal(axis.crop_end.quotient(), 1)));
  });
  if (axes.empty()) return x;

  const bool channels_last = is_channels_last(x);
  if (channels_last) {
    x = move_axis(x, 1, -1);
    for (ResizedAxis& axis : axes) {
      if (axis.axis > 0) axis.axis = axis.axis == 1 ? x.rank() - 1 : axis.axis - 1;
    }
  }
  // Inner axes cost most per element, so they go when the tensor is smallest.
  const auto turn = [](const ResizedAxis& axis) {
    return axis.after < axis.before ? axis.axis - 2 * kMaxRank : -axis.axis;
  };
  std::sort(axes.begin(), axes.end(), [&](const auto& a, const auto& b) { return turn(a) < turn(b); });

  Value y = method.filter.mode == Interpolation::Nearest
                ? resize_nearest(node, x, axes, method)
                : by_parts(x, [&](Value part) { return resize_filtered(node, part, axes, method); });
  if (crops) y = extrapolate(y, axes, method);
  return channels_last ? move_axis(y, -1, 1) : y;
}

ResizedAxis scaled_axis(const Node& node, int axis, Dim before, Scalar scale) {
  const Value stored = as_double(scale);
  require(is_true(node, greater(stored, 0)), "scales must be positive, got ", scale.hint().real());
  if (scale.is_static() && scale.hint().real() == 1) return {axis, before, before, stored, stored};

  // Exporters also give a size as a scale, size / extent, and the model counts on getting that size.
  const Value size = stored * before;
  const Fraction ratio{round(size), as_double(before)};
  const Value is_ratio =
      ratio.rounds_to(scale) | equal(cast(cast(size, DType::Float32), DType::Float64), ratio.numerator);
  const Fraction factor = intended_fraction(scale);
  return {axis, before, whole(node, where(is_ratio, ratio.numerator, size)),
          where(is_ratio, ratio.numerator, factor.numerator),
          where(is_ratio, ratio.denominator, factor.denominator)};
}

std::vector<ResizedAxis> axes_from_scales(const Node& node, Value x, const std::vector<int>& axes,
                                          const std::vector<Scalar>& scales) {
  require(scales.size() == axes.size(), "scales must have ", axes.size(), " elements, got ", scales.size());
  std::vector<ResizedAxis> resized;
  for (size_t i = 0; i < axes.size(); ++i) {
    resized.push_back(scaled_axis(node, axes[i], x.dim(axes[i]), cast(scales[i], DType::Float32)));
  }
  return resized;
}

std::vector<ResizedAxis> axes_from_sizes(const Node& node, Value x, const std::vector<int>& axes,
                                         const Dims& sizes) {
  require(sizes.size() == axes.size(), "sizes must have ", axes.size(), " elements, got ", sizes);
  enum : uint8_t { kStretch, kNotLarger, kNotSmaller };
  const int policy = node.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  std::vector<ResizedAxis> resized;
  for (size_t i = 0; i < axes.size(); ++i) {
    resized.push_back({axes[i], x.dim(axes[i]), sizes[i], as_double(sizes[i]), as_double(x.dim(axes[i]))});
  }
  if (policy == kStretch || resized.empty()) return resized;
  ResizedAxis decisive = resized[0];
  for (const ResizedAxis& axis : resized) {
    const Value smaller = less(axis.numerator * decisive.denominator, decisive.numerator * axis.denominator);
    if (is_true(node, smaller) == (policy == kNotLarger)) decisive = axis;
  }
  for (ResizedAxis& axis : resized) {
    axis.numerator = decisive.numerator;
    axis.denominator = decisive.denominator;
    axis.after = whole(node, axis.numerator * axis.before / axis.denominator + 0.5);
  }
  return resized;
}

std::vector<int> all_axes(Value x) { return normalize_axes(axis_range(0, x.rank()), x.rank()); }

// Upsample, and the first version of Resize. The scales were two attributes, then one, and then an input.
Results upsample(Node& node) {
  const Value x = node.input(0);
  std::vector<Scalar> scales;
  if (node.version() >= 9) {
    scales = node.read(with_rank(node.input(1), "scales", 1));
  } else if (node.version() >= 7) {
    for (const double scale : node.reals("scales")) scales.emplace_back(Number::of(scale));
  } else {
    with_rank(x, "X", 4);
    for (const double scale : {1.0, 1.0, node.real("height_scale"), node.real("width_scale")}) {
      scales.emplace_back(Number::of(scale));
    }
  }
  const bool nearest = node.choice("mode", {"nearest", "linear", "bilinear"}) == 0;
  const Method method{{nearest ? Interpolation::Nearest : Interpolation::Linear},
                      Transform::Asymmetric,
                      node.op_type() == "Upsample" ? Rounding::Floor : Rounding::Legacy};
  return resize_axes(node, x, axes_from_scales(node, x, all_axes(x), scales), method);
}

// An empty tensor stands for an input that is left out.
Value given(const Node& node, int index, std::string_view name) {
  const Value value = node.optional_input(index);
  return value && value.size() != 0 ? with_rank(value, name, 1) : Value();
}

Results resize(Node& node) {
  if (node.version() < 11) return upsample(node);
  const Value x = node.input(0);
  const Method method{{static_cast<Interpolation>(node.choice("mode", {"nearest", "linear", "cubic"})),
                       node.real("cubic_coeff_a")},
                      static_cast<Transform>(node.choice(
                          "coordinate_transformation_mode",
                          {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                           "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"})),
                      static_cast<Rounding>(node.choice(
                          "nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
                      node.flag("antialias"),
                      node.flag("exclude_outside"),
                      node.real("extrapolation_value")};
  const std::vector<int> axes =
      node.integers("axes").empty() ? all_axes(x) : normalize_axes(node.integers("axes"), x.rank());
  const Value scales = given(node, 2, "scales");
  const Value sizes = given(node, 3, "sizes");
  require(!scales != !sizes, "exactly one of scales and sizes must be given, got ",
          scales ? "both" : "neither");
  std::vector<ResizedAxis> resized = scales ? axes_from_scales(node, x, axes, node.read(scales))
                                            : axes_from_sizes(node, x, axes, node.read_dims(sizes));

  if (method.transform == Transform::CropAndResize) {
    const Value roi = with_shape(given(node, 1, "roi"), "roi", {2 * std::ssize(axes)});
    require(bool(roi), "tf_crop_and_resize needs the input roi");
    const std::vector<Scalar> bounds = node.read(roi);
    for (size_t i = 0; i < axes.size(); ++i) {
      resized[i].crop_start = intended_fraction(bounds[i]);
      resized[i].crop_end = intended_fraction(bounds[axes.size() + i]);
    }
  }
  return resize_axes(node, x, std::move(resized), method);
}

constexpr ExactInputs kAllButData = kAllInputs << 1;

const Family kResizeFamily("", {{"Resize", resize, kAllButData}, {"Upsample", upsample, kAllButData}});

}  // namespace
}  // namespace sardonyx::ops
