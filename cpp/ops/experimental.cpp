// The experimental operators of opsets 1 to 9 that onnx has dropped. Those that became a standard operator
// share its lowering.
#include "ir/constant.h"
#include "ops/activations.h"
#include "ops/nn/operands.h"

namespace sardonyx::ops {
namespace {

Results affine(Node& node) {
  const Value x = node.input(0);
  return cast(widen(x) * node.real("alpha") + node.real("beta"), x.dtype());
}

Results scale(Node& node) { return cast(widen(node.input(0)) * node.real("scale"), node.input(0).dtype()); }

// alpha * function(beta * x)
template <Value (*kFunction)(Value)>
Results scaled_activation(Node& node) {
  const Value x = node.input(0);
  return cast(kFunction(widen(x) * node.real("beta")) * node.real("alpha"), x.dtype());
}

Value float_list(const Node& node, std::string_view name, DType dtype) {
  const std::vector<double>& numbers = node.reals(name);
  return cast(constant(Tensor::of(DType::Float64, {std::ssize(numbers)}, numbers)), dtype);
}

Results image_scaler(Node& node) {
  const Value x = with_rank_at_least(node.input(0), "the input", 2);
  const Value y = widen(x) * node.real("scale");
  const Value bias = node.reals("bias").empty() ? Value() : float_list(node, "bias", y.dtype());
  return cast(add_channel_bias(y, bias), x.dtype());
}

// border is left, top, right and bottom. A scale, which is height and width, replaces the last two.
Results crop(Node& node) {
  Value x = with_rank(node.input(0), "the input", 4);
  const Shape border = integer_list(node, "border", 4, 0);
  const Shape size = integer_list(node, "scale", 2, 0);
  for (int axis = 0; axis < 2; ++axis) {
    const Dim extent = x.dim(2 + axis), start = border[1 - axis];
    const Dim count = node.integers("scale").empty() ? extent - start - border[3 - axis] : size[axis];
    require(count >= 0 && start + count <= extent, "border ", border, " and scale ", node.integers("scale"),
            " must stay inside the image, but the input is ", node.input(0));
    x = slice(x, 2 + axis, start, count);
  }
  return x;
}

Dims checked_extents(Dims shape) {
  for (const Dim extent : shape) require(extent >= 0, "extents must not be negative, got shape ", shape);
  return shape;
}

// The attribute, or else the input's shape or its elements, and then extra_shape.
Dims shape_to_fill(const Node& node) {
  const Value input = node.optional_input(0);
  const Dims shape = to_dims(node.integers("shape")), extra = to_dims(node.integers("extra_shape"));
  const bool is_shape = node.flag("input_as_shape");
  if (!input) {
    require(!is_shape && extra.empty(), "input_as_shape and extra_shape need an input");
    return checked_extents(shape);
  }
  require(shape.empty(), "an input excludes the attribute shape, got ", input, " and ", shape);
  return checked_extents(
      joined(is_shape ? node.read_dims(with_rank(input, "the shape", 1)) : input.shape(), extra));
}

// Also ConstantLike, whose dtype is its input's unless it is given.
Results constant_fill(Node& node) {
  const Value like = node.op_type() == "ConstantLike" ? node.optional_input(0) : Value();
  const DType dtype = node.dtype("dtype", like ? like.dtype() : DType::Float32);
  require(is_real(dtype), "dtype must be a real number type, got ", dtype);
  return full(shape_to_fill(node), node.real("value"), dtype);
}

Results given_tensor_fill(Node& node) {
  const Value input = node.optional_input(0);
  const Dims shape = shape_to_fill(node);
  const Value values =
      float_list(node, "values", input && is_float(input.dtype()) ? input.dtype() : DType::Float32);
  require(values.size() == product(shape), "values must fill the shape ", shape, ", got ", values.size());
  return reshape(values, shape);
}

// The axes before `axis` as rows, and the others as columns.
Value as_matrix(Value x, int axis) {
  const std::span<const Dim> shape = x.shape();
  return reshape(x, {product(shape.first(axis)), product(shape.subspan(axis))});
}

Results fully_connected(Node& node) {
  const Value x = node.input(0), weights = node.input(1);
  const int axis = x.axis(node.integer("axis"));
  const Value filters = as_matrix(weights, weights.axis(node.integer("axis_w")));
  const Value y = add_channel_bias(matmul(as_matrix(x, axis), swap_axes(filters, 0, 1)), node.input(2));
  return unflatten(cast(y, x.dtype()), 0, {x.shape().begin(), x.shape().begin() + axis});
}

// The table has a column for each index.
Results embedding(Node& node) {
  const Value table = with_rank(constant(node.tensor("weights")), "weights", 2);
  with_shape(
      table, "weights",
      {node.integer("output_dim", table.dim(0).hint()), node.integer("input_dim", table.dim(1).hint())});
  return take(swap_axes(table, 0, 1), node.input(0), 0);
}

// One step of a GRU. The gates are reset, update and candidate, and the first has been applied to the last.
Results gru_unit(Node& node) {
  const Value previous = widen(with_rank_at_least(node.input(0), "hidden_prev", 2));
  const Dim size = previous.dim(-1);
  Dims shape = previous.shape();
  shape.back() = size * 3;
  const Value gates = widen(with_shape(node.input(1), "gates", shape));
  const Value lengths = with_shape(node.input(2), "seq_lengths", {previous.dim(-2)});
  const Value time = single_element(node.input(3), "t");
  const Value update = sigmoid(slice(gates, -1, size, size));
  const Value next = previous * update + tanh(slice(gates, -1, size * 2, size)) * (1 - update);
  const Value running = less(cast(time, DType::Int64), unsqueeze(cast(lengths, DType::Int64), 1));
  return cast(where(running, next, node.flag("drop_states") ? Term(0) : previous), node.input(0).dtype());
}

const Family kExperimentalFamily("", {
                                         {"Affine", affine},
                                         {"ConstantFill", constant_fill, kAllInputs},
                                         {"ConstantLike", constant_fill},
                                         {"Crop", crop},
                                         {"Embedding", embedding},
                                         {"FC", fully_connected},
                                         {"GRUUnit", gru_unit, 0b1100},
                                         {"GivenTensorFill", given_tensor_fill, kAllInputs},
                                         {"ImageScaler", image_scaler},
                                         {"ParametricSoftplus", scaled_activation<softplus>},
                                         {"Scale", scale},
                                         {"ScaledTanh", scaled_activation<tanh>},
                                     });

}  // namespace
}  // namespace sardonyx::ops
