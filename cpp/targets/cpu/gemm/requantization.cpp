#include "targets/cpu/gemm/requantization.h"

#include <cmath>

#include "ir/epilogue.h"
#include "ir/zero_points.h"
#include "targets/cpu/elementwise/codes.h"
#include "targets/cpu/gemm/packing.h"

namespace sardonyx::cpu {
namespace {

constexpr double kLargestSum = 0x1p31, kLargestCode = 1024;
constexpr double kLargestQuotient = 0.99 * 0x1p31;
constexpr int64_t kMostLanes = kAlignment / sizeof(float);

// The value of `step` in each column, if that is a constant. Otherwise none.
std::vector<double> column_constants(const ir::Node& node, const ir::Instruction& step) {
  const int64_t columns = node.outputs[0].dim(-1).hint();
  if (step.op == ScalarOp::Constant) return std::vector<double>(columns, step.constant.real());
  if (step.op != ScalarOp::Load) return {};
  const ir::Value row = node.operands[step.arguments[0]];
  const std::optional<Argument> view = static_view(row, row.rank() - 1);
  if (!view || element_count(view->shape) != columns) return {};
  const Tensor tensor = row.storage().constant->tensor();
  std::vector<double> found(columns);
  for (int64_t i = 0; i < columns; ++i) {
    const int64_t offset = row.offset().hint() + i * view->strides.back();
    found[i] = load_number(row.dtype(), tensor.data + offset * size_of(row.dtype())).real();
  }
  return found;
}

// The constant of each column, if the next step is `op` with such an argument.
std::vector<double> take_columns(const ir::Node& node, ProgramWalk& walk, ScalarOp op) {
  const ir::Instruction* other = walk.peek_argument(op);
  const std::vector<double> found = other ? column_constants(node, *other) : std::vector<double>();
  if (!found.empty()) walk.step(op);
  return found;
}

const ir::Instruction* take_argument(ProgramWalk& walk, ScalarOp op) {
  const ir::Instruction* other = walk.peek_argument(op);
  walk.step(op);
  return other;
}

ir::Program rest_of(const ProgramWalk& walk) {
  return walk.value() + 1 == std::ssize(walk.program())
             ? ir::Program()
             : ir::program_after(walk.program(), walk.value(), walk.dtype());
}

// For a float32 of at most `largest`.
bool take_quantizer(ProgramWalk& walk, double largest, Quantizer& how) {
  how = match_quantizer(walk).value_or(Quantizer{});
  return how.divisor > 0 && largest / how.divisor <= kLargestQuotient;
}

// The operand whose codes `addend` dequantizes, or -1.
int match_residual(const ir::Node& node, const ir::Instruction* addend, RequantizedBlock& how) {
  const ir::Instruction* cast = addend;
  while (arity(cast->op) == 2) cast = &node.program[cast->arguments[0]];
  ProgramWalk walk(node.program, static_cast<int>(cast - node.program.data()));
  const std::optional<Dequantizer> found = match_dequantizer(walk);
  if (!found || &node.program[walk.value()] != addend || !is_moderate(found->scale) ||
      !(std::abs(found->zero_point) <= 256))
    return -1;
  const ir::Instruction& codes = node.program[cast->arguments[0]];
  if (codes.op != ScalarOp::Load) return -1;
  how.residual_sign = codes.dtype == DType::Int8 ? 0x80 : 0;
  how.of_residual = {found->zero_point + static_cast<float>(how.residual_sign), found->scale};
  return node.operands[codes.arguments[0]].strides().back().is(1) ? codes.arguments[0] : -1;
}

// The share of the weights' zero points: a number for each row, perhaps times a constant for each column.
bool match_row_sums(const ir::Node& node, const ir::Instruction* step, Requantization& found) {
  std::vector<double> factors(found.offsets.size(), 1);
  if (step->op == ScalarOp::Multiply) {
    factors = column_constants(node, node.program[step->arguments[1]]);
    step = &node.program[step->arguments[0]];
  }
  if (step->op != ScalarOp::Load || factors.empty()) return false;
  for (const double factor : factors) found.zero_points.push_back(static_cast<int64_t>(factor));
  found.row_sums = step->arguments[0];
  return node.operands[found.row_sums].strides().back().is(0);
}

// Extends it, if its codes are dequantized, added to a residual and quantized again.
void match_addition(const ir::Node& node, ProgramWalk& walk, Requantization& found) {
  RequantizedBlock how = found.numbers;
  const std::optional<Dequantizer> own = walk.step(ScalarOp::Cast) ? match_dequantizer(walk) : std::nullopt;
  if (!own || own->zero_point != static_cast<float>(how.first.zero_point)) return;
  how.own_scale = own->scale;
  const ir::Instruction* addend = take_argument(walk, ScalarOp::Add);
  const int residual = addend ? match_residual(node, addend, how) : -1;
  const double largest = kLargestCode * (std::abs(how.own_scale) + std::abs(how.of_residual.scale));
  if (residual < 0 || !is_moderate(how.own_scale) || !take_quantizer(walk, largest, how.second)) return;
  found.numbers = how;
  found.residual = residual;
  found.rest = rest_of(walk);
}

}  // namespace

std::optional<Requantization> Requantization::match(const ir::Node& node) {
  ProgramWalk walk(node.program, ir::find_accumulator(node.program));
  const ir::Value output = node.outputs[0];
  if (walk.dtype() != DType::Int32 || !output.dim(-1).is_static()) return {};
  const int64_t columns = output.dim(-1).hint();
  Requantization found;
  found.offsets.resize(columns);
  const auto match_offsets = [&](ScalarOp op) {
    const std::vector<double> terms = take_columns(node, walk, op);
    for (size_t i = 0; i < terms.size(); ++i)
      found.offsets[i] += static_cast<int64_t>(op == ScalarOp::Add ? terms[i] : -terms[i]);
  };
  match_offsets(ScalarOp::Subtract);
  const ir::Instruction* share = take_argument(walk, ScalarOp::Subtract);
  if (share && !match_row_sums(node, share, found)) return {};
  match_offsets(ScalarOp::Add);
  if (!walk.step(ScalarOp::Cast) || walk.dtype() != DType::Float32) return {};
  const std::vector<double> scales = take_columns(node, walk, ScalarOp::Multiply);
  const std::vector<double> biases = take_columns(node, walk, ScalarOp::Add);
  if (!std::ranges::all_of(scales, is_moderate) || !std::ranges::all_of(biases, is_moderate)) return {};
  found.scales.assign(scales.begin(), scales.end());
  found.biases.assign(biases.begin(), biases.end());
  found.offsets.resize(columns + kMostLanes);
  found.zero_points.resize(columns + kMostLanes);
  found.scales.resize(columns + kMostLanes, 1);
  found.biases.resize(columns + kMostLanes);

  double largest = 0;
  for (int64_t i = 0; i < columns; ++i)
    largest = std::max(largest, kLargestSum * std::abs(found.scales[i]) + std::abs(found.biases[i]));
  if (!take_quantizer(walk, largest, found.numbers.first)) return {};
  found.rest = rest_of(walk);
  match_addition(node, walk, found);
  return found;
}

}  // namespace sardonyx::cpu
