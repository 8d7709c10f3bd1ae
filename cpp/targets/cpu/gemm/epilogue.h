// What becomes of a product's sums. Bias, residual and clamp are applied to a tile in registers; a
// requantization is one pass over a block; the rest is a program.
#pragma once

#include <optional>

#include "targets/cpu/elementwise/program.h"
#include "targets/cpu/gemm/microkernel.h"
#include "targets/cpu/gemm/requantization.h"

namespace sardonyx::cpu {

// The start of a program that a TileEpilogue can do, and the program that is left.
struct ProgramSplit {
  ProgramSplit() = default;
  ProgramSplit(const ir::Program& program, const ir::Values& operands, DType accumulator);

  TileEpilogue epilogue;                        // without addresses
  int addends[TileEpilogue::kMaxAddends] = {};  // among the operands
  ir::Program rest;                             // empty if nothing is left
};

// Made when a kernel is compiled.
struct CompiledEpilogue {
  CompiledEpilogue(const ir::Node& node, DType accumulator, Isa isa);

  int sum_bytes;
  ProgramSplit split;
  std::optional<Requantization> requantized;  // a quicker way to do the rest
  const RequantizeLoops* requantize;
  std::optional<CompiledProgram> rest, after_requantizing;
  std::optional<CompiledProgram> whole;  // for sums that no TileEpilogue has met
};

// One command's output, seen as [everything else, last axis]. Its rows are dense and evenly spaced.
class Epilogue {
 public:
  // Without `in_registers`, all sums go through store().
  Epilogue(const CompiledEpilogue& compiled, const Launch& launch, bool in_registers = true);
  void take_addresses();           // in each run
  const int64_t* order = nullptr;  // without `in_registers`: if set, where each row belongs

  // Whether finished tiles are the result, so that store() has nothing to do.
  bool is_direct() const { return !rest_ && !requantized_; }
  bool reads_rows() const { return footprint_.count > 1; }  // such as a residual's
  const char* describe() const { return requantized_ ? ", requantized" : ""; }

  // Where a block's sums belong: in the output if they are the result, or else in the buffer. With a `step`,
  // its rows lie so far apart in the output.
  struct Sums {
    std::byte* data;
    int64_t pitch;  // in bytes
    int64_t step = 1;
    float* floats() const { return reinterpret_cast<float*>(data); }
  };
  Sums sums_at(int64_t row, int64_t column, void* buffer, int64_t leading, int64_t step = 1) const {
    return is_direct() ? Sums{place(row, column), step * pitch_, step}
                       : Sums{static_cast<std::byte*>(buffer), leading * sum_bytes_, step};
  }

  TileEpilogue tile_epilogue(int64_t row, int64_t column, int64_t step = 1) const {
    TileEpilogue epilogue = in_registers_;
    for (int i = 0; i < epilogue.addend_count; ++i) {
      epilogue.addends[i].data += row * epilogue.addends[i].pitch + column;
      epilogue.addends[i].pitch *= step;
    }
    return epilogue;
  }

  Footprint footprint_at(int64_t row, int64_t column) const {
    Footprint footprint = footprint_;
    for (int i = 0; i < footprint.count; ++i) {
      Footprint::Array& array = footprint.arrays[i];
      array.data += row * array.pitch + column * array.width;
    }
    return footprint;
  }

  // Brings a block of the footprint to L2, for results that no microkernel stores.
  void prefetch(int64_t row, int64_t rows, int64_t column, int64_t columns) const;

  // Does what is left after the tiles' part.
  void store(const Sums& sums, int64_t row, int64_t rows, int64_t column, int64_t columns) const;

 private:
  std::byte* place(int64_t row, int64_t column) const {
    return output_.data + row * pitch_ + column * width_;
  }

  void run_program(const Sums& from, int64_t width, int64_t row, int64_t rows, int64_t column,
                   int64_t columns) const;

  const CompiledEpilogue& compiled_;
  const Launch& launch_;
  const Argument& output_;
  int64_t width_;
  int64_t pitch_;
  int64_t sum_bytes_;
  TileEpilogue in_registers_;
  Footprint footprint_;
  const Argument* fetched_[Footprint::kMaxArrays];
  const Requantization* requantized_ = nullptr;
  int64_t row_sum_pitch_ = 0, residual_pitch_ = 0;  // of its operands
  std::optional<ProgramRunner> rest_;               // on the sums, or on the codes if they are requantized
};

}  // namespace sardonyx::cpu
