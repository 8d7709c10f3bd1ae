// The MatMul kernel, also with a gathered factor.
#include "core/error.h"
#include "ir/primitives.h"
#include "targets/cpu/gemm/gathered.h"
#include "targets/cpu/gemm/gemm.h"
#include "targets/cpu/gemm/routing.h"

namespace sardonyx::cpu {
namespace {

// Smaller matrices of a table repay neither packing nor sorting, and narrower ones would be mostly padding.
constexpr int64_t kSmallestRouted = 1024, kNarrowestPacked = 16;

int gathered_factor(const ir::Node& node) {
  const auto* gathered = node.as<GatheredMatMul>();
  return gathered ? gathered->factor : -1;
}

// B, if it is packed once.
std::optional<Argument> constant_matrices(const ir::Node& node) {
  const ir::Value b = node.inputs[1];
  if (gathered_factor(node) == 1 &&
      (b.dim(-1).hint() < kNarrowestPacked || b.dim(-2).hint() * b.dim(-1).hint() < kSmallestRouted))
    return {};
  return static_view(b, b.rank() - 2);
}

class MatMulKernel final : public Kernel {
 public:
  MatMulKernel(const ir::Node& node, const Machine& machine)
      : MatMulKernel(node, machine, constant_matrices(node)) {}
  MatMulKernel(const ir::Node& node, const Machine& machine, const std::optional<Argument>& view)
      : Kernel(machine),
        gathered_(gathered_factor(node)),
        types_(node.inputs[0].dtype(), node.inputs[1].dtype(), machine,
               view ? node.inputs[1].storage().constant.get() : nullptr),
        a_converter_(node.inputs[0].dtype(), types_.operand, machine.isa),
        b_converter_(node.inputs[1].dtype(), types_.operand, machine.isa),
        epilogue_(node, types_.sum, machine.isa) {
    if (!view) return;
    const ir::Value b = node.inputs[1];
    const int batch_axes = b.rank() - 2;
    const MatrixLayout layout{nest_of(view->shape, view->strides, 0, batch_axes),
                              {},
                              view->shape[batch_axes],
                              view->shape[batch_axes + 1],
                              {view->strides[batch_axes], view->strides[batch_axes + 1]}};
    panels_ =
        pack_constant(b, layout, types_,
                      types_.packed_width(1, layout.depth, layout.columns, machine.threads()), *machine.pool);
    matrix_strides_.resize(batch_axes);
    for (int64_t axis = batch_axes - 1, matrices = 1; axis >= 0; matrices *= view->shape[axis--]) {
      matrix_strides_[axis] = view->shape[axis] == 1 ? 0 : matrices;
    }
  }

  bool holds_input(size_t index) const override { return index == 1 && panels_; }

  std::optional<double> flops(const Launch& launch) const override {
    if (gathered_ < 0) return {};
    const Shape& result = launch.outputs[0].shape;
    return 2 * static_cast<double>(element_count(result)) *
           static_cast<double>(launch.inputs[0].shape.back());
  }

  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    const Argument& a = launch.inputs[0];
    const Shape& result = launch.outputs[0].shape;
    const Shape& b_strides = panels_ ? matrix_strides_ : launch.inputs[1].strides;
    // Batches that share their B are just more rows.
    const size_t row_axis = result.size() - 2;
    const bool sorts =
        gathered_ == 1 && result[row_axis] < kFewRows && a.shape.back() * result.back() >= kSmallestRouted;
    size_t batch_axes = sorts ? 0 : row_axis;
    while (gathered_ < 0 && batch_axes > 0 &&
           (b_strides[batch_axes - 1] == 0 || a.shape[batch_axes - 1] == 1))
      --batch_axes;
    const size_t table_axes = gathered_ == 0;
    return std::make_unique<MatMulCommand>(
        *this, launch, sorts, nest_of(result, a.strides, 0, batch_axes),
        nest_of(result, b_strides, 0, batch_axes),
        nest_of(a.shape, a.strides, batch_axes + table_axes, a.shape.size() - 1));
  }

 private:
  class MatMulCommand final : public Command {
   public:
    MatMulCommand(const MatMulKernel& kernel, const Launch& launch, bool sorts, const Nest<1>& a_batches,
                  const Nest<1>& b_batches, const Nest<1>& rows)
        : kernel_(kernel),
          launch_(launch),
          shape_{.batches = a_batches.size(),
                 .rows = rows.size(),
                 .columns = launch.outputs[0].shape.back(),
                 .depth = launch.inputs[0].shape.back()},
          rows_(a_batches, rows, shape_.depth, launch.inputs[0].strides.back(), kernel.types_,
                kernel.a_converter_, /*is_permuted=*/sorts),
          epilogue_(kernel.epilogue_, launch, /*in_registers=*/!sorts),
          routing_(route(sorts)),
          b_(source_of_b(b_batches)),
          gemm_(shape_, kernel.types_, rows_, b_, epilogue_, kernel.machine_, layout_) {}

    std::string describe() const override {
      return cat(packed_ ? cat(kernel_.types_.packed, " weights in panels of ", packed_->width, ", ") : "",
                 gemm_.describe());
    }

   private:
    std::unique_ptr<Routing> route(bool sorts) {
      if (kernel_.gathered_ < 0) return nullptr;
      const Argument& factor = launch_.inputs[kernel_.gathered_];
      const bool is_packed = kernel_.gathered_ == 1 && kernel_.panels_;
      auto routing = std::make_unique<Routing>(
          factor.shape, is_packed ? kernel_.matrix_strides_ : factor.strides, launch_.inputs[2], layout_);
      if (sorts) routing->prepare_to_sort(shape_, layout_);
      return routing;
    }

    PanelSource& source_of_b(const Nest<1>& batches) {
      if (kernel_.panels_) return packed_.emplace(*kernel_.panels_, shape_, kernel_.types_, batches);
      const Shape& strides = launch_.inputs[1].strides;
      return strided_.emplace(batches, BlockStrides{strides.end()[-2], strides.back()}, shape_,
                              kernel_.types_, kernel_.b_converter_, kernel_.machine_);
    }

    void execute(const ScratchMemory& scratch) override {
      rows_.data = launch_.inputs[0].data;
      if (strided_) strided_->data = launch_.inputs[1].data;
      epilogue_.take_addresses();
      if (routing_) (kernel_.gathered_ == 0 ? rows_.origins : b_.origins) = routing_->resolve(scratch);
      if (!routing_ || !routing_->sorts()) return gemm_.run(scratch);
      const auto [order, runs] = routing_->sort(scratch);
      rows_.order = epilogue_.order = order;
      gemm_.run(runs, scratch);
    }

    const MatMulKernel& kernel_;
    const Launch& launch_;
    GemmShape shape_;
    StridedRows rows_;
    std::optional<PackedPanels> packed_;
    std::optional<StridedPanels> strided_;
    Epilogue epilogue_;
    std::unique_ptr<Routing> routing_;
    PanelSource& b_;
    Gemm gemm_;
  };

  int gathered_;  // which factor, or -1
  GemmTypes types_;
  BlockConverter a_converter_;
  BlockConverter b_converter_;
  CompiledEpilogue epilogue_;
  std::shared_ptr<const Panels> panels_;
  Shape matrix_strides_;  // along each batch axis, among the packed matrices
};

const KernelRegistration matmul_kernel(typeid(ir::MatMul), make_kernel<MatMulKernel>);
const KernelRegistration gathered_matmul_kernel(typeid(GatheredMatMul), make_kernel<MatMulKernel>);

}  // namespace
}  // namespace sardonyx::cpu
