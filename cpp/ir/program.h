// A scalar expression: the body of a Map, or the epilogue of another primitive.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/number.h"

namespace sardonyx::ir {

struct Instruction {
  ScalarOp op;
  DType dtype;  // of the result, which is rounded to it
  // Earlier instructions, arity(op) of them. For Load, the first is an index into Node::operands.
  std::array<int, 3> arguments{};
  Number constant;  // for Constant
  CastMode mode;    // for Cast
  // A Cast by which an operator rounds its own float32 result, and so not one that the model asks for.
  bool is_own_rounding = false;
};

// The last instruction is the result. Accumulator stands for the element that the primitive computed.
using Program = std::vector<Instruction>;

// Fusion stops at these, so that kernels can keep their registers and cursors in fixed arrays.
constexpr int kMaxInstructions = 192;  // A quantized GELU has seven roundings of twenty each.
constexpr int kMaxOperands = 12;

std::string to_text(const Program& program);  // exact: equal texts mean equal programs

}  // namespace sardonyx::ir
