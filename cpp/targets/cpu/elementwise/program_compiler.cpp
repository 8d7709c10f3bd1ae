// Turns an ir::Program into steps, and gives them registers.
#include <cmath>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "core/error.h"
#include "ir/epilogue.h"
#include "targets/cpu/elementwise/codes.h"
#include "targets/cpu/elementwise/copy.h"
#include "targets/cpu/elementwise/program_code.h"

namespace sardonyx::cpu {
namespace {

using enum ScalarOp;

// Larger tiles save no more overhead, and share out less evenly.
constexpr int64_t kLargestRegister = 16 << 10;
// The float32 lanes of the widest vector.
constexpr int64_t kCapacityUnit = 16;
constexpr int64_t kLongCapacity = Chain::kBlock * kCapacityUnit;
// In the units of cost_of.
constexpr int kLookUpCost = 4;

// Whether the result in the compute type is always a value of the narrow type too.
bool is_exact(ScalarOp op) {
  return (op >= Minimum && op <= Xor) || (op >= Equal && op <= LessEqual) || op == Select;
}

int cost_of(ScalarOp op) {
  if ((op >= Exp && op <= Gelu) || (op >= Remainder && op <= Power) || op == Random) return 8;
  return op == Sqrt || op == Divide ? 3 : 1;
}

std::optional<Link> link_for(ScalarOp op, bool takes_number) {
  switch (op) {
    case Add: return Link::Add;
    case Multiply: return Link::Multiply;
    case Subtract: return Link::Subtract;
    case Divide: return Link::Divide;
    case Minimum: return takes_number ? Link::AtMost : Link::Minimum;
    case Maximum: return takes_number ? Link::AtLeast : Link::Maximum;
    case Round: return Link::Round;
    case Sigmoid: return Link::Sigmoid;
    default: return {};
  }
}

// The link that gives the same with its two arguments exchanged. A division is left out, because its divisor
// is often one number per row, and is then cheaper on its own.
std::optional<Link> mirrored(Link link) {
  if (link == Link::Add || link == Link::Multiply) return link;
  if (link == Link::Subtract) return Link::SubtractFrom;
  return {};
}

// What an instruction's result follows from, besides constants.
struct Dependence {
  static constexpr int kNothing = -1, kMore = -2;
  int byte = kNothing;  // the earliest instruction of one byte that is enough
  int cost = 0;         // from there, at the least
};

std::vector<Dependence> dependences_of(const ir::Program& program) {
  std::vector<Dependence> all;
  for (const ir::Instruction& step : program) {
    Dependence own{step.op == Constant || (arity(step.op) > 0 && step.op != Random) ? Dependence::kNothing
                                                                                    : Dependence::kMore};
    for (const int argument : std::span(step.arguments).first(arity(step.op))) {
      const auto [byte, cost] = all[argument];
      if (byte == Dependence::kNothing) continue;
      own.byte = own.byte == Dependence::kNothing || own.byte == byte ? byte : Dependence::kMore;
      own.cost = std::max(own.cost, cost + cost_of(step.op));
    }
    const bool is_byte = step.dtype != DType::Bool && info(step.dtype).bits == 8;
    all.push_back(is_byte && own.byte == Dependence::kMore ? Dependence{static_cast<int>(all.size())} : own);
  }
  return all;
}

class Compiler {
 public:
  Compiler(const ir::Program& program, Isa isa, bool makes_tables, CompiledProgram::Code& code)
      : program_(program),
        isa_(isa),
        dependences_(makes_tables ? dependences_of(program) : std::vector<Dependence>(program.size())),
        convert_(loops<ConvertLoops>(isa)),
        functions_(loops<ElementwiseLoops>(isa)),
        code_(code),
        stored_(program.size(), -1),
        computed_(program.size(), -1) {
    for (int i = 0; i < std::ssize(program); ++i) {
      is_narrow_.push_back(program[i].op < Cast || narrow_loop(i));
      if (ProgramWalk walk(program, i); const auto how = match_quantizer(walk))
        quantizers_.try_emplace(walk.value(), i, *how);
      if (ProgramWalk walk(program, i); const auto how = match_dequantizer(walk))
        dequantizers_.try_emplace(walk.value(), program[i].arguments[0], *how);
    }
  }

