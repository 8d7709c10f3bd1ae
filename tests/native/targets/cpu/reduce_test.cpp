// Reduce, Prefix, TopK, Pool, Softmax and Normalize, against their definitions.
#include <cmath>
#include <numeric>
#include <utility>

#include "ir/fused/rows.h"
#include "targets/cpu/kernel_rig.h"
#include "testing.h"

namespace sardonyx::cpu::rig {
namespace {

using ir::Reduction;

Number widened(const Tensor& x, int64_t position) { return convert(get(x, position), compute_type(x.dtype)); }

Number combined(Reduction op, Number a, Number b) {
  const Number both[] = {a, b};
  return evaluate(op == Reduction::Max       ? ScalarOp::Maximum
                  : op == Reduction::Min     ? ScalarOp::Minimum
                  : op == Reduction::Product ? ScalarOp::Multiply
                                             : ScalarOp::Add,
                  both);
}

bool is_less(Number a, Number b) {
  const Number both[] = {a, b};
  return evaluate(ScalarOp::Less, both).bits;
}

// Whether `a` takes the lead from `b`, where NaN wins.
bool beats(Number a, Number b, bool largest) {
  return !std::isnan(b.real()) && (std::isnan(a.real()) || (largest ? is_less(b, a) : is_less(a, b)));
}

// Float32 half of the time.
DType any_dtype(Source& source) { return source.between(0, 1) ? DType::Float32 : source.pick(real_dtypes()); }

// Factors whose products neither overflow nor round.
Tensor factors(Source& source, DType dtype, const Shape& shape) {
  if (!is_float(dtype))
    return source.tensor(dtype, shape, [&] { return Number::of(2 * source.between(-2, 2) + 1); });
  return source.tensor(dtype, shape, [&] { return Number::of(source.pick<double>({1, -1})); });
}

Tensor reduce(Isa isa, Reduction op, const Tensor& x, int axes, bool last_of_ties = false) {
  auto primitive = std::make_shared<ir::Reduce>();
  primitive->op = op;
  primitive->axes = axes;
  primitive->last_of_ties = last_of_ties;
  Tensor y = Tensor::empty(op >= Reduction::ArgMax ? DType::Int64 : compute_type(x.dtype),
                           Shape(x.shape.begin(), x.shape.end() - axes));
  run({primitive, {x}, {y}}, isa);
  return y;
}

TEST_CASE("Reduce combines any axes of any strides", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(1);
  for (int trial = 0; trial < 400; ++trial) {
    const auto op = source.pick<Reduction>(
        {Reduction::Sum, Reduction::Product, Reduction::Mean, Reduction::Max, Reduction::Min});
    const Shape shape = source.shape(trial % 5, trial % 12 == 2 ? 150000 : 4000);
    const DType dtype = any_dtype(source);
    const Tensor x = op == Reduction::Product ? factors(source, dtype, shape)
                                              : source.small_integers(dtype, shape, trial % 3 == 0);
    const int axes = static_cast<int>(source.between(0, x.rank()));
    INFO(cat(name_of(isa), " trial ", trial, ": ", x, " with strides ", x.strides, ", ", axes, " axes"));
    const Tensor y = reduce(isa, op, x, axes);
    const int64_t length = x.size() / y.size();
    expect(y, [&](int64_t i) {
      Number total = widened(x, i * length);
      for (int64_t k = 1; k < length; ++k) total = combined(op, total, widened(x, i * length + k));
      const Number fraction[] = {total, convert(Number::of(length), y.dtype)};
      return op == Reduction::Mean ? evaluate(ScalarOp::Divide, fraction) : total;
    });
  }
}

TEST_CASE("Reduce takes each element once where the innermost axis is short", "[cpu]") {
  const int64_t colours = GENERATE(2, 3, 15), pixels = GENERATE(16, 4097, 70001), step = GENERATE(1, -1);
  CAPTURE(colours, pixels, step);
  // Two images of two planes, without the last pixel and the last colour of each.
  const int64_t pitch = colours + 1, plane = (pixels + 1) * pitch;
  std::vector<int32_t> elements(4 * plane);
  for (size_t i = 0; i < elements.size(); ++i) elements[i] = static_cast<int32_t>(i * i % 1009);
  Tensor x = Tensor::of(DType::Int32, {4 * plane}, elements);
  x.shape = {2, 2, pixels, colours};
  x.strides = {2 * plane, plane, pitch, step};
  if (step < 0) x.data += (colours - 1) * sizeof(int32_t);
  expect(reduce(best_isa(), Reduction::Sum, x, 3), [&](int64_t image) {
    int64_t total = 0;
    for (int64_t i = 0; i < 2 * plane; ++i)
      total += i % plane < pixels * pitch && i % pitch < colours ? elements[image * 2 * plane + i] : 0;
    return Number{DType::Int32, total};
  });
}

TEST_CASE("an empty reduction gives the identity of the input's dtype", "[cpu]") {
  const struct {
    Reduction op;
    DType dtype;
    double expected;
  } cases[] = {{Reduction::Sum, DType::Float32, 0},
               {Reduction::Product, DType::Int8, 1},
               {Reduction::Mean, DType::Float64, NAN},
               {Reduction::Mean, DType::Int32, 0},
               {Reduction::Max, DType::Float16, -HUGE_VAL},
               {Reduction::Max, DType::Int8, -128},
               {Reduction::Max, DType::Bool, 0},
               {Reduction::Min, DType::Bool, 1},
               {Reduction::Min, DType::UInt4, 15},
               {Reduction::Min, DType::UInt64, 0x1p64}};
  for (const auto& c : cases) {
    const Tensor y = reduce(best_isa(), c.op, Tensor::empty(c.dtype, {3, 0}), 1);
    expect(y, [&](int64_t) { return convert(Number::of(c.expected), y.dtype); });
  }
}

TEST_CASE("a long float32 sum stays within a few ULP, along and across memory", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  constexpr int64_t kSize = 1 << 22;
  Tensor x = Tensor::of(DType::Float32, {kSize}, std::vector<float>(kSize, 0.1f));
  for (const int64_t outputs : {1, 3, 16}) {
    x.shape = {outputs, kSize / outputs};
    x.strides = {1, outputs};
    const double exact = double{0.1f} * static_cast<double>(x.shape[1]);
    CHECK(std::abs(get(reduce(isa, Reduction::Sum, x, 1), 0).real() / exact - 1) < 6e-7);
  }
}

TEST_CASE("ArgMax and ArgMin settle ties and NaN", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(2);
  for (int trial = 0; trial < 300; ++trial) {
    const Shape shape = trial % 50 == 0 ? Shape{2, 70000} : source.shape(1 + trial % 3, 6000);
    const Tensor x = trial % 2 ? source.small_integers(any_dtype(source), shape, true)
                               : source.tensor(any_dtype(source), shape,
                                               [&] { return Number::of(source.between(-9999, 9999)); });
    const bool largest = source.between(0, 1), last = source.between(0, 1);
    INFO(cat(name_of(isa), " trial ", trial, ": ", x, " with strides ", x.strides));
    const int64_t length = shape.back();
    expect(reduce(isa, largest ? Reduction::ArgMax : Reduction::ArgMin, x, 1, last), [&](int64_t i) {
      int64_t best = last ? length - 1 : 0;
      for (int64_t step = 1; step < length; ++step) {
        const int64_t k = last ? length - 1 - step : step;
        if (beats(get(x, i * length + k), get(x, i * length + best), largest)) best = k;
      }
      return Number::of(best);
    });
  }
}

TEST_CASE("Prefix keeps a running total", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(3);
  for (int trial = 0; trial < 100; ++trial) {
    auto prefix = std::make_shared<ir::Prefix>();
    prefix->op = trial % 2 ? Reduction::Sum : Reduction::Product;
    prefix->exclusive = source.between(0, 1);
    const Tensor x = factors(source, any_dtype(source), source.shape(1 + trial % 3, 10000));
    const Tensor y = Tensor::empty(compute_type(x.dtype), x.shape);
    run({prefix, {x}, {y}}, isa);
    Number total;
    expect(y, [&](int64_t i) {
      if (i % x.shape.back() == 0) total = convert(Number::of(trial % 2 ? 0.0 : 1.0), y.dtype);
      const Number before = std::exchange(total, combined(prefix->op, total, widened(x, i)));
      return prefix->exclusive ? before : total;
    });
  }

  auto prefix = std::make_shared<ir::Prefix>();
  prefix->op = Reduction::LogSumExp;
  const Tensor y = Tensor::empty(DType::Float32, {5});
  run({prefix, {Tensor::of<float>(DType::Float32, {5}, {-HUGE_VALF, 1000, 1000, HUGE_VALF, NAN})}, {y}}, isa);
  const double expected[] = {-HUGE_VAL, 1000, 1000 + std::log(2.0), HUGE_VAL, NAN};
  expect(y, [&](int64_t i) { return convert(Number::of(expected[i]), y.dtype); });
}

TEST_CASE("TopK is the start of a stable sort", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(4);
  for (int trial = 0; trial < 120; ++trial) {
    auto top = std::make_shared<ir::TopK>();
    top->largest = source.between(0, 1);
    Shape shape = source.shape(1 + trial % 3, 4500);
    const Tensor x = trial % 2 ? source.small_integers(any_dtype(source), shape, true)
                               : source.tensor(any_dtype(source), shape,
                                               [&] { return Number::of(source.between(-999, 999)); });
    const int64_t length = shape.back();
    const int64_t k = shape.back() = std::min(length, source.pick<int64_t>({1, 3, 64, 65, 200, length}));
    const Tensor values = Tensor::empty(x.dtype, shape), positions = Tensor::empty(DType::Int64, shape);
    INFO(cat(name_of(isa), " trial ", trial, ": ", k, " of ", x));
    run({top, {x}, {values, positions}}, isa);
    std::vector<int64_t> order(length);
    expect(positions, [&](int64_t i) {
      if (i % k != 0) return Number::of(order[i % k]);
      std::iota(order.begin(), order.end(), 0);
      std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
        if (!top->largest) std::swap(a, b);
        return beats(get(x, i / k * length + a), get(x, i / k * length + b), true);
      });
      return Number::of(order[0]);
    });
    expect(values, [&](int64_t i) { return get(x, i / k * length + get(positions, i).bits); });
  }
}

