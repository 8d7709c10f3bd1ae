// The Map kernel.
#include "ir/primitives.h"
#include "targets/cpu/elementwise/program_code.h"
#include "targets/cpu/elementwise/tiling.h"

namespace sardonyx::cpu {
namespace {

// In the units of Code::cost: two microseconds or so.
constexpr int64_t kGrainCost = 24 << 10;

class MapKernel final : public Kernel {
 public:
  MapKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine), program_(node.program, node.outputs[0].dtype(), machine.isa) {}

 private:
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    const CompiledProgram::Code& code = program_.code();
    ProgramRunner::Arrays nest;
    for (size_t axis = 0; axis < launch.outputs[0].shape.size(); ++axis) nest.push(axis_of(launch, axis));
    return make_command(
        {}, [this, &code, &launch, tiling = Tiling(nest, code.capacity)](const ScratchMemory&) {
          tiling.run(*machine_.pool, kGrainCost / code.cost,
                     [&](const int64_t* offsets, int64_t rows, int64_t columns) {
                       run_tile(code, launch.outputs[0].data, launch.operands,
                                {offsets, tiling.rows.strides, tiling.columns.strides, rows, columns});
                     });
        });
  }

  CompiledProgram program_;
};

const KernelRegistration map_kernel(typeid(ir::Map), make_kernel<MapKernel>);

}  // namespace
}  // namespace sardonyx::cpu
