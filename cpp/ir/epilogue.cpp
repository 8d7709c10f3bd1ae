#include "ir/epilogue.h"

#include <algorithm>

namespace sardonyx::ir {

int find_accumulator(const Program& program) {
  const auto found = std::ranges::find(program, ScalarOp::Accumulator, &Instruction::op);
  const bool once = std::ranges::count(program, ScalarOp::Accumulator, &Instruction::op) == 1;
  return once ? static_cast<int>(found - program.begin()) : -1;
}

int only_reader(const Program& program, int value) {
  int reader = -1;
  for (int i = value + 1; i < std::ssize(program); ++i) {
    for (int a = 0; a < arity(program[i].op); ++a) {
      if (program[i].arguments[a] != value) continue;
      if (reader >= 0) return -1;
      reader = i;
    }
  }
  return reader;
}

const Instruction& other_argument(const Program& program, const Instruction& step, int value) {
  return program[step.arguments[step.arguments[0] == value ? 1 : 0]];
}

Program program_after(Program program, int value, DType dtype) {
  program[value] = {ScalarOp::Accumulator, dtype};
  std::vector<bool> read(program.size());
  read.back() = true;
  for (size_t i = program.size(); i-- > 0;) {
    for (int a = 0; read[i] && a < arity(program[i].op); ++a) read[program[i].arguments[a]] = true;
  }
  Program kept;
  std::vector<int> renamed(program.size());
  for (size_t i = 0; i < program.size(); ++i) {
    if (!read[i]) continue;
    for (int a = 0; a < arity(program[i].op); ++a) program[i].arguments[a] = renamed[program[i].arguments[a]];
    renamed[i] = static_cast<int>(kept.size());
    kept.push_back(program[i]);
  }
  return kept;
}

}  // namespace sardonyx::ir
