// Softmax and Normalize.
#include "ir/fused/rows.h"

#include "targets/cuda/primitives/reduce.h"

namespace sardonyx::cuda {
namespace {

// A row has one block at most, so a few long ones are better decomposed into reductions, which cut them up.
constexpr int64_t kLongRow = 1 << 16;
constexpr int64_t kFewRows = 64;

int axes_of(const ir::Primitive& primitive) {
  return typeid(primitive) == typeid(ir::Normalize) ? static_cast<const ir::Normalize&>(primitive).axes : 1;
}

bool fills_the_device(const ir::Primitive& primitive, const ir::Values& inputs) {
  const Shape shape = ir::hints(inputs[0].shape());
  const int64_t length = element_count(std::span(shape).last(axes_of(primitive)));
  return length <= kLongRow || element_count(shape) / length >= kFewRows;
}

class RowsKernel final : public Kernel {
 public:
  explicit RowsKernel(const ir::Node& node)
      : node_(node), epilogue_(epilogue_of(node.program, node.outputs[0].dtype())) {}

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    const Argument& x = launch.inputs[0];
    const int64_t length = element_count(std::span(x.shape).last(axes_of(*node_.primitive)));
    const Walk in({x}), out = epilogue_walk(launch);
    int lanes = in.lanes(length, kMostFoldedLanes);
    if (!out.fits(lanes)) lanes = 1;
    const Rows rows = Rows::whole(element_count(x.shape) / length, length, lanes, kCachedPacks);

    Part kernel(node_.primitive->name());
    kernel.field(in.bound(widening(x.dtype), dispatch.index_type(), lanes))
        .field(out.bound(epilogue_, dispatch.index_type(), lanes))
        .fields_of(rows.part());
    if (const auto* normalize = node_.as<ir::Normalize>()) {
      kernel.argument(normalize->center).word(std::bit_cast<int64_t>(normalize->epsilon));
    } else {
      kernel.argument(node_.as<ir::Softmax>()->logarithm);
    }
    dispatch.launch("rows.cu", kernel, rows.blocks());
  }

 private:
  const ir::Node& node_;
  const Expression& epilogue_;
};

const Registration softmax(typeid(ir::Softmax), make_kernel<RowsKernel>, fills_the_device);
const Registration normalize(typeid(ir::Normalize), make_kernel<RowsKernel>, fills_the_device);

}  // namespace
}  // namespace sardonyx::cuda
