// The Softmax and Normalize kernels.
#include "targets/cpu/reduce/isa/rows.h"

#include "ir/fused/rows.h"
#include "targets/cpu/elementwise/program.h"
#include "targets/cpu/reduce/row_batches.h"

namespace sardonyx::cpu {
namespace {

constexpr int64_t kRowGrain = 6 << 10;
// Shorter rows than this would leave lanes idle, so they are turned and each gets a lane of its own.
constexpr int64_t kShortSoftmaxRow = 32;
constexpr int64_t kWidestVector = 16;

class RowKernel final : public Kernel {
 public:
  RowKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine),
        softmax_(node.as<ir::Softmax>()),
        normalize_(node.as<ir::Normalize>()),
        loops_(loops<RowLoops>(machine.isa)),
        reader_(node.inputs[0].dtype(), machine.isa),
        program_(node.program, compute_type(node.inputs[0].dtype()), machine.isa),
        has_epilogue_(!node.program.empty()),
        copy_block_(copy_block_for(reader_.width(), machine.isa)) {}

 private:
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    const RowBatches batches(launch.inputs[0], softmax_ ? 1 : normalize_->axes, reader_);
    const int64_t length = batches.length(), threads = batches.most_threads(machine_.threads());
    const bool turns = softmax_ && length < kShortSoftmaxRow;
    ScratchLayout layout;
    const auto results = layout.add(has_epilogue_ ? batches.bytes() : 0, threads);
    const auto columns =
        layout.add(turns ? batches.bytes() + length * kWidestVector * reader_.width() : 0, threads);
    const int type = reader_.width() == sizeof(double);
    return make_command(layout, [=, this, &launch,
                                 epilogue = ProgramRunner(program_, launch)](const ScratchMemory& scratch) {
      batches.run(*machine_.pool, kRowGrain, [&](const RowBatches::Batch& batch, int thread) {
        std::byte* result = has_epilogue_ ? results.in(scratch, thread)
                                          : launch.outputs[0].data + batch.first * length * reader_.width();
        if (!softmax_) {
          loops_.normalize[type](batches.read(batch, result), result, normalize_->center,
                                 normalize_->epsilon);
        } else if (!turns) {
          loops_.softmax[type](batches.read(batch, result), result, softmax_->logarithm);
        } else {
          std::byte* turned = columns.in(scratch, thread);
          const int64_t width = divide_up(batch.count, kWidestVector) * kWidestVector;
          const BlockStrides strides = batches.strides();
          if (width != batch.count) std::fill_n(turned, length * width * reader_.width(), std::byte());
          reader_.copy(launch.inputs[0].data, batch.offset, {strides.column, strides.row}, length,
                       batch.count, turned, width);
          loops_.softmax_down[type](turned, length, width, softmax_->logarithm);
          copy_block_(turned, {1, width}, result, {length, 1}, batch.count, length);
        }
        if (has_epilogue_) epilogue.store_flat(result, batch.first * length, batch.count * length);
      });
    });
  }

  const ir::Softmax* softmax_;
  const ir::Normalize* normalize_;
  const RowLoops& loops_;
  Reader reader_;
  CompiledProgram program_;
  bool has_epilogue_;
  CopyBlock copy_block_;
};

const KernelRegistration softmax(typeid(ir::Softmax), make_kernel<RowKernel>);
const KernelRegistration normalize(typeid(ir::Normalize), make_kernel<RowKernel>);

}  // namespace
}  // namespace sardonyx::cpu
