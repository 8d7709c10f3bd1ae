// Runs an ir::Program over tiles that fit in L1: the body of a Map, and every other kernel's epilogue.
#pragma once

#include <memory>

#include "targets/cpu/kernel.h"
#include "targets/cpu/nest.h"

namespace sardonyx::cpu {

// A node's program as a list of vector loops. A kernel makes one when it is compiled.
class CompiledProgram {
 public:
  // `accumulator` is the dtype of the tiles that the kernel will hand in. An empty program stores them.
  CompiledProgram(const ir::Program& program, DType accumulator, Isa isa, bool makes_tables = true);

  // For a program without operands, whose result is as wide as its accumulator.
  void run_in_place(void* data, int64_t pitch, int64_t rows, int64_t columns) const;

  struct Code;
  const Code& code() const { return *code_; }

 private:
  std::shared_ptr<const Code> code_;
};

// A compiled program with one launch's operands and outputs[0]. It
// needs no scratch memory, and may be used by many threads at once.
class ProgramRunner {
 public:
  ProgramRunner(const CompiledProgram& program, const Launch& launch);

  // Sees the output as [everything else, last axis], and computes and stores `rows` x `columns` of it, from
  // (row, column). The accumulator of (row + i, column + j) is accumulators[i * leading + j]. The tile may
  // have any size; a call costs some tens of nanoseconds, so a thousand elements or more are best. If the
  // output has the accumulators' dtype, they may lie in the very elements that are to be stored.
  void store(const void* accumulators, int64_t leading, int64_t row, int64_t rows, int64_t column,
             int64_t columns) const;
  // The same for `count` consecutive elements of the output in row-major order.
  void store_flat(const void* accumulators, int64_t first, int64_t count) const;

  // The output, then the operands.
  using Arrays = Nest<1 + ir::kMaxOperands>;

 private:
  const CompiledProgram::Code& code_;
  const Launch& launch_;
  Arrays outer_;
  Arrays::Axis rows_;
  Arrays::Axis columns_;
};

}  // namespace sardonyx::cpu
