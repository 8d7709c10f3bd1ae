#include "targets/cpu/gemm/requantization.h"

#include <cmath>

#include "ir/epilogue.h"
#include "ir/zero_points.h"
#include "targets/cpu/gemm/packing.h"

namespace sardonyx::cpu {
namespace {

constexpr double kLargestParameter = 0x1p40;
constexpr double kLargestSum = 0x1p31, kLargestCode = 1024;
constexpr double kLargestQuotient = 0.99 * 0x1p31;
constexpr int64_t kMostLanes = kAlignment / sizeof(float);

bool is_moderate(double number) { return std::abs(number) <= kLargestParameter; }
bool is_small_whole(double number) { return std::abs(number) <= 256 && number == std::trunc(number); }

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

// Follows a value through the instructions that alone read it.
class EpilogueWalk {
 public:
  explicit EpilogueWalk(const ir::Node& node)
      : node_(node), program_(node.program), value_(ir::find_accumulator(program_)) {}

  DType dtype() const { return value_ < 0 ? DType::Undefined : program_[value_].dtype; }
  ir::Program rest() const {
    return value_ + 1 == std::ssize(program_) ? ir::Program() : ir::program_after(program_, value_, dtype());
  }

  // Each of these moves on if it finds its step.
  bool unary(ScalarOp op) {
    if (!peek(op)) return false;
    advance();
    return true;
  }
  std::optional<DType> cast() { return unary(ScalarOp::Cast) ? std::optional(dtype()) : std::nullopt; }

  // The other argument, if the next step is `op`.
  const ir::Instruction* argument(ScalarOp op) {
    const ir::Instruction* other = peek_argument(op);
    if (other) advance();
    return other;
  }

  std::optional<double> number(ScalarOp op) {
    const ir::Instruction* other = peek_argument(op);
    if (!other || other->op != ScalarOp::Constant || std::isnan(other->constant.real())) return {};
    advance();
    return other->constant.real();
  }

  std::vector<double> numbers(ScalarOp op) {
    const ir::Instruction* other = peek_argument(op);
    const std::vector<double> found = other ? column_constants(node_, *other) : std::vector<double>();
    if (!found.empty()) advance();
    return found;
  }

 private:
  const ir::Instruction* peek(ScalarOp op) const {
    const int reader = ir::only_reader(program_, value_);
    if (reader < 0 || program_[reader].op != op) return nullptr;
    const bool is_ordered = op == ScalarOp::Subtract || op == ScalarOp::Divide;
    return is_ordered && program_[reader].arguments[0] != value_ ? nullptr : &program_[reader];
  }
  const ir::Instruction* peek_argument(ScalarOp op) const {
    const ir::Instruction* step = peek(op);
    return step ? &ir::other_argument(program_, *step, value_) : nullptr;
  }
  void advance() { value_ = ir::only_reader(program_, value_); }

