// The MatMul kernel, also with a gathered factor.
#include "core/error.h"
#include "ir/primitives.h"
#include "targets/cpu/gemm/gathered.h"
#include "targets/cpu/gemm/gemm.h"
#include "targets/cpu/indexing/indexing.h"

namespace sardonyx::cpu {
namespace {

int gathered_factor(const ir::Node& node) {
  const auto* gathered = node.as<GatheredMatMul>();
  return gathered ? gathered->factor : -1;
}

const ir::Constant* constant_matrices(const ir::Node& node) {
  const ir::Value b = node.inputs[1];
  return gathered_factor(node) != 1 && static_view(b, b.rank() - 2) ? b.storage().constant.get() : nullptr;
}

// Where each batch's matrix of a gathered factor begins.
class GatheredOrigins {
 public:
  GatheredOrigins(Argument factor, const Argument& indices, ScratchLayout& layout)
      : table_(without_matrix_axes(std::move(factor))),
        indexing_(indices, table_, {&indices, 1}),
        batches_(indexing_.nest<kOneIndexArrays>()),
        memory_(layout.add<int64_t>(batches_.size())) {}

  const int64_t* resolve(const ScratchMemory& scratch) const {
    int64_t* const origins = memory_.in(scratch);
    Nest<kOneIndexArrays>::Cursor cursor(batches_, 0);
    for (int64_t batch = 0; batch < batches_.size(); ++batch, cursor.advance()) {
      const int64_t start[] = {cursor[0], cursor[1], cursor[2]}, strides[kOneIndexArrays] = {};
      indexing_.resolve(start, strides, 1, origins + batch);
    }
    return origins;
  }

 private:
  static Argument without_matrix_axes(Argument factor) {
    for (Shape* axes : {&factor.shape, &factor.strides}) axes->erase(axes->end() - 3, axes->end() - 1);
    return factor;
  }

  Argument table_;
  Indexing indexing_;
  Nest<kOneIndexArrays> batches_;
  Scratch<int64_t> memory_;
};

class MatMulKernel final : public Kernel {
 public:
  MatMulKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine),
        gathered_(gathered_factor(node)),
        types_(node.inputs[0].dtype(), node.inputs[1].dtype(), machine, constant_matrices(node)),
        a_converter_(node.inputs[0].dtype(), types_.operand, machine.isa),
        b_converter_(node.inputs[1].dtype(), types_.operand, machine.isa),
        epilogue_(node, types_.sum, machine.isa) {
    const ir::Value b = node.inputs[1];
    const int batch_axes = b.rank() - 2;
    const std::optional<Argument> view = static_view(b, batch_axes);
    if (!view || gathered_ == 1) return;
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
           static_cast<double>(launch.inputs[0].shape[result.size() - 1]);
  }

  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    const Argument& a = launch.inputs[0];
    const Shape& b_strides = panels_ ? matrix_strides_ : launch.inputs[1].strides;
    // Batches that share their B are just more rows.
    const size_t depth_axis = launch.outputs[0].shape.size() - 1;
    size_t batch_axes = depth_axis - 1;
    while (gathered_ < 0 && batch_axes > 0 &&
           (b_strides[batch_axes - 1] == 0 || a.shape[batch_axes - 1] == 1))
      --batch_axes;
    return std::make_unique<MatMulCommand>(*this, launch, nest_of(a.shape, a.strides, 0, batch_axes),
                                           nest_of(a.shape, b_strides, 0, batch_axes),
                                           nest_of(a.shape, a.strides, batch_axes, depth_axis), depth_axis);
  }

 private:
  class MatMulCommand final : public Command {
   public:
    MatMulCommand(const MatMulKernel& kernel, const Launch& launch, const Nest<1>& a_batches,
                  const Nest<1>& b_batches, const Nest<1>& rows, size_t depth_axis)
        : kernel_(kernel),
          launch_(launch),
          shape_{a_batches.size(),
                 rows.size(),
                 1,
                 launch.outputs[0].shape.back(),
                 1,
                 launch.inputs[0].shape[depth_axis]},
          rows_(a_batches, rows, shape_.depth, launch.inputs[0].strides[depth_axis], kernel.types_,
                kernel.a_converter_),
          epilogue_(kernel.epilogue_, launch),
          gemm_(shape_, kernel.types_, rows_, source_of_b(b_batches, depth_axis), epilogue_, kernel.machine_,
                layout_) {
      if (kernel.gathered_ >= 0) origins_.emplace(launch.inputs[kernel.gathered_], launch.inputs[2], layout_);
    }

    std::string describe() const override {
      return cat(packed_ ? cat(kernel_.types_.packed, " weights in panels of ", packed_->width, ", ") : "",
                 gemm_.describe());
    }

   private:
    const PanelSource& source_of_b(const Nest<1>& batches, size_t last_axis) {
      if (kernel_.panels_) return packed_.emplace(*kernel_.panels_, shape_, kernel_.types_, batches);
      const Shape& strides = launch_.inputs[1].strides;
      return strided_.emplace(batches, BlockStrides{strides[last_axis - 1], strides[last_axis]}, shape_,
                              kernel_.types_, kernel_.b_converter_, kernel_.machine_);
    }

    void execute(const ScratchMemory& scratch) override {
      rows_.data = launch_.inputs[0].data;
      if (strided_) strided_->data = launch_.inputs[1].data;
      if (origins_ && kernel_.gathered_ == 0) rows_.origins = origins_->resolve(scratch);
      if (origins_ && strided_ && kernel_.gathered_ == 1) strided_->origins = origins_->resolve(scratch);
      epilogue_.take_addresses();
      gemm_.run(scratch);
    }

    const MatMulKernel& kernel_;
    const Launch& launch_;
    GemmShape shape_;
    StridedRows rows_;
    std::optional<PackedPanels> packed_;
    std::optional<StridedPanels> strided_;
    Epilogue epilogue_;
    Gemm gemm_;
    std::optional<GatheredOrigins> origins_;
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
