// What a compiled program consists of, and the running of one tile of it.
#pragma once

#include <vector>

#include "targets/cpu/elementwise/isa/chain.h"
#include "targets/cpu/elementwise/isa/convert.h"
#include "targets/cpu/elementwise/isa/elementwise.h"
#include "targets/cpu/elementwise/isa/look_up.h"
#include "targets/cpu/elementwise/isa/move.h"
#include "targets/cpu/elementwise/program.h"

namespace sardonyx::cpu {

// A step makes one tile from earlier ones. Widening and rounding are steps too, unless a chain does them.
struct Step {
  static constexpr int kMaxArguments = 1 + Chain::kMaxLinks;
  enum class Kind : uint8_t { Load, Accumulator, Constant, Convert, Apply, Chain, LookUp };
  Kind kind;
  int shift;  // the base-2 logarithm of the bytes in an element of its tile
  int arity = 0;
  int arguments[kMaxArguments] = {};  // earlier steps; for Load, an operand
  int offset = 0;                     // of its register
  ConvertLoop convert = nullptr;
  CastMode mode;
  TileLoop apply = nullptr;
  Chain chain{};
  ChainLoop run_chain = nullptr;
  std::vector<uint8_t> table;
  alignas(8) std::byte constant[8] = {};
};

struct CompiledProgram::Code {
  // An instruction takes at most two steps to compute, one to round and one to widen.
  static constexpr int kMaxSteps = 4 * ir::kMaxInstructions;
  // The registers are on the stack, and leave part of L1 to the operands.
  static constexpr int kRegisterBytes = 28 << 10;

  std::vector<Step> steps;  // the last one is the result
  int64_t capacity;         // the elements in a register
  int64_t min_columns;
  int64_t cost;  // per element, in additions or so
  int accumulator_shift;
  const CopyBlock* copy_block;
  LookUpLoops tables;
};

// Part of a launch. Arrays are numbered as in ProgramRunner::Arrays, and all offsets and strides are in
// elements.
struct Tile {
  const int64_t* offsets;
  const int64_t* row_strides;
  const int64_t* column_strides;
  int64_t rows;
  int64_t columns;
  const std::byte* accumulators = nullptr;
  int64_t leading = 0;
};

// One that is larger than the code's capacity is cut up.
void run_tile(const CompiledProgram::Code& code, std::byte* output, std::span<const Argument> operands,
              const Tile& tile);

// One axis of the output and the operands.
ProgramRunner::Arrays::Axis axis_of(const Launch& launch, size_t axis);

}  // namespace sardonyx::cpu
