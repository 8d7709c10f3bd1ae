#include "ir/dim.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "core/error.h"
#include "ir/formula.h"

namespace sardonyx::ir {
namespace {

Formulas& owner(Dim a, Dim b) { return *(a.is_static() ? b : a).formula()->owner; }

bool is_nonnegative(Dim dim) { return dim.is_static() ? dim.hint() >= 0 : dim.formula()->nonnegative; }

// The function as it stands, with no algebra.
Scalar opaque(ScalarOp op, const std::vector<Scalar>& arguments) {
  Number values[3];
  Formulas* formulas = nullptr;
  for (size_t i = 0; i < arguments.size(); ++i) {
    values[i] = arguments[i].hint();
    if (!arguments[i].is_static()) formulas = arguments[i].formula()->owner;
  }
  const Number value = evaluate(op, std::span(values).first(arguments.size()));
  return formulas ? formulas->function(op, arguments, value) : Scalar(value);
}

Dim arithmetic(ScalarOp op, Dim a, Dim b) {
  if (a.is_static() && b.is_static()) {
    const auto x = static_cast<uint64_t>(a.hint());
    const auto y = static_cast<uint64_t>(b.hint());
    return static_cast<int64_t>(op == ScalarOp::Add ? x + y : op == ScalarOp::Subtract ? x - y : x * y);
  }
  if (b.is(op == ScalarOp::Multiply ? 1 : 0)) return a;
  Formulas& formulas = owner(a, b);
  Polynomial left = formulas.to_polynomial(a);
  const Polynomial right = formulas.to_polynomial(b);
  Polynomial result = op == ScalarOp::Multiply ? multiply(left, right)
                                               : add(std::move(left), right, op == ScalarOp::Add ? 1 : -1);
  return is_small(result) ? formulas.from_polynomial(std::move(result)) : opaque(op, {a, b}).dim();
}

// a / b, where b is one term that divides every term of a.
std::optional<Dim> exact_quotient(Dim a, Dim b) {
  if (b.is(1)) return a;
  if (a.is_static() || b.hint() <= 0) return std::nullopt;
  Formulas& formulas = owner(a, b);
  const Polynomial divisor = formulas.to_polynomial(b);
  if (divisor.size() != 1 || divisor[0].coefficient <= 0) return std::nullopt;
  Polynomial quotient;
  for (Monomial term : formulas.to_polynomial(a)) {
    if (term.coefficient % divisor[0].coefficient != 0) return std::nullopt;
    term.coefficient /= divisor[0].coefficient;
    for (const int factor : divisor[0].factors) {
      const auto found = std::find(term.factors.begin(), term.factors.end(), factor);
      if (found == term.factors.end()) return std::nullopt;
      term.factors.erase(found);
    }
    quotient = add(std::move(quotient), {term});
  }
  // Cancelling is right only where the divisor is not zero and the product does not wrap.
  if (!formulas.guard_against_wrapping(a) || b == 0) return std::nullopt;
  return formulas.from_polynomial(std::move(quotient));
}

Scalar truth(bool value) { return Number{DType::Bool, value}; }

// What algebra can say of a function of two int64 values, at least one of them a formula.
std::optional<Scalar> simplify(ScalarOp op, Dim a, Dim b) {
  switch (op) {
    case ScalarOp::Add:
    case ScalarOp::Subtract:
    case ScalarOp::Multiply: return arithmetic(op, a, b);
    case ScalarOp::Divide: return exact_quotient(a, b);
    case ScalarOp::Remainder:
    case ScalarOp::Modulo: return exact_quotient(a, b) ? std::optional<Scalar>(Dim(0)) : std::nullopt;
    case ScalarOp::Equal: {
      if (same(a, b)) return truth(true);
      const Dim gap = a - b;
      if (gap.is_static() || is_nonnegative(gap - 1) || is_nonnegative(-gap - 1)) return truth(gap.is(0));
      return opaque(ScalarOp::Equal, {gap, Dim(0)});
    }
    case ScalarOp::Less:
      if (same(a, b) || (is_nonnegative(a) && b.is_static() && b.hint() <= 0)) return truth(false);
      if (is_nonnegative(b) && a.is_static() && a.hint() < 0) return truth(true);
      return std::nullopt;
    case ScalarOp::Minimum:
    case ScalarOp::Maximum:
      if (same(a, b)) return a;
      if (is_nonnegative(a) && b.is_static() && b.hint() <= 0) return op == ScalarOp::Maximum ? a : b;
      if (is_nonnegative(b) && a.is_static() && a.hint() <= 0) return op == ScalarOp::Maximum ? b : a;
      return std::nullopt;
    default: return std::nullopt;
  }
}

}  // namespace

Scalar apply(ScalarOp op, const std::vector<Scalar>& arguments) {
  const Scalar& first = arguments.front();
  const Scalar& last = arguments.back();
  if (op == ScalarOp::Select && first.is_static()) return arguments[first.hint().bits ? 1 : 2];
  if (arguments.size() == 2 && first.dtype() == DType::Int64 && !(first.is_static() && last.is_static())) {
    if (const auto simpler = simplify(op, first.dim(), last.dim())) return *simpler;
  }
  if (op == ScalarOp::Negate && first.dtype() == DType::Int64) return -first.dim();
  if (op == ScalarOp::Abs && first.dtype() == DType::Int64 && is_nonnegative(first.dim())) return first;
  return opaque(op, arguments);
}

Scalar cast(Scalar scalar, DType dtype, CastMode mode) {
  if (scalar.dtype() == dtype) return scalar;
  const Number value = convert(scalar.hint(), dtype, mode);
  return scalar.is_static() ? Scalar(value)
                            : scalar.formula()->owner->function(ScalarOp::Cast, {scalar}, value, mode);
}

Number Scalar::pin() const {
  if (formula_) formula_->owner->guard(formula_);
  return value_;
}

Dim Scalar::dim() const {
  const Scalar wide = cast(*this, DType::Int64);
  return {wide.value_.bits, wide.formula_};
}

int64_t Dim::pin() const {
  if (formula_) {
    formula_->owner->guard(formula_);
    formula_->owner->note_equal(*this, value_);
  }
  return value_;
}

double Dim::typical() const {
  if (!formula_) return static_cast<double>(value_);
  constexpr double kLargeSize = 1 << 20;
  double sum = 0;
  for (const Monomial& term : formula_->owner->to_polynomial(*this))
    sum += static_cast<double>(term.coefficient) * std::pow(kLargeSize, term.factors.size());
  return sum;
}

Dim operator+(Dim a, Dim b) { return arithmetic(ScalarOp::Add, a, b); }
Dim operator-(Dim a, Dim b) { return arithmetic(ScalarOp::Subtract, a, b); }
Dim operator-(Dim a) { return Dim(0) - a; }
Dim operator*(Dim a, Dim b) { return arithmetic(ScalarOp::Multiply, a, b); }
Dim operator%(Dim a, Dim b) { return apply(ScalarOp::Modulo, {a, b}).dim(); }
Dim operator/(Dim a, Dim b) { return apply(ScalarOp::Divide, {a - a % b, b}).dim(); }
Dim ceil_divide(Dim a, Dim b) { return -(-a / b); }
Dim min(Dim a, Dim b) { return apply(ScalarOp::Minimum, {a, b}).dim(); }
Dim max(Dim a, Dim b) { return apply(ScalarOp::Maximum, {a, b}).dim(); }

Dim product(std::span<const Dim> dims) {
  Dim result = 1;
  for (const Dim dim : dims) result = dim * result;
  return result;
}

bool operator==(Dim a, Dim b) {
  if (a.is_static() && b.is_static()) return a.hint() == b.hint();
  const bool equal = apply(ScalarOp::Equal, {a, b}).pin().bits != 0;
  if (equal) owner(a, b).note_equal(a, b);
  return equal;
}

bool operator<(Dim a, Dim b) {
  if (a.is_static() && b.is_static()) return a.hint() < b.hint();
  return apply(ScalarOp::Less, {a, b}).pin().bits != 0;
}

bool same(Dim a, Dim b) {
  if (a.hint() != b.hint()) return false;
  if (a.formula() == b.formula()) return true;
  const Dim gap = a - b;
  return gap.is_static() || owner(a, b).is_guarded_zero(gap) || owner(a, b).is_guarded_zero(-gap);
}

bool same(const Dims& a, const Dims& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](Dim x, Dim y) { return same(x, y); });
}

Dims to_dims(std::span<const int64_t> values) { return {values.begin(), values.end()}; }

std::vector<int64_t> hints(const Dims& dims) {
  std::vector<int64_t> values;
  for (const Dim dim : dims) values.push_back(dim.hint());
  return values;
}

std::vector<int64_t> pin(const Dims& dims) {
  for (const Dim dim : dims) dim.pin();
  return hints(dims);
}

std::string to_text(Dim dim) { return std::to_string(dim.hint()); }

}  // namespace sardonyx::ir
