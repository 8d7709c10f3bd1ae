// Map and Copy.
#include "targets/cuda/primitives/map.h"

#include <algorithm>

#include "ir/epilogue.h"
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

bool is_aligned_and_dense(const Argument& argument) {
  return is_dense(argument) && reinterpret_cast<uintptr_t>(argument.data) % kWidestAccess == 0;
}

// Whether every use of the accumulator is a cast to `dtype`.
bool starts_with_cast(const ir::Program& program, DType dtype) {
  if (program.back().op == ScalarOp::Accumulator) return false;
  for (const ir::Instruction& step : program) {
    for (int i = 0; i < arity(step.op); ++i) {
      const bool reads_accumulator = program[step.arguments[i]].op == ScalarOp::Accumulator;
      if (reads_accumulator && (step.op != ScalarOp::Cast || step.dtype != dtype)) return false;
    }
  }
  return true;
}

// The operand that `step` gives, if all of its elements are numbers of the narrow dtype; or -1.
int narrow_operand(const ir::Node& node, const ir::Instruction& step, DType narrow) {
  const ir::Instruction& load = step.op == ScalarOp::Cast ? node.program[step.arguments[0]] : step;
  if (load.op != ScalarOp::Load) return -1;
  if (load.dtype == narrow) return load.arguments[0];
  const ir::Storage& storage = node.operands[load.arguments[0]].storage();
  if (const ir::Node* map = storage.producer; map && map->as<ir::Map>() && !storage.has_several_writers) {
    const ir::Instruction& last = map->program.back();
    return last.op == ScalarOp::Cast && map->program[last.arguments[0]].dtype == narrow &&
                   is_float(last.dtype)
               ? load.arguments[0]
               : -1;
  }
  const auto& constant = storage.constant;
  if (!constant || constant->dtype() != DType::Float32 || load.dtype != DType::Float32) return -1;
  const auto is_narrow = [&](double x) { return convert(Number::of(x), narrow).real() == x; };
  const Tensor elements = constant->tensor();
  return std::ranges::all_of(elements.elements<float>(), is_narrow) ? load.arguments[0] : -1;
}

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
  const int64_t count = element_count(to.shape);
  if (count > 0 && is_dense(from) && is_dense(to))
    return dispatch.copy_bytes(to.data, from.data, count * size_of(to.dtype));
  enqueue_map(dispatch, moving(to.dtype), {from, to});
}

Argument densely(Dispatch& dispatch, const Argument& argument) {
  if (is_aligned_and_dense(argument)) return argument;
  Argument dense = dispatch.scratch(argument.dtype, argument.shape);
  enqueue_copy(dispatch, argument, dense);
  return dense;
}

SeparateEpilogue::SeparateEpilogue(const ir::Node& node, DType narrow, bool accumulates) {
  ir::Program source =
      node.program.empty() ? ir::Program{{ScalarOp::Accumulator, node.outputs[0].dtype()}} : node.program;
  const int sums = accumulates && size_of(narrow) == 2 ? find_accumulator(source) : -1;
  if (const int sum = sums < 0 ? -1 : only_reader(source, sums);
      sum >= 0 && source[sum].op == ScalarOp::Add) {
    ir::Program rest = program_after(source, sum);
    if (starts_with_cast(rest, narrow))
      bias_ = narrow_operand(node, other_argument(source, source[sum], sums), narrow);
    if (starts_with_bias()) source = std::move(rest);
  }
  dtype_ = starts_with_cast(source, narrow) ? narrow : compute_type(narrow);
  is_copy_ = node.outputs[0].dtype() == dtype_ &&
             source.size() == (dtype_ == compute_type(narrow) ? 1U : 2U) &&
             source[0].op == ScalarOp::Accumulator;

  // The intermediate becomes the last operand.
  ir::Program program;
  const int accumulator = append_widened(program, static_cast<int>(node.operands.size()), dtype_);
  std::vector<int> moved;
  for (ir::Instruction step : source) {
    if (step.op == ScalarOp::Accumulator) {
      moved.push_back(accumulator);
      continue;
    }
    for (int i = 0; i < arity(step.op); ++i) step.arguments[i] = moved[step.arguments[i]];
    moved.push_back(static_cast<int>(program.size()));
    program.push_back(step);
  }
  expression_ = &expression_of(program);
}

bool SeparateEpilogue::writes_result(const Launch& launch) const {
  return is_copy_ && is_aligned_and_dense(launch.outputs[0]);
}

Argument SeparateEpilogue::intermediate(const Launch& launch, Dispatch& dispatch) const {
  Argument tensor =
      writes_result(launch) ? launch.outputs[0] : dispatch.scratch(dtype_, launch.outputs[0].shape);
  if (starts_with_bias()) {
    const Argument& bias = launch.operands[bias_];
    ir::Program rounding{{ScalarOp::Load, bias.dtype}};
    if (bias.dtype != dtype_) rounding.push_back({ScalarOp::Cast, dtype_, {0}});
    enqueue_map(dispatch, expression_of(rounding), {bias, tensor});
  }
  return tensor;
}

void SeparateEpilogue::finish(const Launch& launch, Dispatch& dispatch, const Argument& intermediate) const {
  if (writes_result(launch)) return;
  std::vector<Argument> tensors = launch.operands;
  tensors.insert(tensors.end(), {intermediate, launch.outputs[0]});
  enqueue_map(dispatch, *expression_, std::move(tensors));
}

}  // namespace sardonyx::cuda
