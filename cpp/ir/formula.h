// A plan's host scalar program: formulas over symbols, and the guards that say where the plan is valid.
#pragma once

#include <array>
#include <deque>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/dim.h"

namespace sardonyx::ir {

class Formulas;

struct Monomial {
  int64_t coefficient = 0;
  std::vector<int> factors;  // ids of formulas that are not polynomials, sorted
  bool operator==(const Monomial&) const = default;
};
// Sorted by factors, without zero terms: sizes that are equal as polynomials are equal as data, which is
// how views prove that they are contiguous. Arithmetic wraps, as int64 does in a model.
using Polynomial = std::vector<Monomial>;

struct Formula {
  enum class Kind : uint8_t { Literal, Symbol, Polynomial, Function };
  Kind kind;
  Number value;  // while tracing
  bool nonnegative = false;
  int symbol = -1;
  Polynomial terms;
  ScalarOp op = ScalarOp::Constant;
  CastMode mode;
  std::array<int, 3> arguments{};

  Formulas* owner = nullptr;
  int id = 0;  // a formula refers only to lower ids
  bool guarded = false;
  bool must_not_wrap = false;
  const Formula* known_equal = nullptr;  // by a guard; a literal or an earlier formula
};

class Formulas {
 public:
  // A value that each run supplies. Symbols are numbered in the order in which they are made.
  Scalar symbol(Number value, bool nonnegative);
  Scalar function(ScalarOp op, const std::vector<Scalar>& arguments, Number value, CastMode mode = {});
  Dim from_polynomial(Polynomial terms);
  Polynomial to_polynomial(Dim dim) const;  // with what the guards have shown to be equal substituted

  // Makes the plan valid only where the formula has its present value.
  void guard(const Formula* formula);
  // Makes it valid only where the polynomial does not overflow. False, with no guard, if it does now.
  bool guard_against_wrapping(Dim dim);
  void note_equal(Dim a, Dim b);  // after a guard has said so
  bool is_guarded_zero(Dim dim);

  size_t guard_count() const { return guards_.size(); }
  // Computes every formula, by id, and says whether the guards hold. Every function is total.
  bool evaluate(std::span<const Number> symbols, std::vector<Number>& values) const;

 private:
  const Formula* intern(Formula formula);
  const Formula* formula_of(Scalar scalar);

  std::deque<Formula> formulas_;
  std::unordered_map<std::string, const Formula*> by_definition_;
  std::vector<int> guards_;
  int symbol_count_ = 0;
};

Polynomial add(Polynomial a, const Polynomial& b, int64_t b_times = 1);
Polynomial multiply(const Polynomial& a, const Polynomial& b);
// Past this a formula stays opaque, so that repeated products cannot blow up.
bool is_small(const Polynomial& terms);

inline int64_t value_of(Dim dim, std::span<const Number> values) {
  return dim.is_static() ? dim.hint() : values[dim.formula()->id].bits;
}
inline Number value_of(Scalar scalar, std::span<const Number> values) {
  return scalar.is_static() ? scalar.hint() : values[scalar.formula()->id];
}

}  // namespace sardonyx::ir
