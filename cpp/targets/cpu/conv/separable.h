// A pointwise convolution or a stem, the depthwise one after it, and perhaps another pointwise one: the block
// of MobileNet and its successors. The wide tensors between them exist only a few lines at a time.
#pragma once

#include "ir/primitives.h"
#include "targets/cpu/gemm/epilogue.h"

namespace sardonyx::cpu {

// Two spatial axes, float32 sums and constant weights. sizes: the depthwise convolution's pads, and then
// a stem's pads and the extents of its result. The node's epilogue is that of the last convolution.
struct SeparableConv final : ir::Primitive {
  // A larger stem is left to Winograd's transform along lines.
  static constexpr int64_t kMostStemTaps = 3;

  enum Input : uint8_t {
    Image,
    ExpandWeights,
    DepthwiseWeights,
    ProjectWeights,
    ExpandBias,
    DepthwiseBias,
    Count
  };

  Shape strides;
  Shape stem_strides;  // empty if the first convolution is pointwise
  // The epilogues of the convolutions whose results are not stored. Each has at most a bias as its operand.
  ProgramSplit expand;
  ProgramSplit depthwise;  // only with ProjectWeights

  std::string_view name() const override { return "SeparableConv"; }
  std::string attributes() const override;
  bool takes_epilogue() const override { return true; }
};

}  // namespace sardonyx::cpu
