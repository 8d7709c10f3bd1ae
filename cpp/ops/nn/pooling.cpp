// The pools, windowed and global, and MaxUnpool.
#include "ops/nn/window.h"

namespace sardonyx::ops {
namespace {

Shape declared_kernel(const Node& node, Value x) {
  with_rank_at_least(x, "X", 3);
  require(!node.integers("kernel_shape").empty(), "kernel_shape is required");
  return integer_list(node, "kernel_shape", x.rank() - 2, 1);
}

Window pool_window(const Node& node, Value x) {
  Shape kernel = declared_kernel(node, x);
  return read_window(node, spatial_shape(x), std::move(kernel));
}

Value to_column_major(Value position, const Dims& image) {
  Value result = scalar(0, DType::Int64);
  for (size_t axis = image.size(); axis-- > 0;) {
    result = result * image[axis] + modulo(position, image[axis]);
    position = position / image[axis];
  }
  return result;
}

Results max_pool(Node& node) {
  const Value x = node.input(0);
  const Window window = pool_window(node, x);
  const bool column_major = node.flag("storage_order");
  const Value y = cast(pool(Reduction::Max, x, window.kernel, window.sliding), x.dtype());
  if (!node.wants(1)) return y;

  const Dims image = spatial_shape(x);
  const Value position = pool(Reduction::ArgMax, x, window.kernel, window.sliding);
  const Value plane =
      positions_along(x.dim(0), 0, x.rank()) * x.dim(1) + positions_along(x.dim(1), 1, x.rank());
  const Value index = plane * product(image) + (column_major ? to_column_major(position, image) : position);
  return {y, where(less(position, 0), position, index)};
}

// How many elements each window averages. What ceil_mode adds past the padded input never counts.
Value window_counts(Dims image, Window window, bool count_padding, DType dtype) {
  Sliding& sliding = window.sliding;
  bool all_whole = true;
  double whole = 1;
  for (size_t axis = 0; axis < image.size(); ++axis) {
    if (count_padding) {
      image[axis] = image[axis] + sliding.pads_before[axis] + window.pads_after[axis];
      sliding.pads_before[axis] = 0;
    }
    all_whole = all_whole && sliding.pads_before[axis].is(0) &&
                (sliding.positions[axis] - 1) * sliding.strides[axis] + window.extent(axis) <= image[axis];
    whole *= static_cast<double>(window.kernel[axis]);
  }
  if (all_whole) return scalar(whole, dtype);
  return pool(Reduction::Sum, full(joined({1, 1}, image), 1, dtype), window.kernel, sliding);
}

Results average_pool(Node& node) { return cast(window_means(node, node.input(0)), node.input(0).dtype()); }

// The order of the norm: a float in the first version, an integer since.
double norm_order(const Node& node) {
  const double p = node.version() == 1 ? node.real("p") : static_cast<double>(node.integer("p"));
  require(p > 0, "p must be positive, got ", p);
  return p;
}

Value norm_term(Value x, double p) {
  if (p == 1) return abs(x);
  // A high power soon leaves float32's range.
  return p == 2 ? square(x) : power(abs(cast(x, p > 2 ? DType::Float64 : x.dtype())), p);
}

Value norm_root(Value sum, double p) {
  if (p == 1) return sum;
  return p == 2 ? sqrt(sum) : power(sum, 1 / p);
}

Results lp_pool(Node& node) {
  const Value x = node.input(0);
  const Window window = pool_window(node, x);
  const double p = norm_order(node);
  const Value sum = pool(Reduction::Sum, norm_term(widen(x), p), window.kernel, window.sliding);
  return cast(norm_root(sum, p), x.dtype());
}

Value reduce_image(Reduction op, Value x) {
  return reduce(op, x, axis_range(2, with_rank_at_least(x, "X", 2).rank()), /*keep_axes=*/true);
}

Results global_average_pool(Node& node) {
  return cast(reduce_image(Reduction::Mean, node.input(0)), node.input(0).dtype());
}

Results global_max_pool(Node& node) {
  return cast(reduce_image(Reduction::Max, node.input(0)), node.input(0).dtype());
}

Results global_lp_pool(Node& node) {
  const Value x = node.input(0);
  const double p = norm_order(node);
  return cast(norm_root(reduce_image(Reduction::Sum, norm_term(widen(x), p)), p), x.dtype());
}

// The indices count in the flattened result, whether output_shape or the attributes give its shape.
Results max_unpool(Node& node) {
  const Value x = node.input(0);
  const Shape kernel = declared_kernel(node, x);
  const Value indices = with_shape(node.input(1), "I", x.shape());
  const int rank = x.rank() - 2;
  const Shape strides = integer_list(node, "strides", rank, 1);
  const Shape pads = integer_list(node, "pads", 2 * rank, 0);

  Dims shape = x.shape();
  for (int axis = 0; axis < rank; ++axis) {
    shape[2 + axis] = (shape[2 + axis] - 1) * strides[axis] + kernel[axis] - pads[axis] - pads[rank + axis];
  }
  if (const Value given = node.optional_input(2)) {
    shape = node.read_dims(with_shape(given, "output_shape", {x.rank()}));
  }
  for (const Dim extent : shape)
    require(extent >= 0, "the result's extents must not be negative, got ", shape);
  const auto flat = [&](Value y) { return reshape(y, {y.size()}); };
  return scatter(full(shape, 0, x.dtype()), flat, {indices}, x);
}

const Family kPoolingFamily("", {{"MaxPool", max_pool},
                                 {"AveragePool", average_pool},
                                 {"LpPool", lp_pool},
                                 {"GlobalAveragePool", global_average_pool},
                                 {"GlobalMaxPool", global_max_pool},
                                 {"GlobalLpPool", global_lp_pool},
                                 {"MaxUnpool", max_unpool}});

}  // namespace

Value window_means(const Node& node, Value x) {
  const Window window = pool_window(node, x);
  const Value counts =
      window_counts(spatial_shape(x), window, node.flag("count_include_pad"), compute_type(x.dtype()));
  return pool(Reduction::Sum, x, window.kernel, window.sliding) / counts;
}

}  // namespace sardonyx::ops
