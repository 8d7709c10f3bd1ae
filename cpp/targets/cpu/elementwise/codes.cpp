#include "targets/cpu/elementwise/codes.h"

#include <algorithm>
#include <cmath>

#include "ir/epilogue.h"
#include "ir/zero_points.h"

namespace sardonyx::cpu {
namespace {

bool is_small_whole(double number) { return std::abs(number) <= 256 && number == std::trunc(number); }

}  // namespace

bool is_moderate(double number) { return std::abs(number) <= 0x1p40; }

const ir::Instruction* ProgramWalk::peek(ScalarOp op) const {
  const int reader = ir::only_reader(program_, value_);
  if (reader < 0 || program_[reader].op != op) return nullptr;
  const bool is_ordered = op == ScalarOp::Subtract || op == ScalarOp::Divide;
  return is_ordered && program_[reader].arguments[0] != value_ ? nullptr : &program_[reader];
}

const ir::Instruction* ProgramWalk::peek_argument(ScalarOp op) const {
  const ir::Instruction* next = peek(op);
  return next ? &ir::other_argument(program_, *next, value_) : nullptr;
}

bool ProgramWalk::step(ScalarOp op) {
  if (!peek(op)) return false;
  value_ = ir::only_reader(program_, value_);
  return true;
}

std::optional<double> ProgramWalk::number(ScalarOp op) {
  const ir::Instruction* other = peek_argument(op);
  if (!other || other->op != ScalarOp::Constant || std::isnan(other->constant.real())) return {};
  step(op);
  return other->constant.real();
}

std::optional<Quantizer> match_quantizer(ProgramWalk& walk) {
  if (walk.dtype() != DType::Float32) return {};
  const double floor = walk.number(ScalarOp::Maximum).value_or(-INFINITY);
  const double ceiling = walk.number(ScalarOp::Minimum).value_or(INFINITY);
  const double divisor = walk.number(ScalarOp::Divide).value_or(1);
  if (divisor <= 0 || !is_moderate(divisor) || !is_moderate(1 / divisor) || floor > ceiling) return {};
  if (!walk.step(ScalarOp::Round)) return {};
  const double zero = walk.number(ScalarOp::Add).value_or(0);
  const double least = walk.number(ScalarOp::Maximum).value_or(NAN) - zero;
  const double most = walk.number(ScalarOp::Minimum).value_or(NAN) - zero;
  if (!is_small_whole(zero) || !is_small_whole(least) || !is_small_whole(most) || least > most) return {};
  double moved = 0;  // as an integer
  while (!ir::is_byte_code(walk.dtype())) {
    if (!walk.step(ScalarOp::Cast)) return {};
    if (walk.dtype() == DType::Int32) moved += walk.number(ScalarOp::Add).value_or(0);
    if (walk.dtype() != DType::Int32 && !ir::is_byte_code(walk.dtype())) return {};
  }
  const int lowest = walk.dtype() == DType::Int8 ? INT8_MIN : 0;
  if (least + zero + moved < lowest || most + zero + moved > lowest + UINT8_MAX) return {};
  // Quantizing keeps the order of numbers, so the bounds that come before it can join the codes' own.
  const auto by = static_cast<float>(divisor);
  const auto bound = [&](double x) {
    return static_cast<int>(std::clamp<double>(std::nearbyint(static_cast<float>(x) / by), least, most));
  };
  return Quantizer{
      by, 1 / by, bound(floor), bound(ceiling), static_cast<int>(zero + moved), static_cast<int>(moved)};
}

std::optional<Dequantizer> match_dequantizer(ProgramWalk& walk) {
  const ir::Program& program = walk.program();
  const ir::Instruction& cast = program[walk.value()];
  if (cast.op != ScalarOp::Cast || cast.dtype != DType::Float32 ||
      !ir::is_byte_code(program[cast.arguments[0]].dtype))
    return {};
  const auto zero = static_cast<float>(walk.number(ScalarOp::Subtract).value_or(0));
  const auto scale = static_cast<float>(walk.number(ScalarOp::Multiply).value_or(1));
  return scale != 0 ? std::optional(Dequantizer{zero, scale}) : std::nullopt;
}

}  // namespace sardonyx::cpu