// One window, tap by tap.
Number pooled(const ir::Pool& pool, const Tensor& x, const Shape& pads, const Shape& at) {
  const bool locates = pool.op == Reduction::ArgMax;
  Number total = convert(Number::of(pool.op == Reduction::Sum ? 0 : -HUGE_VAL), compute_type(x.dtype));
  if (pool.op == Reduction::Max && x.dtype == DType::Int8) total.bits = -128;
  int64_t best = -1;
  for (int64_t tap = 0; tap < element_count(pool.kernel); ++tap) {
    const Shape offsets = coordinates(pool.kernel, tap);
    int64_t spatial = 0, size = 1;
    bool inside = true;
    for (size_t i = 0; i < offsets.size(); ++i) {
      const int64_t source = at[i + 1] * pool.strides[i] + offsets[i] * pool.dilations[i] - pads[i];
      inside &= source >= 0 && source < x.shape[i + 1];
      spatial = spatial * x.shape[i + 1] + source;
      size *= x.shape[i + 1];
    }
    if (!inside) continue;
    const Number value = widened(x, (at[0] * size + spatial) * x.shape.back() + at.back());
    if (best < 0 || beats(value, total, true)) best = spatial;
    total = combined(locates ? Reduction::Max : pool.op, total, value);
  }
  return locates ? Number::of(best) : total;
}

