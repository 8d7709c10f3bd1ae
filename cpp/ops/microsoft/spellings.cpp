// ONNX Runtime's spellings of standard operators, most of them from before ONNX had its own.
#include "ops/microsoft/inputs.h"

namespace sardonyx::ops {
namespace {

Results unchanged(Node& node) { return node.input(0); }

Results expand_dims(Node& node) {
  return unsqueeze(node.input(0), node.read_dim(indices(node.input(1), "the axis")).pin());
}

Results microsoft_gather_nd(Node& node) {
  return node.lower_as("GatherND", 11,
                       {node.input(0), cast(indices(node.input(1), "the indices"), DType::Int64)});
}

Results microsoft_grid_sample(Node& node) {
  return node.lower_as("GridSample", 16, {floats(node.input(0), "X"), floats(node.input(1), "the grid")});
}

Results microsoft_pad(Node& node) {
  return node.lower_as(
      "Pad", 11,
      {numbers(node.input(0), "the data"), indices(node.input(1), "pads"), node.optional_input(2)});
}

Results microsoft_range(Node& node) {
  const Value start = numbers(node.input(0), "start");
  const Value delta = node.optional_input(2) ? node.input(2) : scalar(1, start.dtype());
  return node.lower_as("Range", 11, {start, numbers(node.input(1), "limit"), numbers(delta, "delta")});
}

Results microsoft_trilu(Node& node) {
  const Value k = indices(node.optional_input(1), "k");
  return node.lower_as("Trilu", 14, {numbers(node.input(0), "X"), k ? cast(k, DType::Int64) : k});
}

Results microsoft_unique(Node& node) {
  const Values found =
      node.lower_as("Unique", 11, {with_rank(numbers(node.input(0), "x"), "x", 1)}, {{"sorted", int64_t{0}}});
  return {found[0], found[2], found[3]};
}

Results matmul_integer16(Node& node) {
  const auto factor = [&](int index) {
    const Value x = node.input(index);
    require(x.dtype() == DType::Int16 || x.dtype() == DType::UInt16, "A and B must be int16 or uint16, got ",
            x);
    return cast(x, DType::Int32);
  };
  const bool is_unsigned = node.input(0).dtype() == DType::UInt16 && node.input(1).dtype() == DType::UInt16;
  return cast(matmul(factor(0), factor(1)), is_unsigned ? DType::UInt32 : DType::Int32);
}

Results conv_transpose_with_dynamic_pads(Node& node) {
  const Value pads = indices(node.optional_input(2), "Pads");
  return node.lower_as(
      "ConvTranspose", 11,
      {floats(node.input(0), "X"), floats(node.input(1), "W"), floats(node.optional_input(3), "B")},
      {{"pads", pads ? pin(node.read_dims(pads)) : Shape()}});
}

// PyTorch's Tensor.unfold.
Results unfold_tensor(Node& node) {
  const Value x = node.input(0);
  const int axis = x.axis(node.integer("dim"));
  const int64_t size = positive_integer(node, "size"), step = positive_integer(node, "step");
  require(size <= x.dim(axis), "size must be at most ", x.dim(axis), ", got ", size);
  return move_axis(windows(x, axis, (x.dim(axis) - size) / step + 1, size, step), axis + 1, -1);
}

const VendorFamily kMicrosoftSpellingsFamily(
    kMicrosoft, {{"ConvTransposeWithDynamicPads",
                  conv_transpose_with_dynamic_pads,
                  {{"auto_pad", "NOTSET"},
                   {"dilations", kInts},
                   {"group", 1},
                   {"kernel_shape", kInts},
                   {"output_padding", kInts},
                   {"strides", kInts}}},
                 {"ExpandDims", expand_dims},
                 {"GatherND", microsoft_gather_nd},
                 {"GridSample",
                  microsoft_grid_sample,
                  {{"align_corners", 0}, {"mode", "bilinear"}, {"padding_mode", "zeros"}},
                  1 << 1},
                 {"MatMulInteger16", matmul_integer16},
                 {"Pad", microsoft_pad, {{"mode", "constant"}}},
                 {"Range", microsoft_range, {}, kAllInputs},
                 {"SampleOp", unchanged},
                 {"Trilu", microsoft_trilu, {{"upper", 1}}},
                 {"UnfoldTensor", unfold_tensor, {{"dim", -1}, {"size", kInt, kRequired}, {"step", 1}}},
                 {"Unique", microsoft_unique}});

// A model that was optimised for a GPU has these where values change device.
const VendorFamily kCopiesBetweenDevices("", {{"MemcpyFromHost", unchanged}, {"MemcpyToHost", unchanged}});

}  // namespace
}  // namespace sardonyx::ops
