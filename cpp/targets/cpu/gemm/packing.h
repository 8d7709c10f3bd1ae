// The right-hand factor in the order in which the loops read it, and how weights are brought to that order.
#pragma once

#include <memory>
#include <optional>

#include "ir/value.h"
#include "targets/cpu/elementwise/conversion.h"
#include "targets/cpu/gemm/types.h"

namespace sardonyx::cpu {

// Rebuilding a constant costs more than keeping one below this size.
constexpr size_t kSmallestReleased = 16 << 10;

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
  Panels(const MatrixLayout& layout, const GemmTypes& types, int64_t width);

  const MicrokernelLoops* loop;
  int64_t width;
  int64_t per_matrix;
  int64_t count;
  int64_t step_bytes;
  int64_t segment_bytes;
  int64_t panel_bytes;
  std::byte* data = nullptr;
  std::shared_ptr<Buffer> buffer;  // empty for panels in scratch memory

  // Part of a weight that a WeightRule has taken off.
  struct Excess {
    int64_t position;  // in depth, counting each segment's padding
    int32_t column;    // in its panel
    int32_t weight;
  };
  std::vector<std::vector<Excess>> excesses;  // by panel

  bool has_columns() const { return width == 1; }  // for dot products
  size_t bytes() const { return static_cast<size_t>(count * panel_bytes); }
  const std::byte* at(int64_t matrix, int64_t panel) const {
    return data + (matrix * per_matrix + panel) * panel_bytes;
  }
  // Points a call's B at these panels from a column on, and at a step of their depth.
  void aim(GemmCall& call, int64_t matrix, int64_t column, int64_t step = 0) const {
    call.b = at(matrix, column / width) + step * step_bytes;
    call.b_pitch = step_bytes;
    call.panel_pitch = panel_bytes;
    call.panel_vectors = static_cast<int>(width / loop->lanes);
  }
  // Makes the call, which meanwhile fetches as much again from beyond it.
  void multiply(GemmCall& call, int64_t matrix, int64_t column, int64_t step = 0) const {
    aim(call, matrix, column, step);
    call.upcoming_bytes = call.segments * call.depth * step_bytes;
    call.upcoming = static_cast<const std::byte*>(call.b) + call.upcoming_bytes;
    (has_columns() ? loop->dots : loop->multiply)(call);
  }
};

// Writes `depth` x `columns` elements as rows of one panel. Zeros fill the rest: stale subnormals would be
// slow.
void pack_block(const BlockConverter& converter, int kr, const std::byte* from, BlockStrides strides,
                int64_t depth, int64_t columns, std::byte* to, int64_t width);

// Fills panels.data, on all threads.
void pack(const std::byte* from, DType dtype, const MatrixLayout& layout, const GemmTypes& types,
          const Panels& panels, ThreadPool& pool);

// The view without data, if it is of a constant and the same in every run. Its first `outer_axes` axes may
// have any extent where their stride is zero.
std::optional<Argument> static_view(ir::Value value, int outer_axes = 0);

// The packed form of a value that has a static_view, made once for all plans. Where it holds every element
// of a large constant, it replaces them.
std::shared_ptr<const Panels> pack_constant(ir::Value value, const MatrixLayout& layout,
                                            const GemmTypes& types, int64_t width, ThreadPool& pool);

}  // namespace sardonyx::cpu