  const ir::Node& node_;
  const ir::Program& program_;
  int value_;
};

// From a float32 of at most `largest` through any clamps to a byte, perhaps of the other sign in the end.
// Gives its zero point.
std::optional<double> match_quantizer(EpilogueWalk& walk, double largest, Quantizer& how) {
  const double floor = walk.number(ScalarOp::Maximum).value_or(-INFINITY);
  const double ceiling = walk.number(ScalarOp::Minimum).value_or(INFINITY);
  const double divisor = walk.number(ScalarOp::Divide).value_or(1);
  if (divisor <= 0 || !is_moderate(divisor) || !is_moderate(1 / divisor) || floor > ceiling) return {};
  if (largest / divisor > kLargestQuotient || !walk.unary(ScalarOp::Round)) return {};
  double zero = walk.number(ScalarOp::Add).value_or(0);
  const double least = walk.number(ScalarOp::Maximum).value_or(NAN) - zero;
  const double most = walk.number(ScalarOp::Minimum).value_or(NAN) - zero;
  if (!is_small_whole(zero) || !is_small_whole(least) || !is_small_whole(most) || least > most) return {};
  while (!ir::is_byte_code(walk.dtype())) {
    const std::optional<DType> dtype = walk.cast();
    if (dtype == DType::Int32) {
      zero += walk.number(ScalarOp::Add).value_or(0);
      continue;
    }
    const int lowest = dtype == DType::Int8 ? INT8_MIN : 0;
    if (!dtype || !ir::is_byte_code(*dtype) || least + zero < lowest || most + zero > lowest + UINT8_MAX)
      return {};
  }
  // Quantizing keeps the order of numbers, so the bounds that come before it can join the codes' own.
  const auto by = static_cast<float>(divisor);
  const auto bound = [&](double x) {
    return static_cast<int>(std::clamp<double>(std::nearbyint(static_cast<float>(x) / by), least, most));
  };
  how = {by, 1 / by, bound(floor), bound(ceiling), static_cast<uint8_t>(static_cast<int>(zero))};
  return zero;
}

// (Cast(bytes) - zero point) * scale, backwards. Gives the operand, or -1.
int match_residual(const ir::Node& node, const ir::Instruction* step, RequantizedBlock& how) {
  const auto peel = [&](ScalarOp op, float& number) {
    if (step->op != op || node.program[step->arguments[1]].op != ScalarOp::Constant) return;
    number = static_cast<float>(node.program[step->arguments[1]].constant.real());
    step = &node.program[step->arguments[0]];
  };
  peel(ScalarOp::Multiply, how.residual_scale);
  peel(ScalarOp::Subtract, how.residual_zero_point);
  if (step->op != ScalarOp::Cast || !is_moderate(how.residual_scale) ||
      !is_small_whole(how.residual_zero_point))
    return -1;
  const ir::Instruction& codes = node.program[step->arguments[0]];
  if (codes.op != ScalarOp::Load || !ir::is_byte_code(codes.dtype)) return -1;
  how.residual_sign = codes.dtype == DType::Int8 ? 0x80 : 0;
  how.residual_zero_point += static_cast<float>(how.residual_sign);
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
void match_addition(const ir::Node& node, EpilogueWalk& walk, double zero, Requantization& found) {
  RequantizedBlock how = found.numbers;
  if (walk.cast() != DType::Float32 || walk.number(ScalarOp::Subtract).value_or(0) != zero) return;
  how.own_scale = static_cast<float>(walk.number(ScalarOp::Multiply).value_or(1));
  const ir::Instruction* addend = walk.argument(ScalarOp::Add);
  const int residual = addend ? match_residual(node, addend, how) : -1;
  const double largest = kLargestCode * (std::abs(how.own_scale) + std::abs(how.residual_scale));
  if (residual < 0 || !is_moderate(how.own_scale) || !match_quantizer(walk, largest, how.second)) return;
  found.numbers = how;
  found.residual = residual;
  found.rest = walk.rest();
}

}  // namespace

std::optional<Requantization> Requantization::match(const ir::Node& node) {
  EpilogueWalk walk(node);
  const ir::Value output = node.outputs[0];
  if (walk.dtype() != DType::Int32 || !output.dim(-1).is_static()) return {};
  const int64_t columns = output.dim(-1).hint();
  Requantization found;
  found.offsets.resize(columns);
  const auto match_offsets = [&](ScalarOp op) {
    const std::vector<double> terms = walk.numbers(op);
    for (size_t i = 0; i < terms.size(); ++i)
      found.offsets[i] += static_cast<int64_t>(op == ScalarOp::Add ? terms[i] : -terms[i]);
  };
  match_offsets(ScalarOp::Subtract);
  const ir::Instruction* share = walk.argument(ScalarOp::Subtract);
  if (share && !match_row_sums(node, share, found)) return {};
  match_offsets(ScalarOp::Add);
  if (walk.cast() != DType::Float32) return {};
  const std::vector<double> scales = walk.numbers(ScalarOp::Multiply);
  const std::vector<double> biases = walk.numbers(ScalarOp::Add);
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
  const std::optional<double> zero = match_quantizer(walk, largest, found.numbers.first);
  if (!zero) return {};
  found.rest = walk.rest();
  match_addition(node, walk, *zero, found);
  return found;
}

}  // namespace sardonyx::cpu