  // The step that holds an instruction's result as a tensor would.
  int stored(int index) {
    if (stored_[index] >= 0) return stored_[index];
    const ir::Instruction& instruction = program_[index];
    int step;
    if (instruction.op == Load || instruction.op == Accumulator) {
      step = add({.kind = instruction.op == Load ? Step::Kind::Load : Step::Kind::Accumulator,
                  .shift = shift_of(instruction.dtype),
                  .arguments = {instruction.arguments[0]}});
    } else if (instruction.op == Constant) {
      step = constant(instruction.constant, instruction.dtype);
    } else if (const auto [byte, cost] = dependences_[index];
               byte >= 0 && cost > kLookUpCost && info(instruction.dtype).bits == 8) {
      step = looked_up(byte, index);
    } else if (const auto found = quantizers_.find(index); found != quantizers_.end()) {
      step = narrowed(computed(found->second.first), instruction.dtype, {});
      code_.steps[step].chain.quantizer = found->second.second;
      code_.cost += cost_of(Divide);
    } else if (const TileLoop loop = narrow_loop(index)) {
      step = run_loop(
          loop, instruction.op, instruction.dtype,
          {stored(instruction.arguments[0]), stored(instruction.arguments[arity(instruction.op) - 1])});
    } else if (is_exact(instruction.op)) {
      step = narrowed(computed(index), instruction.dtype, {.saturate = false});
    } else {
      step = narrowed(unrounded(index), instruction.dtype,
                      instruction.op == Cast ? instruction.mode : CastMode{.saturate = false});
    }
    return stored_[index] = step;
  }

 private:
  // The table is made by the same steps that it stands for.
  int looked_up(int byte, int index) {
    const DType dtype = program_[byte].dtype;
    Step step{.kind = Step::Kind::LookUp, .shift = 0, .arity = 1, .arguments = {stored(byte)}};
    step.table.resize(kByteValues);
    std::iota(step.table.begin(), step.table.end(), 0);
    const ir::Program part = ir::program_after({program_.begin(), program_.begin() + index + 1}, byte, dtype);
    CompiledProgram(part, dtype, isa_, /*makes_tables=*/false)
        .run_in_place(step.table.data(), 0, 1, kByteValues);
    code_.cost += kLookUpCost;
    return add(step);
  }

  // Narrow elements that come from memory are not widened for a function that does not need it.
  TileLoop narrow_loop(int index) const {
    const ir::Instruction& instruction = program_[index];
    const bool reads_memory =
        std::all_of(instruction.arguments.begin(), instruction.arguments.begin() + arity(instruction.op),
                    [&](int argument) { return is_narrow_[argument]; });
    return reads_memory ? functions_.find_narrow(instruction.op, instruction.dtype) : nullptr;
  }

  // The slope, if the instruction is `x < 0 ? x * slope : x`; else -1.
  int slope_of(const ir::Instruction& select) const {
    if (select.op != Select || select.dtype != DType::Float32) return -1;
    const ir::Instruction& test = program_[select.arguments[0]];
    const ir::Instruction& product = program_[select.arguments[1]];
    const int x = select.arguments[2];
    if (test.op != Less || test.arguments[0] != x || product.op != Multiply) return -1;
    const ir::Instruction& limit = program_[test.arguments[1]];
    if (limit.op != Constant || limit.constant.real() != 0) return -1;
    return product.arguments[0] == x   ? product.arguments[1]
           : product.arguments[1] == x ? product.arguments[0]
                                       : -1;
  }

  // A 16-bit float that is only on its way to the next instruction need not leave the registers.
  std::optional<Link> rounding_link(const ir::Instruction& instruction) const {
    if (instruction.op < Cast) return {};
    if (instruction.dtype == DType::BFloat16) return Link::ToBFloat16;
    if (instruction.dtype == DType::Float16 && loops<ChainLoops>(isa_).has_float16) return Link::ToFloat16;
    return {};
  }

  // The step that holds the same in the compute type.
  int computed(int index) {
    if (computed_[index] >= 0) return computed_[index];
    const ir::Instruction& instruction = program_[index];
    const DType wide = compute_type(instruction.dtype);
    const bool is_logical_not = instruction.op == Not && instruction.dtype == DType::Bool;
    int step;
    if (instruction.op == Constant) {
      step = constant(instruction.constant, wide);
    } else if (stored_[index] < 0 && !narrow_loop(index) && (is_exact(instruction.op) || is_logical_not)) {
      step = unrounded(index);
    } else if (const auto rounding = rounding_link(instruction)) {
      step = link(*rounding, unrounded(index), constant({}, wide));
    } else {
      step = widened(stored(index), instruction.dtype);
    }
    return computed_[index] = step;
  }

