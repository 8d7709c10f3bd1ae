// Turns an ir::Program into steps, and gives them registers.
#include "core/error.h"
#include "targets/cpu/copy.h"
#include "targets/cpu/program_code.h"

namespace sardonyx::cpu {
namespace {

using enum ScalarOp;

// Larger tiles save no more overhead, and share out less evenly.
constexpr int64_t kMaxCapacity = 4096;
// The float32 lanes of the widest vector.
constexpr int64_t kCapacityUnit = 16;

int shift_of(DType dtype) { return cpu::shift_of(size_of(dtype)); }

// Whether the result in the compute type is always a value of the narrow type too.
bool is_exact(ScalarOp op) {
  return (op >= Minimum && op <= Xor) || (op >= Equal && op <= LessEqual) || op == Select;
}

int cost_of(ScalarOp op) {
  if ((op >= Exp && op <= Gelu) || (op >= Remainder && op <= Power) || op == Random) return 8;
  return op == Sqrt || op == Divide ? 3 : 1;
}

class Compiler {
 public:
  Compiler(const ir::Program& program, Isa isa, CompiledProgram::Code& code)
      : program_(program),
        convert_(loops<ConvertLoops>(isa)),
        functions_(loops<ElementwiseLoops>(isa)),
        code_(code),
        stored_(program.size(), -1),
        computed_(program.size(), -1) {}

  // The step that holds an instruction's result as a tensor would.
  int stored(int index) {
    if (stored_[index] >= 0) return stored_[index];
    const ir::Instruction& instruction = program_[index];
    const ConvertLoop narrow = convert_.narrow[static_cast<int>(instruction.dtype)];
    int step;
    if (instruction.op == Load || instruction.op == Accumulator) {
      step = add({.kind = instruction.op == Load ? Step::Kind::Load : Step::Kind::Accumulator,
                  .shift = shift_of(instruction.dtype),
                  .arguments = {instruction.arguments[0]}});
    } else if (instruction.op == Constant) {
      step = constant(instruction.constant, instruction.dtype);
    } else if (is_exact(instruction.op)) {
      step = converted(computed(index), narrow, instruction.dtype, {.saturate = false});
    } else {
      step = converted(unrounded(instruction), narrow, instruction.dtype,
                       instruction.op == Cast ? instruction.mode : CastMode{.saturate = false});
    }
    return stored_[index] = step;
  }

 private:
  // The step that holds the same in the compute type.
  int computed(int index) {
    if (computed_[index] >= 0) return computed_[index];
    const ir::Instruction& instruction = program_[index];
    const DType wide = compute_type(instruction.dtype);
    const bool is_logical_not = instruction.op == Not && instruction.dtype == DType::Bool;
    int step;
    if (instruction.op == Constant) {
      step = constant(instruction.constant, wide);
    } else if (stored_[index] < 0 && (is_exact(instruction.op) || is_logical_not)) {
      step = unrounded(instruction);
    } else {
      step = converted(stored(index), convert_.widen[static_cast<int>(instruction.dtype)], wide, {});
    }
    return computed_[index] = step;
  }

  int unrounded(const ir::Instruction& instruction) {
    const ScalarOp op = instruction.op;
    std::array<int, 3> arguments{};
    const ir::Instruction& last = program_[instruction.arguments[arity(op) - 1]];
    const DType type = compute_type(last.dtype);
    arguments[0] = computed(instruction.arguments[0]);
    if (op == Cast) {
      return converted(arguments[0], convert_.bridge(last.dtype, instruction.dtype),
                       compute_type(instruction.dtype), {});
    }
    if (op == Not && last.dtype == DType::Bool) {
      return apply(Xor, type, {arguments[0], constant({type, 1}, type)});
    }
    if (op >= Floor && op <= Truncate && !is_float(type)) return arguments[0];
    if (op == Power && last.op == Constant && (last.constant.real() == 2 || last.constant.real() == 3)) {
      const int square = apply(Multiply, type, {arguments[0], arguments[0]});
      return last.constant.real() == 2 ? square : apply(Multiply, type, {square, arguments[0]});
    }
    for (int i = 1; i < arity(op); ++i) arguments[i] = computed(instruction.arguments[i]);
    return apply(op, type, arguments);
  }

