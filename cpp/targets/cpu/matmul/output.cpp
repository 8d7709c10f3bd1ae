#include "targets/cpu/matmul/output.h"

#include <cmath>
#include <limits>

namespace sardonyx::cpu {
namespace {

bool is_leaf(const ir::Instruction& instruction) { return instruction.op <= ScalarOp::Accumulator; }
int argument_count(const ir::Instruction& instruction) {
  return is_leaf(instruction) ? 0 : arity(instruction.op);
}

// The one instruction that reads `value`, once, or -1.
int only_reader(const ir::Program& program, int value) {
  int reader = -1;
  for (int i = value + 1; i < std::ssize(program); ++i) {
    for (int a = 0; a < argument_count(program[i]); ++a) {
      if (program[i].arguments[a] != value) continue;
      if (reader >= 0) return -1;
      reader = i;
    }
  }
  return reader;
}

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

// The program in which instruction `value` is the accumulator, or its rounding, less what that leaves unread.
ir::Program program_after(ir::Program program, int value, const std::optional<ir::Instruction>& rounding) {
  if (rounding) program[value] = *rounding;
  program[rounding ? rounding->arguments[0] : value] = {ScalarOp::Accumulator, DType::Float32};
  std::vector<bool> read(program.size());
  read.back() = true;
  for (size_t i = program.size(); i-- > 0;) {
    for (int a = 0; read[i] && a < argument_count(program[i]); ++a) read[program[i].arguments[a]] = true;
  }
  ir::Program kept;
  std::vector<int> renamed(program.size());
  for (size_t i = 0; i < program.size(); ++i) {
    if (!read[i]) continue;
    for (int a = 0; a < argument_count(program[i]); ++a)
      program[i].arguments[a] = renamed[program[i].arguments[a]];
    renamed[i] = static_cast<int>(kept.size());
    kept.push_back(program[i]);
  }
  return kept;
}

}  // namespace

ProgramSplit::ProgramSplit(const ir::Program& program, const ir::Values& operands, DType accumulator)
    : rest(program) {
  int value = -1, accumulators = 0;
  for (int i = 0; i < std::ssize(program); ++i) {
    if (program[i].op != ScalarOp::Accumulator) continue;
    value = i;
    ++accumulators;
  }
  if (accumulator != DType::Float32 || accumulators != 1) return;

  finish.high = std::numeric_limits<float>::infinity();
  finish.low = -finish.high;
  // Rounding keeps the order of numbers, so a clamp after it can be done before.
  std::optional<ir::Instruction> rounding;
  for (int reader; (reader = only_reader(program, value)) >= 0; value = reader) {
    const ir::Instruction& step = program[reader];
    if (step.op == ScalarOp::Cast && !rounding &&
        (step.dtype == DType::BFloat16 || step.dtype == DType::Float16)) {
      rounding = step;
      continue;
    }
    if (argument_count(step) != 2) break;
    const ir::Instruction& other = program[step.arguments[step.arguments[0] == value ? 1 : 0]];
    if (step.op == ScalarOp::Add && other.op == ScalarOp::Load) {
      const ir::Value addend = operands[other.arguments[0]];
      const bool dense_rows = addend.strides().back().is(1) || addend.shape().back().is(1);
      if (!dense_rows || rounding || finish.clamps || finish.addend_count == Finish::kMaxAddends) break;
      addends[finish.addend_count++] = other.arguments[0];
    } else if (!add_bound(step, other, finish)) {
      break;
    }
  }
  rest =
      value + 1 == std::ssize(program) && !rounding ? ir::Program{} : program_after(program, value, rounding);
}

SplitEpilogue::SplitEpilogue(const ir::Node& node, DType accumulator, Isa isa)
    : split(node.program, node.operands, accumulator) {
  if (!split.rest.empty()) rest.emplace(split.rest, accumulator, isa);
  if (split.finish.addend_count > 0) whole.emplace(node.program, accumulator, isa);
}

Output::Output(const SplitEpilogue& epilogue, const Launch& launch)
    : data_(launch.outputs[0].data),
      width_(size_of(launch.outputs[0].dtype)),
      pitch_(launch.outputs[0].shape.back() * width_),
      finish_(epilogue.split.finish) {
  const std::optional<CompiledProgram>* program = &epilogue.rest;
  for (int i = 0; i < finish_.addend_count; ++i) {
    const Argument& addend = launch.operands[epilogue.split.addends[i]];
    const Nest<1> rows = nest_of(addend.shape, addend.strides, 0, addend.shape.size() - 1);
    if (rows.rank > 1) {
      finish_ = {};
      program = &epilogue.whole;
      break;
    }
    finish_.addends[i] = {reinterpret_cast<const float*>(addend.data),
                          rows.rank ? rows.axes[0].strides[0] : 0};
  }
  if (*program) rest_.emplace(**program, launch);
}

}  // namespace sardonyx::cpu
