// The MatMul kernel.
#include "core/error.h"
#include "ir/primitives.h"
#include "targets/cpu/matmul/multiplication.h"

namespace sardonyx::cpu {
namespace {

class MatMulKernel final : public Kernel {
 public:
  MatMulKernel(const ir::Node& node, const Machine& machine)
      : types_(node.inputs[0], node.inputs[1], node.inputs[1].rank() - 2, machine.isa),
        a_converter_(node.inputs[0].dtype(), types_.operand, machine.isa),
        b_converter_(node.inputs[1].dtype(), types_.operand, machine.isa),
        epilogue_(node, types_.sum, machine.isa) {
    const ir::Value b = node.inputs[1];
    const int batch_axes = b.rank() - 2;
    const std::optional<Argument> view = static_view(b, batch_axes);
    if (!view) return;
    const MatrixLayout layout{nest_of(view->shape, view->strides, 0, batch_axes),
                              {},
                              view->shape[batch_axes],
                              view->shape[batch_axes + 1],
                              {view->strides[batch_axes], view->strides[batch_axes + 1]}};
    // A dense column is already in the best form.
    if (layout.columns == 1 && layout.strides.row == 1 && b.dtype() == types_.sum && types_.loop->dots)
      return;
    const int64_t width = int64_t{types_.panel_vectors(layout.columns)} * types_.loop->lanes;
    panels_ = pack_constant(b, layout, types_, width, *machine.pool);
    b_converter_ = BlockConverter(types_.packed, types_.operand, machine.isa);
    matrix_strides_.resize(batch_axes);
    for (int64_t axis = batch_axes - 1, matrices = 1; axis >= 0; matrices *= view->shape[axis--]) {
      matrix_strides_[axis] = view->shape[axis] == 1 ? 0 : matrices;
    }
  }

  bool holds_input(size_t index) const override { return index == 1 && panels_; }

  std::string describe(const Launch&) const override {
    return panels_ ? cat(types_.packed, " weights in panels of ", panels_->width) : "";
  }

 private:
  void execute(const Launch& launch, Stream& stream) const override {
    const Argument& a = launch.inputs[0];
    const Argument& b = launch.inputs[1];
    const size_t row_axis = a.shape.size() - 2;
    const Shape& b_strides = panels_ ? matrix_strides_ : b.strides;
    // Batches that share their B are just more rows.
    size_t batch_axes = row_axis;
    while (batch_axes > 0 && (b_strides[batch_axes - 1] == 0 || a.shape[batch_axes - 1] == 1)) --batch_axes;
    const Nest<1> a_batches = nest_of(a.shape, a.strides, 0, batch_axes);
    const Nest<1> b_batches = nest_of(a.shape, b_strides, 0, batch_axes);
    const Nest<1> rows = nest_of(a.shape, a.strides, batch_axes, row_axis + 1);

    const Multiplication shape{.batches = a_batches.size(),
                               .rows = rows.size(),
                               .columns = launch.outputs[0].shape.back(),
                               .depth = a.shape.back()};
    RightFactor right{.batches = &b_batches, .panels = panels_.get(), .converter = &b_converter_};
    if (!panels_) {
      right.data = b.data;
      right.strides = {b.strides[row_axis], b.strides[row_axis + 1]};
    }
    multiply(shape, types_,
             StridedRows(a.data, a_batches, rows, shape.depth, a.strides.back(), types_, a_converter_), right,
             Output(epilogue_, launch), stream);
  }

  FactorTypes types_;
  BlockConverter a_converter_;
  BlockConverter b_converter_;
  SplitEpilogue epilogue_;
  std::shared_ptr<const Panels> panels_;
  Shape matrix_strides_;  // along each batch axis, among the packed matrices
};

const KernelRegistration registration(typeid(ir::MatMul), make_kernel<MatMulKernel>);

}  // namespace
}  // namespace sardonyx::cpu
