#include "ir/formula.h"

#include <algorithm>

namespace sardonyx::ir {
namespace {

// Room for the offset of a slice along every axis of a tensor with several dynamic ones.
constexpr size_t kMaxTerms = 16;
constexpr size_t kMaxDegree = 12;

int64_t wrapping_add(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}
int64_t wrapping_multiply(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}

void add_term(Polynomial& sum, Monomial term) {
  auto place =
      std::find_if(sum.begin(), sum.end(), [&](const Monomial& t) { return t.factors >= term.factors; });
  if (place != sum.end() && place->factors == term.factors) {
    place->coefficient = wrapping_add(place->coefficient, term.coefficient);
  } else {
    place = sum.insert(place, std::move(term));
  }
  if (place->coefficient == 0) sum.erase(place);
}

template <class Lookup>
int64_t sum_terms(const Polynomial& terms, Lookup value_by_id) {
  int64_t sum = 0;
  for (const Monomial& term : terms) {
    int64_t product = term.coefficient;
    for (const int factor : term.factors) product = wrapping_multiply(product, value_by_id(factor));
    sum = wrapping_add(sum, product);
  }
  return sum;
}

template <class Lookup>
bool wraps(const Polynomial& terms, Lookup value_by_id) {
  int64_t sum = 0;
  for (const Monomial& term : terms) {
    int64_t product = term.coefficient;
    for (const int factor : term.factors) {
      if (__builtin_mul_overflow(product, value_by_id(factor), &product)) return true;
    }
    if (__builtin_add_overflow(sum, product, &sum)) return true;
  }
  return false;
}

std::string definition_of(const Formula& formula) {
  std::vector<int64_t> words = {static_cast<int64_t>(formula.kind),
                                static_cast<int64_t>(formula.value.dtype),
                                formula.value.bits,
                                formula.symbol,
                                static_cast<int64_t>(formula.op),
                                formula.mode.saturate,
                                static_cast<int64_t>(formula.mode.round)};
  words.insert(words.end(), formula.arguments.begin(), formula.arguments.end());
  for (const Monomial& term : formula.terms) {
    words.push_back(term.coefficient);
    words.push_back(static_cast<int64_t>(term.factors.size()));
    words.insert(words.end(), term.factors.begin(), term.factors.end());
  }
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
}

}  // namespace

Polynomial add(Polynomial a, const Polynomial& b, int64_t b_times) {
  for (const Monomial& term : b) add_term(a, {wrapping_multiply(term.coefficient, b_times), term.factors});
  return a;
}

Polynomial multiply(const Polynomial& a, const Polynomial& b) {
  Polynomial result;
  for (const Monomial& left : a) {
    for (const Monomial& right : b) {
      Monomial term{wrapping_multiply(left.coefficient, right.coefficient), left.factors};
      term.factors.insert(term.factors.end(), right.factors.begin(), right.factors.end());
      std::sort(term.factors.begin(), term.factors.end());
      add_term(result, std::move(term));
    }
  }
  return result;
}

bool is_small(const Polynomial& terms) {
  return terms.size() <= kMaxTerms && std::all_of(terms.begin(), terms.end(), [](const Monomial& t) {
           return t.factors.size() <= kMaxDegree;
         });
}

const Formula* Formulas::intern(Formula formula) {
  const Formula*& entry = by_definition_[definition_of(formula)];
  if (!entry) {
    formula.owner = this;
    formula.id = static_cast<int>(formulas_.size());
    entry = &formulas_.emplace_back(std::move(formula));
  }
  return entry;
}

const Formula* Formulas::formula_of(Scalar scalar) {
  return scalar.is_static() ? intern({.kind = Formula::Kind::Literal, .value = scalar.hint()})
                            : scalar.formula();
}

Scalar Formulas::symbol(Number value, bool nonnegative) {
  return {value, intern({.kind = Formula::Kind::Symbol,
                         .value = value,
                         .nonnegative = nonnegative,
                         .symbol = symbol_count_++})};
}

Scalar Formulas::function(ScalarOp op, const std::vector<Scalar>& arguments, Number value, CastMode mode) {
  Formula formula{.kind = Formula::Kind::Function, .value = value, .op = op, .mode = mode};
  for (size_t i = 0; i < arguments.size(); ++i) formula.arguments[i] = formula_of(arguments[i])->id;
  return {value, intern(std::move(formula))};
}

Dim Formulas::from_polynomial(Polynomial terms) {
  const int64_t value = sum_terms(terms, [&](int id) { return formulas_[id].value.bits; });
  if (terms.empty() || terms.back().factors.empty()) return value;
  if (terms.size() == 1 && terms[0].coefficient == 1 && terms[0].factors.size() == 1) {
    return {value, &formulas_[terms[0].factors[0]]};
  }
  // Large coefficients, such as Slice's "to the end", may wrap.
  bool nonnegative = true;
  for (const Monomial& term : terms) {
    nonnegative &= term.coefficient > 0 && term.coefficient <= INT32_MAX;
    for (const int factor : term.factors) nonnegative &= formulas_[factor].nonnegative;
  }
  return {value, intern({.kind = Formula::Kind::Polynomial,
                         .value = Number::of(value),
                         .nonnegative = nonnegative && value >= 0,
                         .terms = std::move(terms)})};
}

Polynomial Formulas::to_polynomial(Dim dim) const {
  const Formula* formula = dim.formula();
  while (formula && formula->known_equal) formula = formula->known_equal;
  if (!formula || formula->kind == Formula::Kind::Literal) return add({}, {{dim.hint(), {}}});
  if (formula->kind != Formula::Kind::Polynomial) return {{1, {formula->id}}};

  Polynomial sum;
  for (const Monomial& term : formula->terms) {
    Polynomial expanded = {{term.coefficient, {}}};
    for (const int id : term.factors) {
      expanded = multiply(expanded, to_polynomial({formulas_[id].value.bits, &formulas_[id]}));
      if (!is_small(expanded)) return formula->terms;
    }
    sum = add(std::move(sum), expanded);
  }
  return sum;
}

void Formulas::guard(const Formula* formula) {
  if (!formula->guarded) guards_.push_back(formula->id);
  formulas_[formula->id].guarded = true;
}

bool Formulas::guard_against_wrapping(Dim dim) {
  const Polynomial terms = to_polynomial(dim);
  if (wraps(terms, [&](int id) { return formulas_[id].value.bits; })) return false;
  if (const Formula* formula = from_polynomial(terms).formula()) formulas_[formula->id].must_not_wrap = true;
  return true;
}

void Formulas::note_equal(Dim a, Dim b) {
  a = from_polynomial(to_polynomial(a));
  b = from_polynomial(to_polynomial(b));
  if (a.is_static() || (!b.is_static() && b.formula()->id > a.formula()->id)) std::swap(a, b);
  if (a.formula() == b.formula() || a.formula()->kind == Formula::Kind::Polynomial) return;
  const Formula* earlier = formula_of(b);
  formulas_[a.formula()->id].known_equal = earlier;
}

bool Formulas::is_guarded_zero(Dim dim) {
  return function(ScalarOp::Equal, {dim, Dim(0)}, {DType::Bool, dim.hint() == 0}).formula()->guarded &&
         dim.hint() == 0;
}

bool Formulas::evaluate(std::span<const Number> symbols, std::vector<Number>& values) const {
  values.resize(formulas_.size());
  for (const Formula& formula : formulas_) {
    Number& value = values[formula.id];
    switch (formula.kind) {
      case Formula::Kind::Literal: value = formula.value; break;
      case Formula::Kind::Symbol: value = symbols[formula.symbol]; break;
      case Formula::Kind::Polynomial:
        value = Number::of(sum_terms(formula.terms, [&](int id) { return values[id].bits; }));
        if (formula.nonnegative && value.bits < 0) return false;
        if (formula.must_not_wrap && wraps(formula.terms, [&](int id) { return values[id].bits; }))
          return false;
        break;
      case Formula::Kind::Function: {
        const auto [a, b, c] = formula.arguments;
        const Number arguments[] = {values[a], values[b], values[c]};
        value = formula.op == ScalarOp::Cast
                    ? convert(values[a], formula.value.dtype, formula.mode)
                    : sardonyx::evaluate(formula.op, std::span(arguments).first(arity(formula.op)));
      }
    }
    if (formula.guarded && value != formula.value) return false;
  }
  return true;
}

}  // namespace sardonyx::ir
