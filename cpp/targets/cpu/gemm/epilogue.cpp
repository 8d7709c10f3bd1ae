#include "targets/cpu/gemm/epilogue.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "ir/epilogue.h"
#include "targets/cpu/elementwise/copy.h"

namespace sardonyx::cpu {
namespace {

// Codes wait in L1 for the program that follows.
constexpr int64_t kCodesAtOnce = kRowMultiple << 9;

// Makes `epilogue` do the step too, if that is a Minimum or a Maximum with a constant.
bool add_bound(const ir::Instruction& step, const ir::Instruction& other, TileEpilogue& epilogue) {
  if ((step.op != ScalarOp::Maximum && step.op != ScalarOp::Minimum) || other.op != ScalarOp::Constant)
    return false;
  const auto bound = static_cast<float>(other.constant.real());
  if (std::isnan(bound)) return false;
  // A TileEpilogue takes the maximum first, so a later lower bound must lift the upper one too.
  if (step.op == ScalarOp::Maximum) epilogue.low = std::max(epilogue.low, bound);
  epilogue.high =
      step.op == ScalarOp::Maximum ? std::max(epilogue.high, bound) : std::min(epilogue.high, bound);
  epilogue.clamps = true;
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
      if (rounding || epilogue.clamps || epilogue.addend_count == TileEpilogue::kMaxAddends) break;
      addends[epilogue.addend_count++] = other.arguments[0];
    } else if (!add_bound(step, other, epilogue)) {
      break;
    }
  }
  if (rounding) rest[value] = *rounding;
  if (!rounding && value + 1 == std::ssize(program)) rest.clear();
  if (!rest.empty()) rest = program_after(rest, rounding ? rounding->arguments[0] : value);
}

CompiledEpilogue::CompiledEpilogue(const ir::Node& node, DType accumulator, Isa isa)
    : sum_bytes(size_of(accumulator)),
      split(node.program, node.operands, accumulator),
      requantized(Requantization::match(node)),
      requantize(&loops<RequantizeLoops>(isa)),
      whole(std::in_place, node.program, accumulator, isa) {
  if (requantized && !requantized->rest.empty())
    after_requantizing.emplace(requantized->rest, DType::UInt8, isa);
  if (split.rest.empty()) return;
  const bool is_whole = split.epilogue.addend_count == 0 && !split.epilogue.clamps;
  rest = is_whole ? whole : CompiledProgram(split.rest, accumulator, isa);
}

Epilogue::Epilogue(const CompiledEpilogue& compiled, const Launch& launch, bool in_registers)
    : compiled_(compiled),
      launch_(launch),
      output_(launch.outputs[0]),
      width_(size_of(output_.dtype)),
      pitch_(output_pitch(output_) * width_),
      sum_bytes_(compiled.sum_bytes),
      in_registers_(compiled.split.epilogue),
      footprint_{{{nullptr, pitch_, width_}}, 1},
      fetched_{&output_} {
  for (const Argument& operand : launch.operands) {
    if (operand.is_index || operand.strides.back() != 1 || footprint_.count == Footprint::kMaxArrays)
      continue;
    const int64_t pitch = row_pitch(operand).value_or(0), width = size_of(operand.dtype);
    if (pitch == 0) continue;
    fetched_[footprint_.count] = &operand;
    footprint_.arrays[footprint_.count++] = {nullptr, pitch * width, width};
  }
  for (int i = 0; i < in_registers_.addend_count; ++i) {
    const std::optional<int64_t> pitch = row_pitch(launch.operands[compiled.split.addends[i]]);
    in_registers &= pitch.has_value();
    in_registers_.addends[i].pitch = pitch.value_or(0);
  }
  if (!in_registers) {
    in_registers_ = {};
    rest_.emplace(*compiled.whole, launch);
    return;
  }
  const auto has_even_rows = [&](int operand, int64_t& pitch) {
    const std::optional<int64_t> found = operand < 0 ? 0 : row_pitch(launch.operands[operand]);
    pitch = found.value_or(0);
    return found.has_value();
  };
  if (const std::optional<Requantization>& how = compiled.requantized;
      how && has_even_rows(how->row_sums, row_sum_pitch_) && has_even_rows(how->residual, residual_pitch_)) {
    requantized_ = &*how;
    if (compiled.after_requantizing) rest_.emplace(*compiled.after_requantizing, launch);
  } else if (compiled.rest) {
    rest_.emplace(*compiled.rest, launch);
  }
}

