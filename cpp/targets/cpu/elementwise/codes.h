// Finds quantizing and dequantizing by constants among a program's instructions.
#pragma once

#include <optional>

#include "ir/program.h"
#include "targets/cpu/elementwise/isa/chain.h"

namespace sardonyx::cpu {

// So small that a few products of such numbers cannot overflow.
bool is_moderate(double number);

// Follows a value through the instructions that alone read it.
class ProgramWalk {
 public:
  ProgramWalk(const ir::Program& program, int value) : program_(program), value_(value) {}

  const ir::Program& program() const { return program_; }
  int value() const { return value_; }
  DType dtype() const { return value_ < 0 ? DType::Undefined : program_[value_].dtype; }
  // The other argument, if the next step is `op`.
  const ir::Instruction* peek_argument(ScalarOp op) const;

  // Each of these moves on if it finds its step.
  bool step(ScalarOp op);
  std::optional<double> number(ScalarOp op);

 private:
  const ir::Instruction* peek(ScalarOp op) const;

  const ir::Program& program_;
  int value_;
};

// From a float32 through any clamps to a byte, perhaps of the other sign in the end.
std::optional<Quantizer> match_quantizer(ProgramWalk& walk);
// From the Cast of a byte to float32, through its zero point and scale.
std::optional<Dequantizer> match_dequantizer(ProgramWalk& walk);

}  // namespace sardonyx::cpu
