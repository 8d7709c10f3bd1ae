#include "targets/cpu/matmul/output.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "ir/epilogue.h"

namespace sardonyx::cpu {
namespace {

// Makes `finish` do the step too, if that is a Minimum or a Maximum with a constant.
bool add_bound(const ir::Instruction& step, const ir::Instruction& other, Finish& finish) {
  if ((step.op != ScalarOp::Maximum && step.op != ScalarOp::Minimum) || other.op != ScalarOp::Constant)
    return false;
  const auto bound = static_cast<float>(other.constant.real());
  if (std::isnan(bound)) return false;
  // A Finish takes the maximum first, so a later lower bound must lift the upper one too.
  if (step.op == ScalarOp::Maximum) finish.low = std::max(finish.low, bound);
  finish.high = step.op == ScalarOp::Maximum ? std::max(finish.high, bound) : std::min(finish.high, bound);
  finish.clamps = true;
  return true;
}

bool is_narrowing(const ir::Instruction& step) {
  return step.op == ScalarOp::Cast && (step.dtype == DType::BFloat16 || step.dtype == DType::Float16);
}

bool adds_dense_rows(const ir::Instruction& step, const ir::Instruction& other, const ir::Values& operands) {
  if (step.op != ScalarOp::Add || other.op != ScalarOp::Load) return false;
  const ir::Value addend = operands[other.arguments[0]];
  return addend.strides().back().is(1) || addend.shape().back().is(1);
}

// From one row to the next, if that is always the same.
std::optional<int64_t> row_pitch(const Argument& operand) {
  const Nest<1> rows = nest_of(operand.shape, operand.strides, 0, operand.shape.size() - 1);
  if (rows.rank > 1) return {};
  return rows.rank ? rows.axes[0].strides[0] : 0;
}

int64_t output_pitch(const Argument& output) {
  const std::optional<int64_t> pitch = row_pitch(output);
  ensure(pitch.has_value(), "the rows of a product of shape ", output.shape, " are not evenly spaced");
  return *pitch;
}

}  // namespace

ProgramSplit::ProgramSplit(const ir::Program& program, const ir::Values& operands, DType accumulator)
    : rest(program) {
  int value = find_accumulator(program);
  if (accumulator != DType::Float32 || value < 0) return;

  // Rounding keeps the order of numbers, so a clamp after it can be done before.
  std::optional<ir::Instruction> rounding;
  for (int reader; (reader = only_reader(program, value)) >= 0; value = reader) {
    const ir::Instruction& step = program[reader];
    if (is_narrowing(step) && !rounding) {
      rounding = step;
      continue;
    }
    if (arity(step.op) != 2) break;
    const ir::Instruction& other = other_argument(program, step, value);
    if (adds_dense_rows(step, other, operands)) {
      if (rounding || finish.clamps || finish.addend_count == Finish::kMaxAddends) break;
      addends[finish.addend_count++] = other.arguments[0];
    } else if (!add_bound(step, other, finish)) {
      break;
    }
  }
  if (rounding) rest[value] = *rounding;
  if (!rounding && value + 1 == std::ssize(program)) rest.clear();
  if (!rest.empty()) rest = program_after(rest, rounding ? rounding->arguments[0] : value);
}

std::optional<RoundedEnding> RoundedEnding::match(const ir::Program& program, const ir::Values& operands,
                                                  Isa isa) {
  int value = find_accumulator(program);
  if (value < 0 || program[value].dtype != DType::Float32) return {};
  value = only_reader(program, value);
  if (value < 0 || !is_narrowing(program[value])) return {};
  const auto& table = loops<RoundingLoops>(isa);
  RoundedEnding ending{program[value].dtype == DType::BFloat16 ? table.bfloat16 : table.float16};
  for (int reader; (reader = only_reader(program, value)) >= 0; value = reader) {
    const ir::Instruction& step = program[reader];
    if (arity(step.op) != 2) return {};
    const ir::Instruction& other = other_argument(program, step, value);
    if (ending.residual >= 0 ? !add_bound(step, other, ending.bounds)
                             : !adds_dense_rows(step, other, operands))
      return {};
    if (ending.residual < 0) ending.residual = other.arguments[0];
  }
  if (!ending.loop.store || value + 1 != std::ssize(program)) return {};
  return ending;
}

SplitEpilogue::SplitEpilogue(const ir::Node& node, DType accumulator, Isa isa)
    : split(node.program, node.operands, accumulator),
      rounded(RoundedEnding::match(split.rest, node.operands, isa)) {
  if (!split.rest.empty()) rest.emplace(split.rest, accumulator, isa);
  if (split.finish.addend_count > 0) whole.emplace(node.program, accumulator, isa);
}

Output::Output(const SplitEpilogue& epilogue, const Launch& launch)
    : data_(launch.outputs[0].data),
      width_(size_of(launch.outputs[0].dtype)),
      pitch_(output_pitch(launch.outputs[0]) * width_),
      finish_(epilogue.split.finish),
      footprint_{{{data_, pitch_, width_}}, 1} {
  for (const Argument& operand : launch.operands) {
    if (operand.is_index || operand.strides.back() != 1 || footprint_.count == Footprint::kMaxArrays)
      continue;
    const int64_t pitch = row_pitch(operand).value_or(0), width = size_of(operand.dtype);
    if (pitch != 0) footprint_.arrays[footprint_.count++] = {operand.data, pitch * width, width};
  }
  for (int i = 0; i < finish_.addend_count; ++i) {
    const Argument& addend = launch.operands[epilogue.split.addends[i]];
    const std::optional<int64_t> pitch = row_pitch(addend);
    if (!pitch) {
      finish_ = {};
      rest_.emplace(*epilogue.whole, launch);
      return;
    }
    finish_.addends[i] = {reinterpret_cast<const float*>(addend.data), *pitch};
  }
  if (const std::optional<RoundedEnding>& ending = epilogue.rounded) {
    const Argument* residual = ending->residual < 0 ? nullptr : &launch.operands[ending->residual];
    if (const std::optional<int64_t> pitch = residual ? row_pitch(*residual) : 0) {
      round_ = ending->loop.store;
      rounded_ = {.residual = residual ? reinterpret_cast<const uint16_t*>(residual->data) : nullptr,
                  .residual_pitch = *pitch,
                  .low = ending->bounds.low,
                  .high = ending->bounds.high,
                  .output_pitch = pitch_ / width_};
      return;
    }
  }
  if (epilogue.rest) rest_.emplace(*epilogue.rest, launch);
}

void Output::store(const void* sums, int64_t leading, int64_t row, int64_t rows, int64_t column,
                   int64_t columns) const {
  if (rest_) return rest_->store(sums, leading, row, rows, column, columns);
  if (!round_) return;
  RoundedBlock block = rounded_;
  block.sums = static_cast<const float*>(sums);
  block.sum_pitch = leading;
  if (block.residual) block.residual += row * block.residual_pitch + column;
  block.output = reinterpret_cast<uint16_t*>(place(row, column));
  block.rows = rows;
  block.columns = columns;
  round_(block);
}

}  // namespace sardonyx::cpu
