// The Map kernel.
#include "ir/primitives.h"
#include "targets/cpu/program_code.h"
#include "targets/cpu/tiling.h"

namespace sardonyx::cpu {
namespace {

// In the units of Code::cost: two microseconds or so.
constexpr int64_t kGrainCost = 24 << 10;

class MapKernel final : public Kernel {
 public:
  MapKernel(const ir::Node& node, const Machine& machine)
      : program_(node.program, node.outputs[0].dtype(), machine.isa) {}

 private:
  void execute(const Launch& launch, Stream& stream) const override {
    const CompiledProgram::Code& code = program_.code();
    Epilogue::Arrays nest;
    for (size_t axis = 0; axis < launch.outputs[0].shape.size(); ++axis) nest.push(axis_of(launch, axis));
    const Tiling tiling(nest, code.capacity);
    tiling.run(
        stream.pool(), kGrainCost / code.cost, [&](const int64_t* offsets, int64_t rows, int64_t columns) {
          run_tile(code, launch, {offsets, tiling.rows.strides, tiling.columns.strides, rows, columns});
        });
  }

  CompiledProgram program_;
};

const KernelRegistration registration(typeid(ir::Map), make_kernel<MapKernel>);

}  // namespace
}  // namespace sardonyx::cpu
