// The right-hand factor in the order in which the loops read it, and how weights are brought to that order.
#pragma once

#include <memory>
#include <optional>

#include "targets/cpu/matmul/factors.h"

namespace sardonyx::cpu {

// Strided matrices of [segments * depth, columns]. A convolution has a segment for each tap of its kernel.
struct MatrixLayout {
  Nest<1> matrices;
  Nest<1> segments;
  int64_t depth = 0;
  int64_t columns = 0;
  BlockStrides strides{};  // along the depth, and along the columns
};

// Each matrix is cut into panels of `width` columns, and each panel is row-major. Zeros fill the last one.
struct Panels {
  Panels(const MatrixLayout& layout, const FactorTypes& types, int64_t width);

  int64_t width;
  int64_t per_matrix;
  int64_t count;
  int64_t step_bytes;
  int64_t segment_bytes;
  int64_t panel_bytes;
  std::byte* data = nullptr;
  std::shared_ptr<Buffer> buffer;  // empty for panels in scratch memory

  // Part of a weight that byte quads cannot hold.
  struct Excess {
    int64_t position;  // in depth, counting each segment's padding
    int32_t column;    // in its panel
    int32_t weight;
  };
  std::vector<std::vector<Excess>> excesses;  // by panel, for byte quads alone

  size_t bytes() const { return static_cast<size_t>(count * panel_bytes); }
  const std::byte* at(int64_t matrix, int64_t panel) const {
    return data + (matrix * per_matrix + panel) * panel_bytes;
  }
};

// Writes `depth` x `columns` elements as rows of one panel.
void pack_block(const BlockConverter& converter, int per_step, const std::byte* from, BlockStrides strides,
                int64_t depth, int64_t columns, std::byte* to, int64_t width);

// Fills panels.data, on all threads.
void pack(const std::byte* from, DType dtype, const MatrixLayout& layout, const FactorTypes& types,
          const Panels& panels, ThreadPool& pool);

// The view without data, if it is of a constant and the same in every run. Its first `outer_axes` axes may
// have any extent where their stride is zero.
std::optional<Argument> static_view(ir::Value value, int outer_axes = 0);

// The packed form of a value that has a static_view, made once for all plans. Where it holds every element
// of a large constant unchanged, it replaces them.
std::shared_ptr<const Panels> pack_constant(ir::Value value, const MatrixLayout& layout,
                                            const FactorTypes& types, int64_t width, ThreadPool& pool);

}  // namespace sardonyx::cpu
