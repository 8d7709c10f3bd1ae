// Quantized weights in the panels that isa/codes.h reads.
#pragma once

#include <optional>

#include "ir/fused/quantized_matmul.h"
#include "targets/cpu/gemm/quantized/isa/codes.h"
#include "targets/cpu/kernel.h"

namespace sardonyx::cpu {

// How the codes of a dtype are kept, if the loops can read them.
std::optional<Code> code_for(const ir::QuantizedMatMul& how, DType dtype);

struct QuantizedWeights {
  // Lays them out. `zero_point` is the one that all blocks have, if that is known.
  QuantizedWeights(const ir::QuantizedMatMul& how, const Argument& codes, const Argument& scales,
                   std::optional<float> zero_point, bool has_narrow_scales, Isa isa);
  // Fills `data`, on all threads.
  void pack(const ir::QuantizedMatMul& how, const Argument& codes, const Argument& scales,
            const Argument& zero_points, const Machine& machine);

  Code code;
  QuantizedLayout layout;
  int64_t width;  // of a panel
  int64_t panels;
  bool has_ordinary_scales = true;  // which can be taken out of a sum
  std::byte* data = nullptr;
  std::shared_ptr<Buffer> buffer;  // empty for weights in scratch memory

  int64_t scale_words() const { return layout.has_narrow_scales ? width / 2 : width; }  // of a block
  int64_t bytes() const { return panels * layout.blocks * layout.block_bytes; }
  std::byte* panel(int64_t index) const { return data + index * layout.blocks * layout.block_bytes; }
};

// Made once for all plans, and replaces the codes. Null unless the node's weights are constants.
std::shared_ptr<const QuantizedWeights> pack_constant_codes(const ir::Node& node, const Machine& machine);

}  // namespace sardonyx::cpu