TEST_CASE("Pool slides any window, even off the edge", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(5);
  for (int trial = 0; trial < 250; ++trial) {
    auto pool = std::make_shared<ir::Pool>();
    pool->op = source.pick<Reduction>({Reduction::Max, Reduction::Sum, Reduction::ArgMax});
    const int axes = 1 + trial % 3;
    const int64_t channels = axes == 1 && trial % 5 == 0 ? 300 : source.pick<int64_t>({1, 1, 3, 8, 21});
    Shape from{source.between(1, 2)}, to = from, pads;
    for (int i = 0; i < axes; ++i) {
      pool->kernel.push_back(source.between(1, axes == 3 ? 2 : 4));
      pool->strides.push_back(source.pick<int64_t>({1, 1, 2, 2, 3, 5}));
      pool->dilations.push_back(source.pick<int64_t>({1, 1, 2}));
      pads.push_back(source.between(-1, 3));
      from.push_back(source.between(0, (axes == 1 ? 60 : channels == 1 ? 60 : 18) / axes));
      to.push_back(from.back() / pool->strides.back() + source.between(1, 2));
    }
    from.push_back(channels);
    to.push_back(channels);
    const auto dtype =
        source.pick<DType>({DType::Float32, DType::Float32, DType::Float16, DType::Float64, DType::Int8});
    const Tensor x = source.small_integers(dtype, from, true);
    const DType accumulator = pool->op == Reduction::ArgMax ? DType::Int64 : compute_type(dtype);
    ir::Program program;
    const bool stays_narrow = dtype == DType::Int8 && pool->op == Reduction::Max && trial % 4 != 1;
    const DType result = stays_narrow ? dtype : trial % 4 == 0 ? DType::Float64 : accumulator;
    if (stays_narrow || trial % 4 == 0)
      program = {{ScalarOp::Accumulator, accumulator}, {ScalarOp::Cast, result, {0}}};
    const Tensor y = Tensor::empty(result, to);
    INFO(cat(name_of(isa), " trial ", trial, ": ", pool->attributes(), " of ", x, " with strides ",
             x.strides));
    run({pool, {x}, {y}, program, {}, pads}, isa);
    expect(y, [&](int64_t i) { return convert(pooled(*pool, x, pads, coordinates(to, i)), y.dtype); });
  }
}

