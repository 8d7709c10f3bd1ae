// The Softmax and Normalize kernels.
#include "targets/cpu/isa/rows.h"

#include "ir/fused/rows.h"
#include "targets/cpu/program.h"
#include "targets/cpu/row_batches.h"

namespace sardonyx::cpu {
namespace {

constexpr int64_t kGrain = 6 << 10;

class RowKernel final : public Kernel {
 public:
  RowKernel(const ir::Node& node, const Machine& machine)
      : softmax_(node.as<ir::Softmax>()),
        normalize_(node.as<ir::Normalize>()),
        loops_(loops<RowLoops>(machine.isa)),
        reader_(node.inputs[0].dtype(), machine.isa),
        program_(node.program, compute_type(node.inputs[0].dtype()), machine.isa),
        has_epilogue_(!node.program.empty()) {}

 private:
  void execute(const Launch& launch, Stream& stream) const override {
    const RowBatches batches(launch.inputs[0], softmax_ ? 1 : normalize_->axes, reader_);
    const Epilogue epilogue(program_, launch);
    const Scratch scratch = stream.thread_scratch(batches.bytes());
    const int64_t length = batches.length();
    const int type = reader_.width() == sizeof(double);
    batches.run(stream.pool(), kGrain, [&](const RowBatches::Batch& batch, int thread) {
      std::byte* result = has_epilogue_ ? scratch.of(thread)
                                        : launch.outputs[0].data + batch.first * length * reader_.width();
      const Rows rows = batches.read(batch, result);
      if (softmax_) {
        loops_.softmax[type](rows, result, softmax_->logarithm);
      } else {
        loops_.normalize[type](rows, result, normalize_->center, normalize_->epsilon);
      }
      if (has_epilogue_) epilogue.store_flat(result, batch.first * length, batch.count * length);
    });
  }

  const ir::Softmax* softmax_;
  const ir::Normalize* normalize_;
  const RowLoops& loops_;
  Reader reader_;
  CompiledProgram program_;
  bool has_epilogue_;
};

const KernelRegistration softmax(typeid(ir::Softmax), make_kernel<RowKernel>);
const KernelRegistration normalize(typeid(ir::Normalize), make_kernel<RowKernel>);

}  // namespace
}  // namespace sardonyx::cpu