void Epilogue::take_addresses() {
  for (int i = 0; i < footprint_.count; ++i) footprint_.arrays[i].data = fetched_[i]->data;
  for (int i = 0; i < in_registers_.addend_count; ++i)
    in_registers_.addends[i].data =
        reinterpret_cast<const float*>(launch_.operands[compiled_.split.addends[i]].data);
}

void Epilogue::prefetch(int64_t row, int64_t rows, int64_t column, int64_t columns) const {
  for (const auto& [data, pitch, width] : std::span(footprint_.arrays, footprint_.count)) {
    for (int64_t i = row; i < row + rows; ++i) {
      for (int64_t j = column * width; j < (column + columns) * width; j += kAlignment)
        __builtin_prefetch(data + i * pitch + j, 0, 2);
    }
  }
}

void Epilogue::run_program(const Sums& from, int64_t width, int64_t row, int64_t rows, int64_t column,
                           int64_t columns) const {
  for (int64_t i = 0, together = from.step == 1 && !order ? rows : 1; rest_ && i < rows; i += together)
    rest_->store(from.data + i * from.pitch, from.pitch >> shift_of(width),
                 order ? order[row + i] : row + i * from.step, together, column, columns);
}

void Epilogue::store(const Sums& sums, int64_t row, int64_t rows, int64_t column, int64_t columns) const {
  if (!requantized_) return run_program(sums, sum_bytes_, row, rows, column, columns);
  // Of the part that starts at (i, j).
  const auto requantize = [&](int64_t i, int64_t height, int64_t j, int64_t width, const Sums& to) {
    RequantizedBlock block = requantized_->block_at(column + j);
    block.sums = reinterpret_cast<const uint32_t*>(sums.data + i * sums.pitch) + j;
    block.sum_pitch = sums.pitch / int64_t{sizeof *block.sums};
    const int64_t first = row + i * sums.step;
    if (const int operand = requantized_->row_sums; operand >= 0)
      block.row_sums =
          reinterpret_cast<const uint32_t*>(launch_.operands[operand].data) + first * row_sum_pitch_;
    block.row_sum_pitch = row_sum_pitch_ * sums.step;
    if (const int operand = requantized_->residual; operand >= 0)
      block.residual = reinterpret_cast<const uint8_t*>(launch_.operands[operand].data) +
                       first * residual_pitch_ + column + j;
    block.residual_pitch = residual_pitch_ * sums.step;
    block.output = reinterpret_cast<uint8_t*>(to.data);
    block.output_pitch = to.pitch;
    block.rows = height;
    block.columns = width;
    compiled_.requantize->store(block);
  };
  if (!rest_) return requantize(0, rows, 0, columns, {place(row, column), pitch_ * sums.step});

  alignas(kAlignment) std::byte codes[kCodesAtOnce];
  for (int64_t j = 0, width = 0; j < columns; j += width) {
    width = std::min(columns - j, kCodesAtOnce / kRowMultiple);
    for (int64_t i = 0, height = 0; i < rows; i += height) {
      height = std::min(rows - i, round_down(kCodesAtOnce / width, kRowMultiple));
      requantize(i, height, j, width, {codes, width});
      run_program({codes, width, sums.step}, 1, row + i * sums.step, height, column + j, width);
    }
  }
}

}  // namespace sardonyx::cpu