  int unrounded(int index) {
    if (const auto found = dequantizers_.find(index); found != dequantizers_.end()) {
      const int codes = found->second.first, step = widened(stored(codes), program_[codes].dtype);
      code_.steps[step].chain.dequantizers[0] = found->second.second;
      return step;
    }
    const ir::Instruction& instruction = program_[index];
    const ScalarOp op = instruction.op;
    std::array<int, 3> arguments{};
    const ir::Instruction& last = program_[instruction.arguments[arity(op) - 1]];
    const DType type = compute_type(last.dtype);
    if (const int slope = slope_of(instruction); slope >= 0) {
      const int x = computed(instruction.arguments[2]);
      return link(Link::ScaleNegative, x, computed(slope));
    }
    arguments[0] = computed(instruction.arguments[0]);
    if (op == Cast && type == DType::Int32 && instruction.dtype == DType::Float32) {
      return link(Link::FromInteger, arguments[0], constant({}, DType::Float32));
    }
    if (op == Cast && type == DType::Float32 && compute_type(instruction.dtype) == DType::Int32 &&
        is_integer(instruction.dtype) && info(instruction.dtype).bits >= 8) {
      // Quantisation clamps first.
      const bool bounded = size_of(instruction.dtype) <= 2 && last.op == Minimum &&
                           program_[last.arguments[1]].op == Constant &&
                           program_[last.arguments[1]].constant.real() < 0x1p31;
      return link(bounded ? Link::ToLowBits : Link::ToInteger, arguments[0], constant({}, type));
    }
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
    return apply(op, type, arguments, last.op == Constant && !std::isnan(last.constant.real()));
  }

  int link(Link kind, int x, int operand) {
    code_.cost += kind == Link::Sigmoid ? cost_of(Sigmoid) : 1;
    return add({.kind = Step::Kind::Chain,
                .shift = shift_of(DType::Float32),
                .arity = 2,
                .arguments = {x, operand},
                .chain = Chain{ChainForm{1, {kind}}, {}, {}}});
  }

  int apply(ScalarOp op, DType type, std::array<int, 3> arguments, bool takes_number = false) {
    if (const auto kind = link_for(op, takes_number); kind && type == DType::Float32) {
      return link(*kind, arguments[0], arity(op) == 2 ? arguments[1] : constant({}, type));
    }
    // A zero point's share leaves a sum on its way to a float.
    if (op == Subtract && type == DType::Int32)
      return link(Link::SubtractIntegers, arguments[0], arguments[1]);
    return run_loop(functions_.find(op, type), op, type, arguments);
  }

  int run_loop(TileLoop loop, ScalarOp op, DType type, std::array<int, 3> arguments) {
    ensure(loop != nullptr, name_of(op), " is not defined on ", type);
    code_.cost += cost_of(op);
    return add({.kind = Step::Kind::Apply,
                .shift = shift_of(op >= Equal && op <= LessEqual ? DType::Int32 : type),
                .arity = arity(op),
                .arguments = {arguments[0], arguments[1], arguments[2]},
                .apply = loop});
  }

  // Chains load and store the usual narrow types themselves, so that those take no pass of their own.
  bool chains_convert(DType dtype) const {
    return dtype == DType::BFloat16 || dtype == DType::UInt8 || dtype == DType::Int8 ||
           (dtype == DType::Float16 && loops<ChainLoops>(isa_).has_float16);
  }

  int widened(int source, DType dtype) {
    const int step = converted(source, convert_.widen[static_cast<int>(dtype)], compute_type(dtype), {});
    if (!chains_convert(dtype)) return step;
    code_.steps[step].kind = Step::Kind::Chain;
    code_.steps[step].chain.narrow[0] = dtype;
    return step;
  }

