// Quantized weights in the panels that isa/quantized.h reads.
#pragma once

#include <optional>

#include "ir/fused/quantized_matmul.h"
#include "targets/cpu/isa/quantized.h"
#include "targets/cpu/kernel.h"

namespace sardonyx::cpu {

// How the codes of a dtype are kept, if the loops can read them.
std::optional<Code> code_for(DType dtype, int codes_per_byte);

struct QuantizedWeights {
  Code code;
  QuantizedLayout layout;
  int64_t width;  // of a panel
  int64_t panels;
  std::shared_ptr<Buffer> buffer;

  std::byte* panel(int64_t index) const { return buffer->data + index * layout.blocks * layout.block_bytes; }
};

std::shared_ptr<QuantizedWeights> pack_weights(const ir::QuantizedMatMul& how, const Argument& codes,
                                               const Argument& scales, const Argument& zero_points,
                                               const Machine& machine);

// Made once for all plans, and replaces the codes. Null unless the node's weights are constants.
std::shared_ptr<const QuantizedWeights> pack_constant_weights(const ir::Node& node, const Machine& machine);

}  // namespace sardonyx::cpu
