// Runs a compiled program on one tile, and cuts an epilogue's block into such tiles.
#include <cstring>

#include "targets/cpu/elementwise/program_code.h"

namespace sardonyx::cpu {
namespace {

// Broadcasts stay small: a view without a pitch has one row, and one that repeats has one column. A step
// whose arguments are all like that does only that much work. Rows shorter than a vector are instead laid
// end to end, so that the loops see one long row.
class TileRunner {
 public:
  TileRunner(const CompiledProgram::Code& code, std::byte* output, std::span<const Argument> operands,
             const Tile& tile)
      : code_(code),
        output_(output),
        operands_(operands),
        tile_(tile),
        flat_(tile.columns < code.min_columns),
        tiny_(tile.rows * tile.columns < code.min_columns),
        rows_(flat_ ? 1 : tile.rows),
        columns_(flat_ ? std::max(tile.rows * tile.columns, code.min_columns) : tile.columns) {}

  void run() {
    const Step& last = code_.steps.back();
    std::byte* const output = output_ + (tile_.offsets[0] << last.shift);
    const BlockStrides strides{tile_.row_strides[0], tile_.column_strides[0]};
    TileView* view = views_;
    for (const Step& step : code_.steps) {
      if (step.arity == 0) {
        *view++ = leaf(step);
        continue;
      }
      TileView arguments[Step::kMaxArguments];
      bool repeats = true, has_rows = false, reads_output = false;
      for (int i = 0; i < step.arity; ++i) {
        arguments[i] = views_[step.arguments[i]];
        repeats &= arguments[i].repeats;
        has_rows |= arguments[i].pitch != 0;
        reads_output |= arguments[i].data == output;
      }
      if (&step == &last && !repeats && (has_rows || rows_ == 1) && is_in_place(strides) &&
          !(reads_output && columns_ % (code_.min_columns << std::max(2 - step.shift, 0)) != 0)) {
        return compute(step, arguments, output, strides.row << step.shift, rows_, columns_);
      }
      const int64_t columns = repeats ? code_.min_columns : columns_;
      const int64_t pitch = has_rows ? columns << step.shift : 0;
      compute(step, arguments, registers_ + step.offset, pitch, has_rows ? rows_ : 1, columns);
      *view++ = {registers_ + step.offset, pitch, repeats};
    }

    const TileView result = view[-1];
    if (result.data == output) return;
    const int64_t row_stride = flat_ && !result.repeats ? tile_.columns : result.pitch >> last.shift;
    code_.copy_block[last.shift](result.data, {row_stride, result.repeats ? 0 : 1}, output, strides,
                                 tile_.rows, tile_.columns);
  }

 private:
  // Whether the loops can work on memory with these strides as it lies.
  bool is_in_place(BlockStrides strides) const {
    if (!flat_) return strides.column == 1;
    return !tiny_ && (strides.column == 1 || tile_.columns == 1) && strides.row == tile_.columns;
  }

  TileView leaf(const Step& step) {
    if (step.kind == Step::Kind::Constant) return {step.constant, 0, true};
    const bool is_load = step.kind == Step::Kind::Load;
    const int array = 1 + step.arguments[0];
    BlockStrides strides = is_load ? BlockStrides{tile_.row_strides[array], tile_.column_strides[array]}
                                   : BlockStrides{tile_.leading, 1};
    if (tile_.rows == 1) strides.row = 0;
    if (tile_.columns == 1) strides.column = 0;
    const bool repeats = strides.column == 0 && (!flat_ || strides.row == 0);
    const Argument* operand = is_load ? &operands_[step.arguments[0]] : nullptr;
    const bool is_index = operand && operand->is_index;
    const std::byte* data = nullptr;
    if (!is_index) {
      data = operand ? operand->data + (tile_.offsets[array] << step.shift) : tile_.accumulators;
      if (repeats || is_in_place(strides)) return {data, flat_ ? 0 : strides.row << step.shift, repeats};
    }

    std::byte* const target = registers_ + step.offset;
    const int64_t rows = strides.row == 0 && (!flat_ || repeats) ? 1 : tile_.rows;
    const int64_t columns = repeats ? 1 : tile_.columns;
    if (tiny_) std::memset(target, 0, code_.min_columns << step.shift);
    if (is_index) {
      auto* next = reinterpret_cast<int64_t*>(target);
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t first = operand->first + tile_.offsets[array] + row * strides.row;
        for (int64_t column = 0; column < columns; ++column) *next++ = first + column * strides.column;
      }
    } else {
      code_.copy_block[step.shift](data, strides, target, {columns, 1}, rows, columns);
    }
    return {target, flat_ || rows == 1 ? 0 : columns << step.shift, repeats};
  }

