// Map, epilogues and Copy, against one element at a time.
#include <cmath>
#include <cstring>
#include <numeric>

#include "targets/cpu/elementwise/copy.h"
#include "targets/cpu/elementwise/program.h"
#include "targets/cpu/kernel_rig.h"
#include "testing.h"

namespace sardonyx::cpu::rig {
namespace {

using enum ScalarOp;

Number interpret(const ir::Program& program, const std::vector<Tensor>& operands, int64_t position,
                 Number accumulator = {}) {
  std::vector<Number> values;
  for (const ir::Instruction& instruction : program) {
    std::vector<Number> arguments(arity(instruction.op));
    for (size_t i = 0; i < arguments.size(); ++i) arguments[i] = values[instruction.arguments[i]];
    switch (instruction.op) {
      case Load: values.push_back(get(operands[instruction.arguments[0]], position)); break;
      case Constant: values.push_back(instruction.constant); break;
      case Accumulator: values.push_back(accumulator); break;
      case Cast: values.push_back(convert(arguments[0], instruction.dtype, instruction.mode)); break;
      default: values.push_back(evaluate(instruction.op, arguments));
    }
  }
  return values.back();
}

DType result_of(ScalarOp op, DType dtype) { return op >= Equal && op <= LessEqual ? DType::Bool : dtype; }

// The others are approximations on floats, and math_test.cpp bounds their errors.
bool is_exactly_defined(ScalarOp op, DType dtype) {
  return is_defined_on(op, dtype) &&
         (compute_type(dtype) != DType::Float32 || (op != Power && (op < Exp || op > Gelu)));
}

// Adds instructions that each read the one before, and perhaps any other.
void grow(Source& source, const Shape& shape, int length, ir::Program& program,
          std::vector<Tensor>& operands) {
  const auto add = [&](const ir::Instruction& instruction) {
    program.push_back(instruction);
    return static_cast<int>(program.size()) - 1;
  };
  const auto other = [&](DType dtype) {
    const int earlier = static_cast<int>(source.between(0, std::ssize(program) - 1));
    if (program[earlier].dtype == dtype && source.between(0, 1)) return earlier;
    if (operands.size() == ir::kMaxOperands || source.between(0, 3) == 0) {
      return add({Constant, dtype, {}, convert(Number::of(source.between(1, 3)), dtype)});
    }
    operands.push_back(source.small_integers(dtype, shape));
    return add({Load, dtype, {static_cast<int>(operands.size()) - 1}});
  };
  while (length-- > 0) {
    const int last = static_cast<int>(program.size()) - 1;
    const DType dtype = program[last].dtype;
    const auto op = source.pick<ScalarOp>(
        {Cast, Add, Subtract, Multiply, Maximum, Minimum, Less, Abs, Not, And, Xor, Select});
    if (op == Cast) {
      add({Cast,
           source.pick<DType>({DType::Float32, DType::Float16, DType::BFloat16, DType::Int64, DType::Int8,
                               DType::UInt8, DType::Float64}),
           {last}});
    } else if (op == Select) {
      add({Select, dtype, {other(DType::Bool), last, other(dtype)}});
    } else if (is_defined_on(op, dtype)) {
      add({op, result_of(op, dtype), {last, arity(op) == 2 ? other(dtype) : 0}});
    }
  }
}

TEST_CASE("the scalar functions follow their definitions at the edges", "[cpu]") {
  const auto on = [](ScalarOp op, DType dtype, double a, double b) {
    const Number arguments[] = {convert(Number::of(a), dtype), convert(Number::of(b), dtype)};
    return evaluate(op, std::span(arguments).first(arity(op))).real();
  };
  const struct {
    ScalarOp op;
    DType dtype;
    double a, b, expected;
  } cases[] = {
      {Divide, DType::Int32, -7, 2, -3},
      {Divide, DType::Int64, 5, 0, 0},
      {Divide, DType::Int32, -0x1p31, -1, -0x1p31},
      {Remainder, DType::Int32, -7, 2, -1},
      {Remainder, DType::Int64, -0x1p63, -1, 0},
      {Modulo, DType::Int8, -7, 2, 1},
      {Modulo, DType::Float32, 7, -2, -1},
      {Modulo, DType::UInt32, 7, 0, 0},
      {Power, DType::Int64, -3, 5, -243},
      {Power, DType::Int32, 2, -1, 0},
      {Power, DType::Int32, -1, -3, -1},
      {Power, DType::UInt8, 2, 9, 0},
      {ShiftLeft, DType::UInt8, 3, 7, 128},
      {ShiftLeft, DType::UInt32, 1, 32, 0},
      {ShiftRight, DType::Int16, -8, -1, -1},
      {Add, DType::Int8, 127, 1, -128},
      {Add, DType::Float16, 2048, 1, 2048},
      {Abs, DType::Int32, -0x1p31, 0, -0x1p31},
      {Not, DType::Bool, 1, 0, 0},
      {Not, DType::UInt4, 5, 0, 10},
      {Round, DType::Float64, 2.5, 0, 2},
      {Sign, DType::UInt64, 9, 0, 1},
      {Less, DType::UInt64, 1, 0x1p63, 1},
  };
  for (const auto& c : cases) {
    INFO(cat(name_of(c.op), " of ", c.dtype, " ", c.a, ", ", c.b));
    CHECK(on(c.op, c.dtype, c.a, c.b) == c.expected);
  }
}

TEST_CASE("Map computes every function on every dtype", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  const std::vector<double> edges{
      0,  -0.0, 1,      -1,    2,       0.5,     -0.5,   1.5,    -2.5,    3,      -7,       31,        32,
      63, 64,   100.25, 1e-40, 8388609, -0x1p31, 0x1p31, 0x1p32, -0x1p63, 0x1p64, HUGE_VAL, -HUGE_VAL, NAN};
  const int64_t count = std::ssize(edges);
  for (const DType dtype : real_dtypes()) {
    const Tensor a = Tensor::empty(dtype, {count * count}), b = Tensor::empty(dtype, {count * count});
    for (int64_t i = 0; i < count * count; ++i) {
      set(a, i, Number::of(edges[i / count]));
      set(b, i, Number::of(edges[i % count]));
    }
    for (const DType to : {DType::Float32, DType::Int32, DType::UInt8, DType::Int4, DType::Bool}) {
      INFO(cat(name_of(isa), ": cast of ", dtype));
      const Tensor result = Tensor::empty(to, b.shape);
      for (const double limit : {255.0, HUGE_VAL}) {
        const ir::Program program{{Load, dtype, {0}},
                                  {Constant, dtype, {}, convert(Number::of(limit), dtype)},
                                  {Minimum, dtype, {0, 1}},
                                  {Cast, to, {2}}};
        run({std::make_shared<ir::Map>(), {}, {result}, program, {b}}, isa);
        expect(result, [&](int64_t i) { return interpret(program, {b}, i); });
      }
    }
    for (auto op = Negate; op < Select; op = static_cast<ScalarOp>(static_cast<int>(op) + 1)) {
      if (!is_exactly_defined(op, dtype)) continue;
      INFO(cat(name_of(isa), ": ", name_of(op), " of ", dtype));
      const ir::Program program{{Load, dtype, {0}}, {Load, dtype, {1}}, {op, result_of(op, dtype), {0, 1}}};
      const Tensor result = Tensor::empty(program.back().dtype, a.shape);
      run({std::make_shared<ir::Map>(), {}, {result}, program, {a, b}}, isa);
      expect(result, [&](int64_t i) { return interpret(program, {a, b}, i); });
    }
  }
}

TEST_CASE("Map runs fused programs over any strides", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(1);
  for (int trial = 0; trial < 300; ++trial) {
    const Shape shape = source.shape(trial % 5, trial % 20 == 3 ? 30000 : 1500);
    std::vector<Tensor> operands{source.small_integers(source.pick(real_dtypes()), shape)};
    ir::Program program{{Load, operands[0].dtype, {0}}};
    grow(source, shape, trial % 7, program, operands);
    INFO(cat(name_of(isa), " trial ", trial, ": ", ir::to_text(program)));
    const Tensor result = Tensor::empty(program.back().dtype, shape);
    run({std::make_shared<ir::Map>(), {}, {result}, program, operands}, isa);
    expect(result, [&](int64_t i) { return interpret(program, operands, i); });
  }
}

TEST_CASE("a long run of float32 arithmetic rounds after every function", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  constexpr DType kFloat = DType::Float32;
  Source source(5);
  for (int trial = 0; trial < 80; ++trial) {
    const Shape shape = source.shape(1 + trial % 3, 1200);
    std::vector<Tensor> operands{
        source.small_integers(DType::Int8, shape), source.small_integers(kFloat, shape, true),
        source.tensor(kFloat, shape, [&] { return Number::of(source.uniform(-3, 3)); })};
    ir::Program program{{Constant, kFloat, {}, {kFloat, 0}},
                        {Load, kFloat, {1}},
                        {Load, kFloat, {2}},
                        {Load, DType::Int8, {0}},
                        {Cast, kFloat, {3}}};
    while (std::ssize(program) < 6 + trial % 16) {
      const int x = static_cast<int>(program.size()) - 1, other = source.pick<int>({0, 1, 2, 2, 2, 4, x});
      const auto op =
          source.pick<ScalarOp>({Add, Subtract, Multiply, Divide, Minimum, Maximum, Round, Select});
      if (op == Select) {
        program.insert(
            program.end(),
            {{Less, DType::Bool, {x, 0}}, {Multiply, kFloat, {x, other}}, {op, kFloat, {x + 1, x + 2, x}}});
      } else {
        program.push_back({op, kFloat, {x, other}});
        if (op != Round && source.between(0, 1)) program.back().arguments = {other, x};
      }
    }
    INFO(cat(name_of(isa), " trial ", trial, ": ", ir::to_text(program)));
    const Tensor result = Tensor::empty(kFloat, shape);
    run({std::make_shared<ir::Map>(), {}, {result}, program, operands}, isa);
    expect(result, [&](int64_t i) { return interpret(program, operands, i); });
  }
}

TEST_CASE("a 16-bit float is rounded between steps as it would be in memory", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  const DType narrow = GENERATE(DType::BFloat16, DType::Float16);
  // Every exponent, with fractions on and around both formats' ties. The last exponent has signalling NaNs.
  std::vector<uint32_t> bits;
  for (uint32_t top = 0; top < 512; ++top) {
    for (const uint32_t fraction : {0, 1, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0x18000, 0x7fffff})
      bits.push_back(top << 23 | fraction);
  }
  const std::vector<Tensor> operands{Tensor::empty(DType::Float32, {std::ssize(bits)})};
  std::ranges::copy(bits, reinterpret_cast<uint32_t*>(operands[0].data));
  ir::Program program{{Load, DType::Float32, {0}}, {Cast, narrow, {0}}};
  if (GENERATE(false, true))
    program.insert(program.end(), {{Multiply, narrow, {1, 1}}, {Add, narrow, {2, 1}}});
  program.push_back({Cast, DType::Float32, {static_cast<int>(program.size()) - 1}});
  INFO(cat(name_of(isa), ": ", ir::to_text(program)));
  const Tensor result = Tensor::empty(DType::Float32, operands[0].shape);
  run({std::make_shared<ir::Map>(), {}, {result}, program, operands}, isa);
  expect(result, [&](int64_t i) { return interpret(program, operands, i); });
}

// The chains that are compiled ahead, and their near misses, which are interpreted.
TEST_CASE("chains read and write 16-bit floats in any layout", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  const DType narrow = GENERATE(DType::BFloat16, DType::Float16);
  const std::vector<double> edges{0, -0.0, 1e-40, 3e-8, 65519, 65520, 3.4e38, HUGE_VAL, -HUGE_VAL, NAN};
  Source source(7);
  for (int trial = 0; trial < 120; ++trial) {
    const auto draw = [&] {
      return Number::of(trial % 2 && source.between(0, 20) == 0 ? source.pick(edges) : source.uniform(-4, 4));
    };
    const Shape shape = source.shape(1 + trial % 3, 2500);
    const std::vector<Tensor> operands{source.tensor(DType::Float32, shape, draw),
                                       source.tensor(narrow, shape, draw)};
    ir::Program program{{Load, narrow, {1}}, {Load, DType::Float32, {0}}, {Cast, narrow, {1}}};
    const auto last = [&] { return static_cast<int>(program.size()) - 1; };
    const auto bound = [&](ScalarOp op, double number) {
      const DType dtype = program.back().dtype;
      program.insert(program.end(), {{Constant, dtype, {}, convert(Number::of(number), dtype)},
                                     {op, dtype, {last(), last() + 1}}});
    };
    if (source.between(0, 3))
      program.push_back({source.pick<ScalarOp>({Add, Add, Subtract}), narrow, {2, 0}});
    // A bound that the narrow type cannot hold.
    if (source.between(0, 3) == 0) program.push_back({Cast, DType::Float32, {last()}});
    if (source.between(0, 3)) bound(Maximum, -0.3);
    if (source.between(0, 3) == 0) bound(Minimum, 2.7);
    program.push_back(
        {Cast, source.pick<DType>({narrow, narrow, DType::BFloat16, DType::Float32}), {last()}});
    if (program.back().dtype == program[last() - 1].dtype) program.pop_back();
    INFO(cat(name_of(isa), " trial ", trial, ": ", ir::to_text(program)));
    const Tensor result = Tensor::empty(program.back().dtype, shape);
    run({std::make_shared<ir::Map>(), {}, {result}, program, operands}, isa);
    expect(result, [&](int64_t i) { return interpret(program, operands, i); });
  }
}

TEST_CASE("linear quantisation rounds ties to even and clamps, with a scale per row", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  constexpr DType kFloat = DType::Float32;
  Source source(6);
  Tensor scales = Tensor::of<float>(kFloat, {3, 1}, {2, 0.03f, 0});
  scales.shape = {3, 77};
  scales.strides = {1, 0};
  const std::vector<Tensor> operands{source.small_integers(kFloat, scales.shape, true), scales};
  ir::Program program{
      {Load, kFloat, {0}}, {Load, kFloat, {1}}, {Divide, kFloat, {0, 1}}, {Round, kFloat, {2}}};
  for (const auto& [op, number] : {std::pair{Add, 3.0}, {Maximum, -128.0}, {Minimum, 127.0}}) {
    const int x = static_cast<int>(program.size()) - 1;
    program.insert(program.end(),
                   {{Constant, kFloat, {}, convert(Number::of(number), kFloat)}, {op, kFloat, {x, x + 1}}});
  }
  program.push_back({Cast, DType::Int8, {static_cast<int>(program.size()) - 1}});
  const Tensor result = Tensor::empty(DType::Int8, scales.shape);
  run({std::make_shared<ir::Map>(), {}, {result}, program, operands}, isa);
  expect(result, [&](int64_t i) { return interpret(program, operands, i); });
}

TEST_CASE("codes are loaded and stored with constant scales, also beside floats that no code holds",
          "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  const auto dtype = GENERATE(DType::UInt8, DType::Int8);
  const bool has_specials = GENERATE(false, true);
  constexpr DType kFloat = DType::Float32;
  Source source(7);
  const double lowest = dtype == DType::Int8 ? -128 : 0;
  ir::Program program{{Load, kFloat, {1}}, {Load, dtype, {0}}, {Cast, kFloat, {1}}};
  const auto last = [&] { return static_cast<int>(program.size()) - 1; };
  const auto apply = [&](ScalarOp op, double number) {
    program.push_back({Constant, kFloat, {}, convert(Number::of(number), kFloat)});
    program.push_back({op, kFloat, {last() - 1, last()}});
  };
  apply(Subtract, 9);
  apply(Multiply, 0.35);
  program.push_back({Add, kFloat, {last(), 0}});
  apply(Divide, 0.1);
  program.push_back({Round, kFloat, {last()}});
  apply(Add, 3);
  apply(Maximum, lowest);
  apply(Minimum, lowest + 255);
  program.push_back({Cast, dtype, {last()}});
  for (const int64_t columns : {3, 20, 300}) {
    const Shape shape{19, columns};
    const std::vector<Tensor> operands{
        source.tensor(dtype, shape, [&] { return Number::of(source.between(0, 255)); }),
        source.small_integers(kFloat, shape, has_specials)};
    const Tensor result = Tensor::empty(dtype, shape);
    run({std::make_shared<ir::Map>(), {}, {result}, program, operands}, isa);
    expect(result, [&](int64_t i) { return interpret(program, operands, i); });
  }
}

TEST_CASE("an index operand is its own offset", "[cpu]") {
  Source source(2);
  for (int trial = 0; trial < 60; ++trial) {
    Tensor index = source.small_integers(DType::Int64, source.shape(trial % 4, 5000));
    index.buffer = nullptr;
    const Tensor result = Tensor::empty(DType::Int64, index.shape);
    const ir::Program program{{Load, DType::Int64, {0}}, {Negate, DType::Int64, {0}}};
    run({std::make_shared<ir::Map>(), {}, {result}, program, {index}}, best_isa());
    expect(result, [&](int64_t i) {
      const Shape at = coordinates(index.shape, i);
      return Number::of(-std::inner_product(at.begin(), at.end(), index.strides.begin(), kFirstIndex));
    });
  }
}

TEST_CASE("an epilogue stores blocks of any size, from elsewhere or in place", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(3);
  for (int trial = 0; trial < 200; ++trial) {
    const Shape shape = source.shape(1 + trial % 4, trial % 10 == 1 ? 12000 : 1500);
    std::vector<Tensor> operands;
    ir::Program program{{Accumulator, DType::Float32}};
    grow(source, shape, trial % 5, program, operands);
    INFO(cat(name_of(isa), " trial ", trial, ": ", ir::to_text(program)));
    const Tensor sums = Tensor::empty(DType::Float32, shape),
                 result = Tensor::empty(program.back().dtype, shape);
    for (float& sum : sums.elements<float>()) sum = static_cast<float>(source.between(-9, 9));
    const bool in_place = result.dtype == sums.dtype && source.between(0, 1);
    if (in_place) std::memcpy(result.data, sums.data, sums.bytes());
    const auto* accumulators = reinterpret_cast<const float*>(in_place ? result.data : sums.data);

    Launch launch{.outputs = {argument_for(result)}};
    for (const Tensor& operand : operands) launch.operands.push_back(argument_for(operand));
    const CompiledProgram compiled(program.size() == 1 ? ir::Program() : program, DType::Float32, isa);
    const ProgramRunner epilogue(compiled, launch);
    const int64_t columns = shape.back(), rows = sums.size() / columns;
    const int64_t row = source.between(0, rows), column = source.between(0, columns);
    const int64_t rest = row * columns, middle = source.between(rest, sums.size());
    epilogue.store(accumulators, columns, 0, row, 0, column);
    epilogue.store(accumulators + column, columns, 0, row, column, columns - column);
    epilogue.store_flat(accumulators + rest, rest, middle - rest);
    epilogue.store_flat(accumulators + middle, middle, sums.size() - middle);
    expect(result, [&](int64_t i) { return interpret(program, operands, i, get(sums, i)); });
  }
}

TEST_CASE("Copy moves elements of every width between any strides", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(4);
  const auto noise = [&] { return Number::of(source.between(0, 1 << 30)); };
  for (int trial = 0; trial < 300; ++trial) {
    const auto dtype = source.pick<DType>({DType::UInt8, DType::Int16, DType::Int32, DType::Int64});
    const Shape shape = source.shape(trial % 5, trial % 30 == 2 ? 70000 : 3000);
    const Tensor from = source.tensor(dtype, shape, noise), to = source.tensor(dtype, shape, noise);
    if (std::count(to.strides.begin(), to.strides.end(), 0) > 0) continue;
    INFO(cat(name_of(isa), ": strides ", from.strides, " to ", to.strides));
    run({std::make_shared<ir::Copy>(), {from}, {to}}, isa);
    expect(to, [&](int64_t i) { return get(from, i); });
  }

  // A few planes to pixels and back, and one plane repeated.
  for (const DType dtype : {DType::UInt8, DType::Int16, DType::Int32, DType::Int64}) {
    for (int trial = 0; trial < 3 * 40; ++trial) {
      const int64_t planes = 2 + trial % 3, pixels = 1 + trial / 3;
      const Tensor data = Tensor::empty(dtype, {planes * pixels});
      std::iota(reinterpret_cast<uint8_t*>(data.data), reinterpret_cast<uint8_t*>(data.data) + data.bytes(),
                0);
      for (const auto& [shape, strides] : {std::pair<Shape, Shape>{{pixels, planes}, {1, pixels}},
                                           {{pixels, planes}, {1, 0}},
                                           {{planes, pixels}, {1, planes}}}) {
        Tensor from = data;
        from.shape = shape;
        from.strides = strides;
        const Tensor to = Tensor::empty(dtype, shape);
        run({std::make_shared<ir::Copy>(), {from}, {to}}, isa);
        expect(to, [&](int64_t i) { return get(from, i); });
      }
    }
  }

  Tensor pairs = Tensor::of<double>(DType::Complex128, {2, 2}, {0, 1, 2, 3, 4, 5, 6, 7});
  pairs.strides = {1, 2};
  const Tensor turned = Tensor::empty(DType::Complex128, {2, 2});
  copy_tensor(pairs, turned, {isa, ThreadPool::shared(1)});
  const double expected[] = {0, 1, 4, 5, 2, 3, 6, 7};
  CHECK(std::equal(expected, expected + 8, reinterpret_cast<const double*>(turned.data)));
}

}  // namespace
}  // namespace sardonyx::cpu::rig
