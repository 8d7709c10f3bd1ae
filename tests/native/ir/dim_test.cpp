// Formulas give at other sizes what plain arithmetic gives, wherever their guards hold.
#include <random>

#include "ir/formula.h"
#include "testing.h"

namespace sardonyx::ir {
namespace {

Dim symbol(Formulas& formulas, int64_t value) { return formulas.symbol(Number::of(value), true).dim(); }

bool holds(const Formulas& formulas, int64_t a, int64_t b, std::vector<Number>& values) {
  const Number symbols[] = {Number::of(a), Number::of(b)};
  return formulas.evaluate(symbols, values);
}

// Static Dims take none of the algebra's paths, so the same steps on them are the oracle.
Dims random_program(unsigned seed, Dim a, Dim b) {
  std::mt19937 random(seed);
  Dims dims = {a, b, 2, -3, 12};
  for (int step = 0; step < 8; ++step) {
    const Dim x = dims[random() % dims.size()];
    const Dim y = dims[random() % dims.size()];
    switch (random() % 9) {
      case 0: dims.push_back(x + y); break;
      case 1: dims.push_back(x - y); break;
      case 2: dims.push_back(x * y % 100003); break;
      case 3: dims.push_back(x * dims[random() % 5] / y); break;
      case 4: dims.push_back(x % y); break;
      case 5: dims.push_back(min(x, y)); break;
      case 6: dims.push_back(max(x, y)); break;
      case 7: dims.push_back(x < y ? x : y + 1); break;
      default: dims.push_back(x == y ? x * 2 : y);
    }
  }
  return dims;
}

TEST_CASE("random formulas agree with plain arithmetic where their guards hold") {
  int reused = 0;
  for (unsigned seed = 0; seed < 400; ++seed) {
    Formulas formulas;
    const Dim a = symbol(formulas, seed % 5);
    const Dims traced = random_program(seed, a, symbol(formulas, seed % 7));
    std::vector<Number> values;
    REQUIRE(holds(formulas, seed % 5, seed % 7, values));
    for (int64_t pair = 0; pair < 49; ++pair) {
      if (!holds(formulas, pair / 7, pair % 7, values)) continue;
      ++reused;
      std::vector<int64_t> got;
      for (const Dim dim : traced) got.push_back(value_of(dim, values));
      CAPTURE(seed, pair);
      REQUIRE(got == hints(random_program(seed, pair / 7, pair % 7)));
    }
  }
  CHECK(reused > 400 * 10);
}

TEST_CASE("division rounds down") {
  CHECK((Dim(-7) / 2).is(-4));
  CHECK(ceil_divide(7, 2).is(4));
  CHECK((Dim(-7) % 2).is(1));
  CHECK((Dim(7) / 0).is(0));
}

TEST_CASE("algebra needs no guard") {
  Formulas formulas;
  const Dim batch = symbol(formulas, 12);
  const Dim length = symbol(formulas, 12);
  CHECK(same(batch * 12 * (length * 32), length * 384 * batch));
  CHECK(same(batch * 384 / 32, batch * 12));
  CHECK(same(batch + length - batch, length));
  CHECK_FALSE(same(batch, length));
  CHECK_FALSE(same(batch, 12));
  CHECK((batch >= 0 && batch != -1));
  CHECK(formulas.guard_count() == 0);
}

TEST_CASE("a comparison is remembered") {
  Formulas formulas;
  const Dim a = symbol(formulas, 5);
  const Dim b = symbol(formulas, 5);
  const Dim stride = b * 8;
  CHECK((a == b));
  CHECK(same(stride, a * 8));
  std::vector<Number> values;
  CHECK(holds(formulas, 9, 9, values));
  CHECK_FALSE(holds(formulas, 9, 8, values));
}

}  // namespace
}  // namespace sardonyx::ir
