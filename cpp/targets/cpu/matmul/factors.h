// The types in which a product is computed, and the copy that brings a block of a factor to them.
#pragma once

#include "ir/value.h"
#include "targets/cpu/conversion.h"
#include "targets/cpu/isa/move.h"
#include "targets/cpu/isa/product.h"
#include "targets/cpu/nest.h"

namespace sardonyx::cpu {

constexpr int64_t round_up(int64_t count, int64_t multiple) { return divide_up(count, multiple) * multiple; }
constexpr int64_t round_down(int64_t count, int64_t multiple) { return count / multiple * multiple; }

struct FactorTypes {
  // With `plain`, both factors are widened to their compute type, and to nothing more compact.
  FactorTypes(DType a, DType b, Isa isa, bool plain = false);
  // For a node that packs `b` once if it has a static_view(b, batch_axes), which may allow byte quads.
  FactorTypes(ir::Value a, ir::Value b, int batch_axes, Isa isa, bool plain = false);

  Isa isa;
  DType sum;         // of the accumulators
  DType operand;     // what the loops read A as, and a B that is not narrow
  DType packed;      // what constant weights are kept as
  int per_step = 1;  // elements in one step of depth: 2 for pairs, 4 for quads
  int width;         // bytes of a sum, which are also those of a step of `operand`
  Arithmetic arithmetic;
  const ProductLoop* loop;         // for B as `operand`
  const ProductLoop* packed_loop;  // for B as `packed`

  int64_t steps(int64_t depth) const { return per_step == 1 ? depth : divide_up(depth, per_step); }
  // In vectors: the panel width that wastes least on so many columns.
  int panel_vectors(int64_t columns) const;
};

// Copies two-dimensional strided blocks, converting them on the way.
class BlockConverter {
 public:
  BlockConverter(DType from, DType to, Isa isa);

  void operator()(const std::byte* from, BlockStrides from_strides, std::byte* to, BlockStrides to_strides,
                  int64_t rows, int64_t columns) const;
  bool converts() const { return converts_; }
  int from_width() const { return from_width_; }
  int to_width() const { return to_width_; }

 private:
  Conversion conversion_;
  bool converts_;
  int from_width_;
  int to_width_;
  CopyBlock gather_;
  CopyBlock scatter_;
};

}  // namespace sardonyx::cpu
