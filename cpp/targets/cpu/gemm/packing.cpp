#include "targets/cpu/gemm/packing.h"

#include <cstring>

#include "core/error.h"
#include "core/weight_memory.h"

namespace sardonyx::cpu {
namespace {

// A task packs so many rows of so many panels: long runs on both sides, whichever way the source lies.
constexpr int64_t kTaskDepth = 128;
constexpr int64_t kTaskPanels = 8;
constexpr int64_t kPackingGrain = 16 << 10;

// Calls visit(offset of the source, place in the panels, depth, columns) for blocks that cover the matrices.
template <class Visit>
void for_each_block(const MatrixLayout& layout, const Panels& panels, int kr, ThreadPool& pool,
                    const Visit& visit) {
  if (panels.bytes() == 0) return;
  const int64_t slabs = divide_up(layout.depth, kTaskDepth);
  const int64_t groups = divide_up(panels.per_matrix, kTaskPanels);
  const int64_t segments = layout.segments.size();
  const int64_t tasks = layout.matrices.size() * groups * slabs;
  const int64_t elements = panels.count * panels.width * segments * layout.depth;
  pool.for_each(tasks, divide_up(kPackingGrain, divide_up(elements, tasks)), [&](int64_t task, int) {
    const int64_t first = task % slabs * kTaskDepth, group = task / slabs % groups;
    const int64_t matrix = task / slabs / groups;
    const int64_t origin = Nest<1>::Cursor(layout.matrices, matrix)[0] + first * layout.strides.row;
    const int64_t last_panel = std::min(panels.per_matrix, (group + 1) * kTaskPanels);
    for (int64_t panel = group * kTaskPanels; panel < last_panel; ++panel) {
      const int64_t column = panel * panels.width;
      std::byte* place = panels.data + (matrix * panels.per_matrix + panel) * panels.panel_bytes +
                         first / kr * panels.step_bytes;
      Nest<1>::Cursor segment(layout.segments, 0);
      for (int64_t s = 0; s < segments; ++s, segment.advance(), place += panels.segment_bytes) {
        visit(origin + segment[0] + column * layout.strides.column, place,
              std::min(kTaskDepth, layout.depth - first), std::min(panels.width, layout.columns - column));
      }
    }
  });
}

// Gathers each of a step's `kr` rows into a plane, so that interleaving and converting are one long run each.
void pack_steps(const BlockConverter& converter, int kr, const std::byte* from, BlockStrides strides,
                int64_t depth, int64_t columns, std::byte* to, int64_t width) {
  constexpr int64_t kBytes = 8 << 10, kWholeRows = 16;  // for a transposition
  alignas(kAlignment) std::byte planes[kBytes], rows[kBytes];
  const int64_t size = converter.from_width(), most = round_down(kBytes / (width * size), kWholeRows);
  const CopyBlock copy = converter.gather();
  for (int64_t first = 0; first < depth; first += most, to += most * width * converter.to_width()) {
    const int64_t count = std::min(most, depth - first), plane = divide_up(count, kr) * width;
    const std::byte* source = from + first * strides.row * size;
    int64_t pitch = strides.row;
    if (strides.column != 1) {
      copy(source, strides, rows, {width, 1}, count, columns);
      source = rows;
      pitch = width;
    }
    if (columns < width || count % kr != 0) std::memset(planes, 0, kr * plane * size);
    for (int k = 0; k < kr; ++k)
      copy(source + k * pitch * size, {kr * pitch, 1}, planes + k * plane * size, {width, 1},
           divide_up(count - k, kr), columns);
    copy(planes, {1, plane}, converter.converts() ? rows : to, {kr, 1}, plane, kr);
    if (converter.converts()) converter(rows, {0, 1}, to, {0, 1}, 1, kr * plane);
  }
}

void unpack(Panels panels, const MatrixLayout& layout, const GemmTypes& types, std::byte* to, DType dtype) {
  if (types.rule) {
    const std::byte* adjusted = panels.data;
    panels.buffer = allocate_host(panels.bytes());
    panels.data = static_cast<std::byte*>(std::memcpy(panels.buffer->data, adjusted, panels.bytes()));
    types.rule->undo(panels);
  }
  const BlockConverter convert(types.packed, dtype, types.isa);
  const int64_t kr = types.kr, down = layout.strides.row;
  const auto unpack_block = [&](int64_t first, const std::byte* place, int64_t depth, int64_t columns) {
    for (int64_t k = 0; k < std::min(kr, depth); ++k) {
      convert(place + k * convert.from_width(), {panels.width * kr, kr},
              to + (first + k * down) * convert.to_width(), {down * kr, layout.strides.column},
              divide_up(depth - k, kr), columns);
    }
  };
  ThreadPool caller_alone(1);
  for_each_block(layout, panels, types.kr, caller_alone, unpack_block);
}

// Each axis as extent and stride.
std::vector<Shape> axes_of(const MatrixLayout& layout) {
  std::vector<Shape> axes{{layout.depth, layout.strides.row}, {layout.columns, layout.strides.column}};
  for (const Nest<1>* nest : {&layout.matrices, &layout.segments}) {
    for (int i = 0; i < nest->rank; ++i) axes.push_back({nest->axes[i].extent, nest->axes[i].strides[0]});
  }
  return axes;
}

// Whether the axes visit each of `count` consecutive elements once.
bool covers(const std::vector<Shape>& axes, int64_t count) {
  int64_t visited = 1;
  for (const Shape& axis : axes) visited *= axis[0];
  int64_t reach = 1;
  for (size_t round = 0; round < axes.size(); ++round) {
    for (const Shape& axis : axes) {
      if (axis[0] > 1 && std::abs(axis[1]) == reach) reach *= axis[0];
    }
  }
  return visited == count && reach == count;
}

}  // namespace

Panels::Panels(const MatrixLayout& layout, const GemmTypes& types, int64_t width)
    : loop(types.packed_loop),
      width(width),
      per_matrix(divide_up(layout.columns, width)),
      count(layout.matrices.size() * per_matrix),
      step_bytes(width * types.kr * size_of(types.packed)),
      segment_bytes(types.steps(layout.depth) * step_bytes),
      panel_bytes(layout.segments.size() * segment_bytes) {}

void pack_block(const BlockConverter& converter, int kr, const std::byte* from, BlockStrides strides,
                int64_t depth, int64_t columns, std::byte* to, int64_t width) {
  if (kr > 1) return pack_steps(converter, kr, from, strides, depth, columns, to, width);
  if (columns < width) std::memset(to, 0, depth * width * converter.to_width());
  converter(from, strides, to, {width, 1}, depth, columns);
}

void pack(const std::byte* from, DType dtype, const MatrixLayout& layout, const GemmTypes& types,
          const Panels& panels, ThreadPool& pool) {
  const BlockConverter converter(dtype, types.packed, types.isa);
  for_each_block(layout, panels, types.kr, pool,
                 [&](int64_t offset, std::byte* place, int64_t depth, int64_t columns) {
                   pack_block(converter, types.kr, from + offset * converter.from_width(), layout.strides,
                              depth, columns, place, panels.width);
                 });
}

std::optional<Argument> static_view(ir::Value value, int outer_axes) {
  if (!value.storage().constant || !value.offset().is_static()) return {};
  Argument view{value.dtype()};
  for (int axis = 0; axis < value.rank(); ++axis) {
    const ir::Dim extent = value.shape()[axis], stride = value.strides()[axis];
    const bool repeats = axis < outer_axes && (stride.is(0) || extent.is(1));
    if (!repeats && (!extent.is_static() || !stride.is_static())) return {};
    view.shape.push_back(repeats ? 1 : extent.hint());
    view.strides.push_back(repeats ? 0 : stride.hint());
  }
  return view;
}

std::shared_ptr<const Panels> pack_constant(ir::Value value, const MatrixLayout& layout,
                                            const GemmTypes& types, int64_t width, ThreadPool& pool) {
  const ir::Constant& constant = *value.storage().constant;
  const DType dtype = value.dtype();
  const int64_t offset = value.offset().hint() * size_of(dtype);
  const std::vector<Shape> axes = axes_of(layout);
  const std::string name =
      cat("panels of ", width, " ", types.packed, " in steps of ", types.kr, types.rule ? ", adjusted," : "",
          " from ", dtype, " at ", offset, axes, layout.matrices.rank);
  return constant.derived<Panels>(name, [&] {
    auto panels = std::make_shared<Panels>(layout, types, width);
    panels->buffer = allocate_weights(panels->bytes());
    panels->data = panels->buffer->data;
    const Tensor source = constant.tensor();
    pack(source.data + offset, dtype, layout, types, *panels, pool);
    if (types.rule) types.rule->adjust(*panels, pool);

    const bool is_lossless = dtype == source.dtype && (dtype == types.packed || types.packed == DType::Int16);
    if (is_lossless && source.bytes() >= kSmallestReleased && covers(axes, source.size())) {
      constant.release([panels, layout, types, dtype, offset, shape = source.shape] {
        Tensor restored = Tensor::empty(dtype, shape);
        unpack(*panels, layout, types, restored.data + offset, dtype);
        return restored;
      });
    }
    return panels;
  });
}

}  // namespace sardonyx::cpu
