// The LinearAttention kernel: a task for each block of the columns of each head's state.
#include "ir/fused/linear_attention.h"

#include "core/interruption.h"
#include "targets/cpu/kernel.h"
#include "targets/cpu/nest.h"
#include "targets/cpu/recurrent/isa/recurrent.h"

namespace sardonyx::cpu {
namespace {

enum : uint8_t { kQuery, kKey, kValue, kState, kRetention, kRate };

// Products that are worth handing to another thread.
constexpr int64_t kLinearAttentionGrain = 16 << 10;

class LinearAttentionKernel final : public Kernel {
 public:
  LinearAttentionKernel(const ir::Node&, const Machine& machine)
      : Kernel(machine), loops_(loops<RecurrentLoops>(machine.isa)) {}

 private:
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    const Shape& state = launch.inputs[kState].shape;
    const int64_t heads = state[1], blocks = divide_up(state[3], loops_.state_block),
                  tasks = state[0] * heads * blocks;
    const int64_t cost = state[2] * loops_.state_block * launch.inputs[kQuery].shape[2];
    const int64_t grain = kLinearAttentionGrain / (cost + 1) + 1;
    ScratchLayout layout;
    const auto states = layout.add<float>(state[2] * loops_.state_block, machine_.threads());
    return make_command(layout, [=, this, &launch](const ScratchMemory& scratch) {
      const InterruptionPoll run_poll;
      machine_.pool->split(tasks, grain, [&](int64_t begin, int64_t end, int thread) {
        InterruptionPoll poll = run_poll;
        for (int64_t task = begin; task < end; ++task) {
          poll.after(cost);
          run_block(launch, task / blocks / heads, task / blocks % heads, task % blocks * loops_.state_block,
                    states.in(scratch, thread));
        }
      });
    });
  }

  void run_block(const Launch& launch, int64_t batch, int64_t head, int64_t column, float* state) const {
    const int64_t heads = launch.inputs[kState].shape[1];
    const int64_t depth = launch.inputs[kState].shape[2];
    const int64_t width = launch.inputs[kState].shape[3];
    const int64_t tokens = launch.outputs[0].shape[1];
    const int64_t output_heads = launch.outputs[0].shape[2];
    const int64_t block = loops_.state_block;
    const int64_t columns = std::min(block, width - column);
    const auto of_head = [&](int input, int64_t first = 0) {
      const Argument& array = launch.inputs[input];
      if (array.dtype == DType::Undefined) return Strided{};
      const Shape& strides = array.strides;
      const int64_t offset =
          batch * strides[0] + head * array.shape[1] / heads * strides[1] + first * strides.back();
      return Strided{reinterpret_cast<const float*>(array.data) + offset, strides[2], strides.back()};
    };
    const auto output = [&](size_t index, int64_t row) {
      return index < launch.outputs.size()
                 ? reinterpret_cast<float*>(launch.outputs[index].data) + row * width + column
                 : nullptr;
    };

    const Strided initial = of_head(kState, column);
    for (int64_t i = 0; i < depth; ++i) {
      for (int64_t j = 0; j < block; ++j)
        state[i * block + j] = j < columns ? initial.data[i * initial.token + j * initial.element] : 0;
    }
    loops_.attend_linearly(
        {.tokens = tokens,
         .depth = depth,
         .columns = columns,
         .state = state,
         .keys = of_head(kKey),
         .values = of_head(kValue, column),
         .retention = of_head(kRetention),
         .rate = of_head(kRate),
         .queries = of_head(kQuery),
         .query_count = output_heads / heads,
         .query_stride = launch.inputs[kQuery].strides[1],
         .width = width,
         .outputs = output(0, batch * tokens * output_heads + head * (output_heads / heads)),
         .output_pitch = output_heads * width,
         .states = output(2, (batch * tokens * heads + head) * depth),
         .states_pitch = heads * depth * width});
    for (int64_t i = 0; i < depth; ++i)
      std::copy_n(state + i * block, columns, output(1, (batch * heads + head) * depth + i));
  }

  const RecurrentLoops& loops_;
};

const KernelRegistration linear_attention_kernel(typeid(ir::LinearAttention),
                                                 make_kernel<LinearAttentionKernel>,
                                                 [](const ir::Primitive&, const ir::Values& inputs) {
                                                   return inputs[kQuery].dtype() == DType::Float32;
                                                 });

}  // namespace
}  // namespace sardonyx::cpu