  int apply(ScalarOp op, DType type, std::array<int, 3> arguments) {
    const TileLoop loop = functions_.find(op, type);
    ensure(loop != nullptr, name_of(op), " is not defined on ", type);
    code_.cost += cost_of(op);
    return add({.kind = Step::Kind::Apply,
                .shift = shift_of(op >= Equal && op <= LessEqual ? DType::Int32 : type),
                .arity = arity(op),
                .arguments = {arguments[0], arguments[1], arguments[2]},
                .apply = loop});
  }

  int converted(int source, ConvertLoop loop, DType dtype, CastMode mode) {
    if (!loop) return source;
    ++code_.cost;
    return add({.kind = Step::Kind::Convert,
                .shift = shift_of(dtype),
                .arity = 1,
                .arguments = {source},
                .convert = loop,
                .mode = mode});
  }

  int constant(Number number, DType dtype) {
    Step step{.kind = Step::Kind::Constant, .shift = shift_of(dtype)};
    store_number({dtype == DType::String ? DType::UInt64 : dtype, number.bits}, step.constant);
    return add(step);
  }

  int add(const Step& step) {
    code_.steps.push_back(step);
    return static_cast<int>(code_.steps.size()) - 1;
  }

  const ir::Program& program_;
  const ConvertLoops& convert_;
  const ElementwiseLoops& functions_;
  CompiledProgram::Code& code_;
  std::vector<int> stored_;
  std::vector<int> computed_;
};

// A register is free again after its last reader, so no step writes one that it reads.
void allocate_registers(CompiledProgram::Code& code) {
  std::vector<Step>& steps = code.steps;
  std::vector<size_t> last_reader(steps.size(), steps.size());
  for (size_t i = 0; i < steps.size(); ++i) {
    for (int k = 0; k < steps[i].arity; ++k) last_reader[steps[i].arguments[k]] = i;
  }
  std::vector<size_t> holders;
  int shift = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (steps[i].kind == Step::Kind::Constant) continue;
    size_t free = 0;
    while (free < holders.size() && last_reader[holders[free]] >= i) ++free;
    holders.resize(std::max(holders.size(), free + 1));
    holders[free] = i;
    steps[i].offset = static_cast<int>(free);
    shift = std::max(shift, steps[i].shift);
  }
  const int64_t fitting = (code.kRegisterBytes / std::max<int64_t>(1, std::ssize(holders))) >> shift;
  code.capacity = std::min(kMaxCapacity, fitting / kCapacityUnit * kCapacityUnit);
  for (Step& step : steps) step.offset *= static_cast<int>(code.capacity << shift);
}

}  // namespace

CompiledProgram::CompiledProgram(const ir::Program& program, DType accumulator, Isa isa) {
  ensure(program.size() <= ir::kMaxInstructions, "a program has ", program.size(), " instructions");
  auto code = std::make_shared<Code>();
  code->min_columns = loops<ElementwiseLoops>(isa).min_columns;
  code->copy_block = loops<MoveLoops>(isa).copy_block;
  code->accumulator_shift = shift_of(accumulator);
  code->cost = 1;
  const ir::Program plain_store{{.op = Accumulator, .dtype = accumulator}};
  const ir::Program& source = program.empty() ? plain_store : program;
  code->steps.resize(Compiler(source, isa, *code).stored(static_cast<int>(source.size()) - 1) + 1);
  ensure(code->steps.size() <= Code::kMaxSteps, "a program takes ", code->steps.size(), " steps");
  allocate_registers(*code);
  code_ = std::move(code);
}

}  // namespace sardonyx::cpu
