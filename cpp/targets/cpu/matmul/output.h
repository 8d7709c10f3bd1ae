// Divides an epilogue between the registers, which take bias, residual and clamp, and the program runner.
#pragma once

#include <optional>

#include "targets/cpu/isa/rounding.h"
#include "targets/cpu/matmul/factors.h"
#include "targets/cpu/program.h"

namespace sardonyx::cpu {

// The start of a program that a Finish can do, and the program that is left.
struct ProgramSplit {
  ProgramSplit(const ir::Program& program, const ir::Values& operands, DType accumulator);

  Finish finish;                          // without addresses
  int addends[Finish::kMaxAddends] = {};  // among the operands
  ir::Program rest;                       // empty if nothing is left
};

// A program that rounds its accumulator to a 16-bit float, and then perhaps adds a residual and clamps.
struct RoundedEnding {
  static std::optional<RoundedEnding> match(const ir::Program& program, const ir::Values& operands, Isa isa);

  RoundingLoop loop;
  int residual = -1;  // among the operands
  Finish bounds;
};

// Made when a kernel is compiled.
struct SplitEpilogue {
  SplitEpilogue(const ir::Node& node, DType accumulator, Isa isa);

  ProgramSplit split;
  std::optional<RoundedEnding> rounded;  // a quicker way to do the rest
  std::optional<CompiledProgram> rest;
  std::optional<CompiledProgram> whole;  // for a launch whose addends do not lie in even rows
};

// One launch's output, seen as [everything else, last axis]. Its rows are dense and evenly spaced.
class Output {
 public:
  Output(const SplitEpilogue& epilogue, const Launch& launch);

  // Whether finished sums are the result, to be written at place(). If not, they go through store().
  bool is_direct() const { return !rest_ && !round_; }
  int64_t pitch() const { return pitch_; }  // in bytes
  std::byte* place(int64_t row, int64_t column) const { return data_ + row * pitch_ + column * width_; }

  Finish finish_at(int64_t row, int64_t column) const {
    Finish finish = finish_;
    for (int i = 0; i < finish.addend_count; ++i)
      finish.addends[i].data += row * finish.addends[i].pitch + column;
    return finish;
  }

  Footprint footprint_at(int64_t row, int64_t column) const {
    Footprint footprint = footprint_;
    for (int i = 0; i < footprint.count; ++i) {
      Footprint::Array& array = footprint.arrays[i];
      array.data += row * array.pitch + column * array.width;
    }
    return footprint;
  }

  void store(const void* sums, int64_t leading, int64_t row, int64_t rows, int64_t column,
             int64_t columns) const;

 private:
  std::byte* data_;
  int64_t width_;
  int64_t pitch_;
  Finish finish_;
  Footprint footprint_;
  std::optional<Epilogue> rest_;
  void (*round_)(const RoundedBlock&) = nullptr;
  RoundedBlock rounded_{};
};

}  // namespace sardonyx::cpu
