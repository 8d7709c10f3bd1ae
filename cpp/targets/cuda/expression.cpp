#include "targets/cuda/expression.h"

#include <mutex>
#include <unordered_map>

#include "core/error.h"
#include "targets/cuda/source.h"

namespace sardonyx::cuda {
namespace {

using ir::Instruction;
using ir::Program;

// The right-hand side of one instruction, in the loop over lanes. Instruction i is v<i>.
std::string formula_of(const Program& program, int index) {
  const Instruction& instruction = program[index];
  const auto [first, second, third] = instruction.arguments;
  switch (instruction.op) {
    case ScalarOp::Load: return cat("loaded", index, ".lanes[lane]");
    case ScalarOp::Accumulator: return "given.lanes[lane]";
    case ScalarOp::Constant:
      return cat("from_bits<", stored_type(instruction.dtype), ">(0x",
                 hexadecimal(bits_of(instruction.constant)), ")");
    case ScalarOp::Select: return cat("v", first, " ? v", second, " : v", third);
    default: break;
  }
  const std::string types =
      cat(dtype_in_source(program[first].dtype), ", ", dtype_in_source(instruction.dtype));
  if (instruction.op == ScalarOp::Cast) {
    return cat("convert_element<", types, ">(v", first, ", {", instruction.mode.saturate ? "true" : "false",
               ", RoundMode(", static_cast<int>(instruction.mode.round), ")})");
  }
  return cat("compute<ScalarOp(", static_cast<int>(instruction.op), "), ", types, ">(v", first,
             arity(instruction.op) == 2 ? cat(", v", second) : "", ")");
}

std::string body_of(const Program& program) {
  std::string loads, steps;
  for (int i = 0; i < std::ssize(program); ++i) {
    const std::string type = stored_type(program[i].dtype);
    if (program[i].op == ScalarOp::Load) {
      loads += cat("    const auto loaded", i, " = cursor.template load<", program[i].arguments[0], ", ",
                   type, ">(given);\n");
    }
    steps += cat("      const ", type, " v", i, " = ", formula_of(program, i), ";  // ",
                 name_of(program[i].op), " ", program[i].dtype, "\n");
  }
  return cat(" {\n  using Result = ", stored_type(program.back().dtype), ";\n",
             "  template <class Cursor, class Given>\n"
             "  static Pack<Result, Cursor::kLanes> run(const Cursor& cursor, const Given& given) {\n",
             loads,
             "    Pack<Result, Cursor::kLanes> results;\n"
             "#pragma unroll\n"
             "    for (int lane = 0; lane < Cursor::kLanes; ++lane) {\n",
             steps, "      results.lanes[lane] = v", program.size() - 1,
             ";\n    }\n    return results;\n  }\n};\n");
}

// Launches ask for these, so they are made once.
template <Program (*make)(DType)>
const Expression& by_dtype(DType dtype) {
  static std::once_flag once[kDTypeCount];
  static const Expression* made[kDTypeCount];
  const int code = static_cast<int>(dtype);
  std::call_once(once[code], [&] { made[code] = &expression_of(make(dtype)); });
  return *made[code];
}

Program load_program(DType dtype) { return {{ScalarOp::Load, dtype}}; }

Program widening_program(DType dtype) {
  Program program;
  append_widened(program, 0, dtype);
  return program;
}

}  // namespace

const Expression& expression_of(const Program& program) {
  static std::mutex mutex;
  static auto& known = *new std::unordered_map<uint64_t, Expression>;
  const std::string body = body_of(program);
  const std::lock_guard lock(mutex);
  for (uint64_t hash = hash_of(body);; ++hash) {
    const std::string name = "Program_" + hexadecimal(hash);
    const Expression& found =
        known.try_emplace(hash, Expression{name, cat("struct ", name, body)}).first->second;
    if (found.definition.ends_with(body)) return found;
  }
}

const Expression& moving(DType dtype) { return by_dtype<load_program>(of_same_width(dtype)); }
const Expression& widening(DType dtype) { return by_dtype<widening_program>(dtype); }

const Expression& epilogue_of(const Program& program, DType result) {
  return expression_of(program.empty() ? Program{{ScalarOp::Accumulator, result}} : program);
}

int append_widened(Program& program, int operand, DType dtype) {
  program.push_back({ScalarOp::Load, dtype, {operand}});
  const int loaded = static_cast<int>(program.size()) - 1;
  if (dtype == compute_type(dtype)) return loaded;
  program.push_back({ScalarOp::Cast, compute_type(dtype), {loaded}});
  return loaded + 1;
}

DType of_same_width(DType dtype) {
  switch (size_of(dtype)) {
    case 1: return DType::UInt8;
    case 2: return DType::UInt16;
    case 4: return DType::UInt32;
    case 8: return DType::UInt64;
    default: return DType::Complex128;
  }
}

std::string dtype_in_source(DType dtype) { return cat("DType(", static_cast<int>(dtype), ")"); }
std::string stored_type(DType dtype) { return cat("Stored<", dtype_in_source(dtype), ">"); }

int64_t bits_of(Number number) {
  if (number.dtype == DType::String) return number.bits;
  int64_t bits = 0;
  store_number(number, &bits);
  return bits;
}

}  // namespace sardonyx::cuda
