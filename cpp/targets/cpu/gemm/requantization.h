// Finds, in an integer product's epilogue, what isa/requantize.h does in one pass.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"
#include "targets/cpu/gemm/isa/requantize.h"

namespace sardonyx::cpu {

// Its parameters are constants within such bounds that no step can overflow or meet a NaN.
struct Requantization {
  static std::optional<Requantization> match(const ir::Node& node);

  // For the columns from this one on. It lacks the arrays that change from run to run.
  RequantizedBlock block_at(int64_t column) const {
    RequantizedBlock block = numbers;
    block.offsets = offsets.data() + column;
    block.zero_points = zero_points.data() + column;
    block.scales = scales.data() + column;
    block.biases = biases.data() + column;
    return block;
  }

  RequantizedBlock numbers{};
  std::vector<uint32_t> offsets, zero_points;
  std::vector<float> scales, biases;
  int row_sums = -1, residual = -1;  // among the operands
  ir::Program rest;                  // on the codes; empty if they are the result
};

}  // namespace sardonyx::cpu
