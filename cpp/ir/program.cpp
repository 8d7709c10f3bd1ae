#include "ir/program.h"

#include <charconv>

#include "core/error.h"

namespace sardonyx::ir {
namespace {

std::string exact_text(Number number) {
  if (!is_float(number.dtype)) return std::to_string(number.bits);
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, number.real()).ptr};
}

}  // namespace

std::string to_text(const Program& program) {
  std::string text;
  for (size_t i = 0; i < program.size(); ++i) {
    const Instruction& step = program[i];
    text += cat(i ? "; " : "", "t", i, ":", step.dtype, " = ", name_of(step.op));
    if (step.op == ScalarOp::Load) text += cat(" ", step.arguments[0]);
    if (step.op == ScalarOp::Constant) text += cat(" ", exact_text(step.constant));
    for (int k = 0; k < arity(step.op); ++k) text += cat(" t", step.arguments[k]);
    if (step.is_own_rounding) text += " own";
    if (!step.mode.saturate) text += " unsaturated";
    if (step.mode.round != RoundMode::Up) text += step.mode.round == RoundMode::Down ? " down" : " nearest";
  }
  return text;
}

}  // namespace sardonyx::ir
