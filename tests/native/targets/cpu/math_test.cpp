// The error bounds of the float32 functions, against the C library in double.
#include <cmath>
#include <cstdio>

#include "targets/cpu/elementwise/isa/chain.h"
#include "targets/cpu/kernel_rig.h"
#include "testing.h"

namespace sardonyx::cpu::rig {
namespace {

using enum ScalarOp;

struct Bound {
  ScalarOp op;
  double ulps;
  double (*exact)(double);
};

// docs/cpu.md states these.
const Bound kBounds[] = {
    {Exp, 1.5, std::exp},
    {Expm1, 2, std::expm1},
    {Log, 1.5, std::log},
    {Log1p, 2, std::log1p},
    {Sin, 2.5, std::sin},
    {Cos, 2.5, std::cos},
    {Tan, 5, std::tan},
    {Asin, 4, std::asin},
    {Acos, 4, std::acos},
    {Atan, 2.5, std::atan},
    {Sinh, 3, std::sinh},
    {Cosh, 2, std::cosh},
    {Tanh, 6, std::tanh},
    {Asinh, 3, std::asinh},
    {Acosh, 3, std::acosh},
    {Atanh, 3, std::atanh},
    {Erf, 3, std::erf},
    {Sigmoid, 3, [](double x) { return 1 / (1 + std::exp(-x)); }},
    {Gelu, 8, [](double x) { return x * (std::erfc(-x / std::sqrt(2.0)) / 2); }},
};

// In units of the exact value's last place. A wrong NaN, infinity or sign of zero counts as infinite.
double error_of(float actual, double exact) {
  if (std::isnan(exact) || std::isnan(actual)) return std::isnan(exact) && std::isnan(actual) ? 0 : HUGE_VAL;
  if (std::signbit(actual) != std::signbit(exact)) return HUGE_VAL;
  if (std::isinf(actual) || std::isinf(exact)) return actual == static_cast<float>(exact) ? 0 : HUGE_VAL;
  return std::ldexp(std::abs(actual - exact), 23 - std::max(std::ilogb(exact), -126));
}

std::vector<float> compute(Isa isa, ScalarOp op, const std::vector<float>& a, const std::vector<float>& b) {
  const TileView arguments[] = {{reinterpret_cast<const std::byte*>(a.data())},
                                {reinterpret_cast<const std::byte*>(b.data())}};
  std::vector<float> result(a.size());
  auto* const to = reinterpret_cast<std::byte*>(result.data());
  if (const Chain chain{ChainForm{1, {Link::Sigmoid}}, {}, {}}; op == Sigmoid) {
    loops<ChainLoops>(isa).find(chain)(chain, arguments, to, 0, 1, std::ssize(a));
  } else {
    loops<ElementwiseLoops>(isa).find(op, DType::Float32)(arguments, to, 0, 1, std::ssize(a));
  }
  return result;
}

std::vector<float> edges() {
  std::vector<float> values;
  for (const float x : {0.0f,       1e-45f,     1e-38f, 0.5f,          1.0f,      2.0f,      3.0f,    4.0f,
                        12.0f,      14.5f,      87.0f,  88.72283f,     88.72284f, 89.41598f, 103.97f, 4096.0f,
                        8388607.0f, 8388609.0f, 1e30f,  3.4028235e38f, HUGE_VALF, NAN}) {
    values.insert(values.end(), {x, -x});
  }
  return values;
}

// Every `step`-th bit pattern, and the edges. Returns each instruction set's largest error.
std::vector<double> check_bound(const Bound& bound, uint64_t step) {
  constexpr size_t kBatch = 1 << 16;
  const std::vector<Isa> sets = instruction_sets();
  std::vector<double> worst(sets.size());
  std::vector<float> worst_at(sets.size());
  for (uint64_t bits = 0; bits <= UINT32_MAX;) {
    std::vector<float> x = edges();
    for (; x.size() < kBatch && bits <= UINT32_MAX; bits += step)
      x.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
    std::vector<double> exact(x.begin(), x.end());
    for (double& value : exact) value = bound.exact(value);
    for (size_t set = 0; set < sets.size(); ++set) {
      const std::vector<float> y = compute(sets[set], bound.op, x, x);
      for (size_t i = 0; i < x.size(); ++i) {
        const double error = error_of(y[i], exact[i]);
        if (error <= worst[set]) continue;
        worst[set] = error;
        worst_at[set] = x[i];
      }
    }
  }
  for (size_t set = 0; set < sets.size(); ++set) {
    INFO(cat(name_of(sets[set]), ": ", name_of(bound.op), " of ", worst_at[set]));
    CHECK(worst[set] <= bound.ulps);
  }
  return worst;
}

TEST_CASE("float32 functions keep their error bounds", "[cpu]") {
  for (const Bound& bound : kBounds) check_bound(bound, 16411);
}

// A few minutes: native_tests "[bounds]".
TEST_CASE("float32 functions keep their error bounds on a dense sweep", "[.bounds]") {
  for (const Bound& bound : kBounds) std::puts(cat(name_of(bound.op), " ", check_bound(bound, 61)).c_str());
}

TEST_CASE("float32 power is within an ULP", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(1);
  std::vector<float> x, y;
  for (const float a : edges()) {
    for (const float b : edges()) {
      x.push_back(a);
      y.push_back(b);
    }
  }
  for (int i = 0; i < 100000; ++i) {
    const double logarithm = source.uniform(-1, 1) * source.pick<double>({1e-5, 1, 149});
    const double exponent = source.uniform(-160, 135) / logarithm;
    x.push_back(static_cast<float>(std::exp2(logarithm)) * (i % 3 ? 1.0f : -1.0f));
    y.push_back(static_cast<float>(i % 2 ? exponent : std::round(exponent)));
  }
  const std::vector<float> result = compute(isa, Power, x, y);
  for (size_t i = 0; i < x.size(); ++i) {
    if (error_of(result[i], std::pow(double{x[i]}, double{y[i]})) <= 1) continue;
    FAIL(cat(name_of(isa), ": ", x[i], " to the ", y[i], " gave ", result[i]));
  }
  SUCCEED();
}

TEST_CASE("a lane's result does not depend on its neighbours", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(2);
  std::vector<float> calm(4096);
  for (size_t i = 0; i < calm.size(); ++i)
    calm[i] = static_cast<float>(source.uniform(i < 2048 ? 0 : -12, 12));
  std::vector<float> mixed = calm;
  for (size_t i = 0; i < mixed.size(); i += 2) mixed[i] = source.pick(edges());
  for (const Bound& bound : kBounds) {
    INFO(cat(name_of(isa), ": ", name_of(bound.op)));
    const std::vector<float> alone = compute(isa, bound.op, calm, calm),
                             among = compute(isa, bound.op, mixed, mixed);
    int differences = 0;
    for (size_t i = 1; i < calm.size(); i += 2)
      differences += std::bit_cast<int>(alone[i]) != std::bit_cast<int>(among[i]);
    CHECK(differences == 0);
  }
}

}  // namespace
}  // namespace sardonyx::cpu::rig
