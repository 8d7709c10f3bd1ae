// Prefix, and NonZero, which is a running count.
#include "ir/fused/nonzero.h"
#include "ir/primitives.h"
#include "targets/cuda/primitives/reduce.h"

namespace sardonyx::cuda {
namespace {

// Starts a Scan or a Compact with its Scanner, and gives the number of blocks.
int64_t add_scanner(Part& kernel, Dispatch& dispatch, const Fold& fold, DType dtype, const Part& in,
                    const Rows& rows) {
  const std::byte* partials = enqueue_stretch_totals(dispatch, fold, dtype, in, rows);
  kernel.argument(fold.type).field(in).fields_of(rows.part()).word(fold.identity).pointer(partials);
  return rows.blocks();
}

class PrefixKernel final : public Kernel {
 public:
  explicit PrefixKernel(const ir::Node& node)
      : prefix_(*node.as<ir::Prefix>()),
        fold_(prefix_.op, node.inputs[0].dtype()),
        epilogue_(epilogue_of(node.program, node.outputs[0].dtype())) {}

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    const Argument& x = launch.inputs[0];
    const Walk in({x}), out = epilogue_walk(launch);
    const int64_t length = x.shape.back();
    const int lanes = in.lanes(length, out.full_lanes());
    Part kernel("Scan");
    const int64_t blocks = add_scanner(kernel, dispatch, fold_, compute_type(x.dtype),
                                       in.bound(widening(x.dtype), dispatch.index_type(), lanes),
                                       Rows::stretched(element_count(x.shape) / length, length, lanes, 1));
    kernel.field(out.bound(epilogue_, dispatch.index_type(), lanes)).word(prefix_.exclusive);
    dispatch.launch("scan.cu", kernel, blocks);
  }

 private:
  const ir::Prefix& prefix_;
  Fold fold_;
  const Expression& epilogue_;
};

// 1 where operand 0 is not zero, as an int64.
const Expression& nonzero_flags(DType dtype) {
  return expression_of(
      {{ScalarOp::Load, dtype}, {ScalarOp::Cast, DType::Bool, {0}}, {ScalarOp::Cast, DType::Int64, {1}}});
}

class CountKernel final : public Kernel {
 public:
  explicit CountKernel(const ir::Node& node) : flags_(nonzero_flags(node.inputs[0].dtype())) {}

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    enqueue_reduce(dispatch, sum_, flags_, launch.inputs, static_cast<int>(launch.inputs[0].shape.size()),
                   epilogue_walk(launch).bound(epilogue_, dispatch.index_type()));
  }

 private:
  const Expression& flags_;
  const Expression& epilogue_ = epilogue_of({}, DType::Int64);
  Fold sum_{ir::Reduction::Sum, DType::Int64};
};

class NonZeroKernel final : public Kernel {
 public:
  explicit NonZeroKernel(const ir::Node& node) : flags_(nonzero_flags(node.inputs[0].dtype())) {}

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    const Argument &x = launch.inputs[0], &coordinates = launch.outputs[0];
    const Walk in({x});
    const int lanes = in.lanes(0, kMostFoldedLanes);
    Part kernel("Compact");
    const int64_t blocks =
        add_scanner(kernel, dispatch, sum_, DType::Int64, in.bound(flags_, dispatch.index_type(), lanes),
                    Rows::stretched(1, element_count(x.shape), lanes, 1));
    kernel.argument(stored_type(coordinates.dtype)).argument(std::ssize(x.shape));
    for (const int64_t size : x.shape) kernel.extent(size);
    dispatch.launch("scan.cu", kernel.pointer(coordinates.data).word(coordinates.shape[0]), blocks);
  }

 private:
  const Expression& flags_;
  Fold sum_{ir::Reduction::Sum, DType::Int64};
};

const Registration prefix(typeid(ir::Prefix), make_kernel<PrefixKernel>);
const Registration count(typeid(ir::CountNonZero), make_kernel<CountKernel>);
const Registration nonzero(typeid(ir::NonZero), make_kernel<NonZeroKernel>);

}  // namespace
}  // namespace sardonyx::cuda