using Row = std::vector<double>;

// Requires each row to be within `tolerance` * (floor + |expected|) of its definition.
void expect_rows(const Tensor& y, const Tensor& x, int64_t length, double tolerance, double floor,
                 const std::function<void(Row&)>& define) {
  Row row(length);
  expect(y, [&](int64_t i) {
    if (i % length == 0) {
      for (int64_t k = 0; k < length; ++k) row[k] = get(x, i + k).real();
      define(row);
    }
    const double wanted = row[i % length];
    const bool close = std::abs(get(y, i).real() - wanted) <= tolerance * (floor + std::abs(wanted));
    return close && std::isfinite(wanted) ? get(y, i) : convert(Number::of(wanted), y.dtype);
  });
}

TEST_CASE("Softmax is accurate, and keeps NaN and infinities where its formula has them", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(6);
  for (int trial = 0; trial < 150; ++trial) {
    auto softmax = std::make_shared<ir::Softmax>();
    softmax->logarithm = trial % 2;
    const auto dtype = source.pick<DType>({DType::Float32, DType::Float32, DType::Float16, DType::Float64});
    const Shape shape = source.shape(1 + trial % 3, 14000);
    const Tensor x =
        trial % 5 == 0 ? source.small_integers(dtype, shape, true) : source.tensor(dtype, shape, [&] {
          return Number::of(source.between(0, 9) ? source.uniform(100, 120)
                                                 : source.pick<double>({-HUGE_VAL, -1e4}));
        });
    const Tensor y = Tensor::empty(compute_type(dtype), shape);
    INFO(cat(name_of(isa), " trial ", trial, ": ", x, " with strides ", x.strides));
    run({softmax, {x}, {y}}, isa);
    expect_rows(y, x, shape.back(), dtype == DType::Float64 ? 1e-13 : 1e-6, softmax->logarithm ? 1 : 1e-30,
                [&](Row& row) {
                  const double largest = *std::max_element(row.begin(), row.end());
                  double sum = 0;
                  for (double& value : row) sum += std::exp(value -= largest);
                  for (double& value : row)
                    value = softmax->logarithm ? value - std::log(sum) : std::exp(value) / sum;
                });
  }
}

TEST_CASE("Normalize is accurate even when the mean dwarfs the spread", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(7);
  for (int trial = 0; trial < 150; ++trial) {
    const Shape shape = source.shape(1 + trial % 4, 14000);
    auto normalize = std::make_shared<ir::Normalize>();
    normalize->axes = static_cast<int>(source.between(1, std::ssize(shape)));
    normalize->center = source.between(0, 2);
    normalize->epsilon = 1e-5;
    const auto dtype = source.pick<DType>({DType::Float32, DType::Float32, DType::BFloat16, DType::Float64});
    const auto mean = source.pick<double>({0, 1e4});
    const Tensor x = source.tensor(dtype, shape, [&] { return Number::of(mean + source.uniform(-1, 1)); });
    const Tensor y = Tensor::empty(compute_type(dtype), shape);
    ir::Program program;
    if (trial % 3 == 0) program = {{ScalarOp::Accumulator, y.dtype}, {ScalarOp::Negate, y.dtype, {0}}};
    INFO(cat(name_of(isa), " trial ", trial, ": ", x, " with strides ", x.strides));
    run({normalize, {x}, {y}, program}, isa);
    const int64_t length = element_count(std::span(shape).last(normalize->axes));
    expect_rows(y, x, length, dtype == DType::Float64 ? 1e-12 : 1e-6, 1, [&](Row& row) {
      const auto count = static_cast<double>(length);
      for (int pass = 0; pass < 2 && normalize->center; ++pass) {
        const double center = std::accumulate(row.begin(), row.end(), 0.0) / count;
        for (double& value : row) value -= center;
      }
      const double deviation =
          std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / count + 1e-5);
      for (double& value : row) value /= program.empty() ? deviation : -deviation;
    });
  }
}

}  // namespace
}  // namespace sardonyx::cpu::rig
