#include "targets/cpu/attention/attention.h"

#include <cmath>

namespace sardonyx::cpu {
namespace {

// With more queries for each key head, it pays to transpose the keys for a matrix product.
constexpr int64_t kFewQueries = 8;

Reader reader_of(ir::Value x, Isa isa) { return {x ? x.dtype() : DType::Float32, isa}; }

const KernelRegistration attention_kernel(typeid(ir::Attention), make_kernel<AttentionKernel>,
                                          [](const ir::Primitive&, const ir::Values& inputs) {
                                            return compute_type(inputs[0].dtype()) == DType::Float32;
                                          });

}  // namespace

AttentionSizes::AttentionSizes(const Launch& launch)
    : batches(launch.inputs[0].shape[0]),
      heads(launch.inputs[0].shape[1]),
      queries(launch.inputs[0].shape[2]),
      depth(launch.inputs[0].shape[3]),
      groups(launch.inputs[1].shape[1]),
      keys(launch.inputs[1].shape[2]),
      width(launch.inputs[2].shape[3]),
      sharing(heads / groups),
      causal_offset(launch.sizes.empty() ? keys : std::clamp(launch.sizes[0], -queries, keys)) {}

AttentionKernel::AttentionKernel(const ir::Node& node, const Machine& machine)
    : Kernel(machine),
      softcap(static_cast<float>(node.as<ir::Attention>()->softcap)),
      zero_nan_rows(node.as<ir::Attention>()->zero_nan_rows),
      types(GemmTypes::plain(DType::Float32, machine)),
      epilogue(node, DType::Float32, machine.isa),
      converters{{node.inputs[kQuery].dtype(), DType::Float32, machine.isa},
                 {node.inputs[kKey].dtype(), DType::Float32, machine.isa},
                 {node.inputs[kValue].dtype(), DType::Float32, machine.isa}},
      readers{reader_of(node.inputs[kBias], machine.isa), reader_of(node.inputs[kMask], machine.isa)},
      loops(cpu::loops<AttentionLoops>(machine.isa)) {}

std::unique_ptr<runtime::Command> AttentionKernel::prepare(const Launch& launch) const {
  const AttentionSizes sizes(launch);
  const bool decodes = sizes.queries == 1 || sizes.sharing * sizes.queries <= kFewQueries || sizes.keys == 0;
  return (decodes ? decoding_attention : tiled_attention)(*this, launch);
}

void AttentionKernel::read(const Launch& launch, int input, int64_t offset, int64_t rows, float* to,
                           int64_t pitch) const {
  const Argument& array = launch.inputs[input];
  converters[input](array.data + offset * converters[input].from_width(),
                    {array.strides[2], array.strides[3]}, reinterpret_cast<std::byte*>(to), {pitch, 1}, rows,
                    array.shape[3]);
}

void AttentionKernel::apply_masks(const Launch& launch, int first_input, const ScoreRun& run, float* buffer,
                                  float* scores) const {
  if (softcap > 0) loops.cap(softcap, run.count, scores);
  for (int input = first_input; input <= kMask; ++input) {
    const Argument& mask = launch.inputs[input];
    if (mask.dtype == DType::Undefined) continue;
    const int64_t offset = offset_of(mask, run.batch, run.head, run.query) + run.first_key * mask.strides[3];
    auto* const room = reinterpret_cast<std::byte*>(buffer);
    const void* row =
        readers[input - kBias].read(mask.data, offset, {0, mask.strides[3]}, 1, run.count, room).data;
    mask.dtype == DType::Bool ? loops.hide(static_cast<const int32_t*>(row), run.count, scores)
                              : loops.add(static_cast<const float*>(row), run.count, scores);
  }
  std::fill(scores + std::clamp<int64_t>(run.seen, 0, run.count), scores + run.count, -INFINITY);
}

std::optional<float> AttentionKernel::sink_of(const Launch& launch, int64_t head) {
  const Argument& sinks = launch.inputs[kSinks];
  if (sinks.dtype == DType::Undefined) return {};
  return reinterpret_cast<const float*>(sinks.data)[head * sinks.strides[0]];
}

}  // namespace sardonyx::cpu
