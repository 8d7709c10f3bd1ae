// A MatMul that reads one factor's matrices where a Gather would have copied them from. Mixtures of experts
// are exported so, with a whole matrix of weights for each token.
#pragma once

#include "ir/graph.h"

namespace sardonyx::cpu {

// inputs: as MatMul's, but the gathered factor has one more axis before its last two; then indices[batch...]
// into that.
struct GatheredMatMul final : ir::Primitive {
  int factor = 0;

  std::string_view name() const override { return "GatheredMatMul"; }
  std::string attributes() const override { return factor == 0 ? "a" : "b"; }
  bool takes_epilogue() const override { return true; }
};

}  // namespace sardonyx::cpu