  void compute(const Step& step, const TileView* arguments, std::byte* result, int64_t pitch, int64_t rows,
               int64_t columns) const {
    bool gapless = rows > 1 && pitch == columns << step.shift;
    for (int i = 0; gapless && i < step.arity; ++i) {
      gapless =
          arguments[i].pitch == (arguments[i].repeats ? 0 : columns << code_.steps[step.arguments[i]].shift);
    }
    if (gapless) {
      columns *= rows;
      rows = 1;
    }
    if (step.kind == Step::Kind::Apply) return step.apply(arguments, result, pitch, rows, columns);
    if (step.kind == Step::Kind::Chain)
      return step.run_chain(step.chain, arguments, result, pitch, rows, columns);
    const TileView source = arguments[0];
    if (step.kind == Step::Kind::LookUp) {
      return code_.tables.look_up(step.table.data(), reinterpret_cast<const uint8_t*>(source.data),
                                  source.pitch, reinterpret_cast<uint8_t*>(result), pitch, rows,
                                  source.repeats ? 1 : columns);
    }
    for (int64_t row = 0; row < rows; ++row) {
      step.convert(source.data + row * source.pitch, result + row * pitch, source.repeats ? 1 : columns,
                   step.mode);
    }
  }

  const CompiledProgram::Code& code_;
  std::byte* output_;
  std::span<const Argument> operands_;
  const Tile& tile_;
  const bool flat_;
  const bool tiny_;  // less than one vector in all, so it is padded
  const int64_t rows_;
  const int64_t columns_;
  TileView views_[CompiledProgram::Code::kMaxSteps];
  alignas(kAlignment) std::byte registers_[CompiledProgram::Code::kRegisterBytes];
};

}  // namespace

void run_tile(const CompiledProgram::Code& code, std::byte* output, std::span<const Argument> operands,
              const Tile& tile) {
  if (tile.rows * tile.columns <= code.capacity) return TileRunner(code, output, operands, tile).run();
  int64_t offsets[1 + ir::kMaxOperands];
  Tile part = tile;
  part.offsets = offsets;
  const int64_t fitting = std::max<int64_t>(code.capacity / tile.columns, 1);
  const int64_t most_rows = fitting > Chain::kBlock ? round_down(fitting, Chain::kBlock) : fitting;
  for (int64_t row = 0; row < tile.rows; row += most_rows) {
    for (int64_t column = 0; column < tile.columns; column += code.capacity) {
      part.rows = std::min(most_rows, tile.rows - row);
      part.columns = std::min(code.capacity, tile.columns - column);
      if (tile.accumulators)
        part.accumulators = tile.accumulators + ((row * tile.leading + column) << code.accumulator_shift);
      for (size_t i = 0; i <= operands.size(); ++i)
        offsets[i] = tile.offsets[i] + row * tile.row_strides[i] + column * tile.column_strides[i];
      run_tile(code, output, operands, part);
    }
  }
}

void CompiledProgram::run_in_place(void* data, int64_t pitch, int64_t rows, int64_t columns) const {
  auto* const bytes = static_cast<std::byte*>(data);
  const int64_t start = 0, one = 1;
  run_tile(*code_, bytes, {}, {&start, &pitch, &one, rows, columns, bytes, pitch});
}

ProgramRunner::Arrays::Axis axis_of(const Launch& launch, size_t axis) {
  ProgramRunner::Arrays::Axis result{launch.outputs[0].shape[axis], {launch.outputs[0].strides[axis]}};
  for (size_t i = 0; i < launch.operands.size(); ++i)
    result.strides[1 + i] = launch.operands[i].strides[axis];
  return result;
}

ProgramRunner::ProgramRunner(const CompiledProgram& program, const Launch& launch)
    : code_(program.code()), launch_(launch) {
  const size_t rank = launch.outputs[0].shape.size();
  if (rank == 0) return;
  for (size_t axis = 0; axis + 1 < rank; ++axis) outer_.push(axis_of(launch, axis));
  rows_ = outer_.take_last();
  columns_ = axis_of(launch, rank - 1);
}

void ProgramRunner::store(const void* accumulators, int64_t leading, int64_t row, int64_t rows,
                          int64_t column, int64_t columns) const {
  if (rows <= 0 || columns <= 0) return;
  const int64_t plane = outer_.rank == 0 ? 0 : row / rows_.extent;
  Arrays::Cursor cursor(outer_, plane);
  int64_t offsets[1 + ir::kMaxOperands];
  Tile tile{offsets, rows_.strides, columns_.strides, 0, columns, static_cast<const std::byte*>(accumulators),
            leading};
  for (row -= plane * rows_.extent; rows > 0; rows -= tile.rows, row = 0, cursor.advance()) {
    tile.rows = std::min(rows, rows_.extent - row);
    for (size_t i = 0; i <= launch_.operands.size(); ++i)
      offsets[i] = cursor.offsets()[i] + row * rows_.strides[i] + column * columns_.strides[i];
    run_tile(code_, launch_.outputs[0].data, launch_.operands, tile);
    tile.accumulators += (tile.rows * leading) << code_.accumulator_shift;
  }
}

void ProgramRunner::store_flat(const void* accumulators, int64_t first, int64_t count) const {
  const int64_t width = columns_.extent;
  const auto* source = static_cast<const std::byte*>(accumulators);
  while (count > 0) {
    const int64_t column = first % width;
    const int64_t columns = std::min(count, width - column);
    const int64_t rows = column == 0 ? count / columns : 1;
    store(source, width, first / width, rows, column, columns);
    source += (rows * columns) << code_.accumulator_shift;
    first += rows * columns;
    count -= rows * columns;
  }
}

}  // namespace sardonyx::cpu
