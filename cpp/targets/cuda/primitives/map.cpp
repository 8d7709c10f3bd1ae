// Map and Copy.
#include "targets/cuda/primitives/map.h"

#include <algorithm>

#include "ir/primitives.h"

namespace sardonyx::cuda {
namespace {

// Both sides of a tile must be about this full for it to beat plain strided reads.
constexpr int64_t kWorthTiling = kTransposeTile / 2;
// A row this long that ends in part of a pack is worth a second launch for that part.
constexpr int64_t kWorthSplitting = 1 << 16;

// Takes the first operand that is dense along an outer axis only. False if there is none.
bool enqueue_transpose(Dispatch& dispatch, const Expression& expression, const Walk& walk) {
  const Shape& shape = walk.shape();
  const int last = static_cast<int>(shape.size()) - 1;
  for (size_t operand = 0; operand + 1 < walk.tensors().size() && shape[last] >= kWorthTiling; ++operand) {
    const Argument& staged = walk.tensors()[operand];
    const int axis =
        static_cast<int>(std::find(staged.strides.begin(), staged.strides.end(), 1) - staged.strides.begin());
    if (staged.is_index || std::abs(staged.strides[last]) <= 1 || axis >= last || shape[axis] < kWorthTiling)
      continue;

    std::vector<int> order = axes_between(0, last + 1);
    std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end() - 1);
    std::vector<Argument> tensors;
    for (const Argument& tensor : walk.tensors()) tensors.push_back(permuted(tensor, order));
    Walk out(tensors);
    out.force(operand, Access::Staged);
    const int64_t rows = shape[axis], columns = shape[last];
    const int64_t row_tiles = divide_up(rows, kTransposeTile),
                  column_tiles = divide_up(columns, kTransposeTile);
    Part kernel("Transpose");
    kernel.field(Walk({tensors[operand]}).bound(moving(staged.dtype), dispatch.index_type()))
        .field(out.bound(expression, dispatch.index_type()))
        .words({rows, columns})
        .extent(row_tiles)
        .extent(column_tiles);
    dispatch.launch("map.cu", kernel, element_count(shape) / (rows * columns) * row_tiles * column_tiles);
    return true;
  }
  return false;
}

// In the result's memory order, so that neighbouring threads write neighbouring elements.
Walk in_memory_order(std::vector<Argument> tensors) {
  const Shape strides = tensors.back().strides;
  std::vector<int> order = axes_between(0, static_cast<int>(strides.size()));
  const auto is_outer = [&](int a, int b) { return std::abs(strides[a]) > std::abs(strides[b]); };
  if (!std::is_sorted(order.begin(), order.end(), is_outer)) {
    std::sort(order.begin(), order.end(), is_outer);
    for (Argument& tensor : tensors) tensor = permuted(tensor, order);
  }
  return Walk(std::move(tensors));
}

class MapKernel final : public Kernel {
 public:
  explicit MapKernel(const ir::Node& node) {
    const ir::Program& program = node.program;
    const bool copies =
        program.size() == 1 && program[0].op == ScalarOp::Load && program[0].arguments[0] == 0;
    expression_ = copies && node.operands[0].storage().kind != ir::Storage::Kind::Index
                      ? &moving(program[0].dtype)
                      : &expression_of(program);
  }

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    std::vector<Argument> tensors = launch.operands;
    tensors.push_back(launch.outputs[0]);
    enqueue_map(dispatch, *expression_, std::move(tensors));
  }

 private:
  const Expression* expression_;
};

class CopyKernel final : public Kernel {
 public:
  explicit CopyKernel(const ir::Node&) {}

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    for (size_t i = 0; i < launch.inputs.size(); ++i)
      enqueue_copy(dispatch, launch.inputs[i], launch.outputs[i]);
  }
};

const Registration map(typeid(ir::Map), make_kernel<MapKernel>);
const Registration copy(typeid(ir::Copy), make_kernel<CopyKernel>);

}  // namespace

void enqueue_map(Dispatch& dispatch, const Expression& expression, std::vector<Argument> tensors) {
  const int64_t count = element_count(tensors.back().shape);
  if (count == 0) return;
  const Walk walk = in_memory_order(std::move(tensors));
  if (enqueue_transpose(dispatch, expression, walk)) return;
  const int64_t tail = count % walk.full_lanes();
  if (walk.shape().size() == 1 && count > kWorthSplitting && tail != 0) {
    for (const auto& [start, size] : {std::pair{int64_t{0}, count - tail}, {count - tail, tail}}) {
      std::vector<Argument> pieces;
      for (const Argument& tensor : walk.tensors()) pieces.push_back(narrowed(tensor, 0, start, size));
      enqueue_map(dispatch, expression, std::move(pieces));
    }
    return;
  }
  const int lanes = walk.lanes();
  dispatch.launch_threads("map.cu",
                          Part("Map").field(walk.bound(expression, dispatch.index_type(), lanes)).word(count),
                          count / lanes);
}

void enqueue_copy(Dispatch& dispatch, const Argument& from, const Argument& to) {
  enqueue_map(dispatch, moving(to.dtype), {from, to});
}

Argument densely(Dispatch& dispatch, const Argument& argument, DType dtype) {
  if (dtype == DType::Undefined) dtype = argument.dtype;
  if (dtype == argument.dtype && is_aligned_and_dense(argument)) return argument;
  Argument dense = dispatch.scratch(dtype, argument.shape);
  enqueue_map(dispatch,
              dtype == argument.dtype
                  ? moving(dtype)
                  : expression_of({{ScalarOp::Load, argument.dtype}, {ScalarOp::Cast, dtype, {0}}}),
              {argument, dense});
  return dense;
}

}  // namespace sardonyx::cuda