  int narrowed(int source, DType dtype, CastMode mode) {
    const int step = converted(source, convert_.narrow[static_cast<int>(dtype)], dtype, mode);
    if (!chains_convert(dtype)) return step;
    code_.steps[step].kind = Step::Kind::Chain;
    code_.steps[step].chain.narrow_result = dtype == DType::Int8 ? DType::UInt8 : dtype;  // the same bits
    return step;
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
  Isa isa_;
  std::vector<Dependence> dependences_;
  const ConvertLoops& convert_;
  const ElementwiseLoops& functions_;
  CompiledProgram::Code& code_;
  std::vector<int> stored_;
  std::vector<int> computed_;
  std::vector<bool> is_narrow_;  // made as it is stored
  // By the instruction that ends each, with the one that it starts from.
  std::map<int, std::pair<int, Quantizer>> quantizers_;
  std::map<int, std::pair<int, Dequantizer>> dequantizers_;
};

// Has chains widen their own arguments, and appends each link and store to the chain that makes its argument,
// if nothing else reads that.
void join_chains(std::vector<Step>& steps) {
  const auto is_open = [&](int index) {
    return steps[index].kind == Step::Kind::Chain && steps[index].chain.narrow_result == DType::Undefined;
  };
  std::vector<int> reads(steps.size());
  for (Step& step : steps) {
    for (int k = 0; k < step.arity; ++k) {
      if (const Step& source = steps[step.arguments[k]];
          step.kind == Step::Kind::Chain && is_open(step.arguments[k]) && source.chain.count == 0) {
        step.chain.narrow[k] = source.chain.narrow[0];
        step.chain.dequantizers[k] = source.chain.dequantizers[0];
        step.arguments[k] = source.arguments[0];
      }
      ++reads[step.arguments[k]];
    }
  }
  for (Step& step : steps) {
    if (step.kind != Step::Kind::Chain) continue;
    const auto can_grow = [&](int index) {
      return is_open(index) && reads[index] == 1 &&
             steps[index].chain.count + step.chain.count <= Chain::kMaxLinks;
    };
    const int side = can_grow(step.arguments[0]) ? 0 : step.arity - 1, head = step.arguments[side];
    const std::optional<Link> link = side == 0 ? step.chain.links[0] : mirrored(step.chain.links[0]);
    if (!link || !can_grow(head)) continue;
    reads[head] = 0;
    const Step tail = std::exchange(step, steps[head]);
    if (tail.chain.count == 0) {
      step.shift = tail.shift;
      step.chain.narrow_result = tail.chain.narrow_result;
      step.chain.quantizer = tail.chain.quantizer;
      continue;
    }
    step.chain.links[step.chain.count++] = *link;
    step.chain.narrow[step.arity] = tail.chain.narrow[1 - side];
    step.chain.dequantizers[step.arity] = tail.chain.dequantizers[1 - side];
    step.arguments[step.arity++] = tail.arguments[1 - side];
  }

  std::vector<int> places(steps.size());
  int kept = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (reads[i] == 0 && i + 1 < steps.size()) continue;
    for (int k = 0; k < steps[i].arity; ++k) steps[i].arguments[k] = places[steps[i].arguments[k]];
    places[i] = kept;
    steps[kept++] = steps[i];
  }
  steps.resize(kept);
}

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
  const int64_t fitting =
      std::min(kLargestRegister, code.kRegisterBytes / std::max<int64_t>(1, std::ssize(holders))) >> shift;
  code.capacity = fitting < kLongCapacity ? fitting / kCapacityUnit * kCapacityUnit
                                          : fitting / kLongCapacity * kLongCapacity;
  for (Step& step : steps) step.offset *= static_cast<int>(code.capacity << shift);
}

}  // namespace

CompiledProgram::CompiledProgram(const ir::Program& program, DType accumulator, Isa isa, bool makes_tables) {
  ensure(program.size() <= ir::kMaxInstructions, "a program has ", program.size(), " instructions");
  auto code = std::make_shared<Code>();
  code->min_columns = loops<ElementwiseLoops>(isa).min_columns;
  code->copy_block = loops<MoveLoops>(isa).copy_block;
  code->accumulator_shift = shift_of(accumulator);
  code->tables = loops<LookUpLoops>(isa);
  code->cost = 1;
  const ir::Program plain_store{{.op = Accumulator, .dtype = accumulator}};
  const ir::Program& source = program.empty() ? plain_store : program;
  code->steps.resize(Compiler(source, isa, makes_tables, *code).stored(static_cast<int>(source.size()) - 1) +
                     1);
  ensure(code->steps.size() <= Code::kMaxSteps, "a program takes ", code->steps.size(), " steps");
  join_chains(code->steps);
  for (Step& step : code->steps) {
    if (step.kind == Step::Kind::Chain) step.run_chain = loops<ChainLoops>(isa).find(step.chain);
  }
  allocate_registers(*code);
  code_ = std::move(code);
}

}  // namespace sardonyx::cpu
