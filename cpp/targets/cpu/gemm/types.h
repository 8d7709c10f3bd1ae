// The table of microkernels, and the choice among them for a pair of dtypes.
#pragma once

#include <optional>

#include "ir/builder.h"
#include "ir/constant.h"
#include "targets/cpu/gemm/microkernel.h"
#include "targets/cpu/machine/machine.h"
#include "targets/cpu/nest.h"

namespace sardonyx::cpu {

struct Panels;

// With few rows or columns, dot products are quicker over a depth of at least this.
constexpr int64_t kShortestDot = 32;
constexpr int64_t kMostDotRows = 8, kMostDotColumns = 3;

// For a microkernel that is exact only on weights that were adjusted when they were packed.
struct WeightRule {
  bool (*suits)(const Tensor& weights);
  void (*adjust)(Panels&, ThreadPool&);
  void (*undo)(Panels&);
  // Makes up for that, after a call that began at this panel and this step of its depth.
  void (*compensate)(const Panels&, int64_t panel, int64_t step, const GemmCall&);
};

struct Microkernel {
  DType a, b;  // what it reads the factors as. Integers wrap, so its own width's other sign will do too.
  int kr;      // elements in one step of depth
  const MicrokernelLoops& (*loops)(Isa);
  Features needs = 0;
  const WeightRule* rule = nullptr;
  bool wants_small_codes = false;  // in A. It is exact on any, but slow.
};

// The microkernels for one product.
struct GemmTypes {
  // `weights` are B's elements, if they are constant and will be packed once. `has_small_codes` is a guess
  // that most of A is far below 128.
  GemmTypes(DType a, DType b, const Machine& machine, const ir::Constant* weights = nullptr,
            bool has_small_codes = false);
  // Both factors in their compute type, and in nothing more compact.
  static GemmTypes plain(DType a, const Machine& machine) {
    return {compute_type(a), compute_type(a), machine};
  }

  Isa isa;
  DType sum;      // of the accumulators
  DType operand;  // what A is read as, and a B that is not packed beforehand
  DType packed;   // what B is packed as
  int kr = 1;
  int width;                            // bytes of a sum, which are also those of a step of `operand`
  const MicrokernelLoops* loop;         // for B as `operand`
  const MicrokernelLoops* packed_loop;  // for B as `packed`
  const WeightRule* rule = nullptr;

  int64_t steps(int64_t depth) const { return divide_up(depth, kr); }
  // The width that wastes least on so many columns, when so many threads share the panels.
  int64_t panel_width(int64_t columns, int threads) const;
  // For weights. It is 1 where they have so few columns that the lanes are better spent along the depth.
  int64_t packed_width(int64_t segments, int64_t depth, int64_t columns, int threads) const;
};

// Of A and B in the quickest microkernel for bytes, if there is one.
std::optional<ir::ByteTypes> byte_types(const Machine& machine);

}  // namespace sardonyx::cpu
