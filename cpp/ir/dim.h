// Sizes and small values that know both what they are now and how they follow from the inputs.
//
// Arithmetic builds formulas. A comparison answers from the present values and records a guard, so the plan
// is reused only where the answer is the same. There is no implicit conversion to an integer.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/number.h"

namespace sardonyx::ir {

struct Formula;

class Dim {
 public:
  Dim(int64_t value = 0) : value_(value) {}
  Dim(int64_t value, const Formula* formula) : value_(value), formula_(formula) {}

  bool is_static() const { return formula_ == nullptr; }
  // Statically this number. Records nothing.
  bool is(int64_t value) const { return is_static() && value_ == value; }
  // The value, guarded: another value lowers the plan again.
  int64_t pin() const;
  // The present value, unguarded: only for messages, and for choices that are right at every size.
  int64_t hint() const { return value_; }
  // What it would be if every size that may vary were large. It is the same whatever sizes are traced, so a
  // choice that changes bits may rest on it with no guard.
  double typical() const;
  const Formula* formula() const { return formula_; }

 private:
  int64_t value_;
  const Formula* formula_ = nullptr;
};
using Dims = std::vector<Dim>;

Dim operator+(Dim a, Dim b);
Dim operator-(Dim a, Dim b);
Dim operator-(Dim a);
Dim operator*(Dim a, Dim b);
Dim operator/(Dim a, Dim b);  // rounds down; 0 for a zero divisor
Dim operator%(Dim a, Dim b);  // with the sign of the divisor
Dim ceil_divide(Dim a, Dim b);
Dim min(Dim a, Dim b);  // a formula, not a guard
Dim max(Dim a, Dim b);
Dim product(std::span<const Dim> dims);

bool operator==(Dim a, Dim b);
bool operator<(Dim a, Dim b);
inline bool operator>(Dim a, Dim b) { return b < a; }
inline bool operator<=(Dim a, Dim b) { return !(b < a); }
inline bool operator>=(Dim a, Dim b) { return !(a < b); }

// Whether the two are known to be equal wherever the plan is valid. Records nothing.
bool same(Dim a, Dim b);
bool same(const Dims& a, const Dims& b);

Dims to_dims(std::span<const int64_t> values);
std::vector<int64_t> hints(const Dims& dims);
std::vector<int64_t> pin(const Dims& dims);
std::string to_text(Dim dim);  // the present value

// A Dim's counterpart in any real dtype: one element of a tensor that shape arithmetic computes.
class Scalar {
 public:
  Scalar(Number value, const Formula* formula = nullptr) : value_(value), formula_(formula) {}
  Scalar(Dim dim) : value_(Number::of(dim.hint())), formula_(dim.formula()) {}

  DType dtype() const { return value_.dtype; }
  bool is_static() const { return formula_ == nullptr; }
  Number pin() const;
  Number hint() const { return value_; }
  const Formula* formula() const { return formula_; }
  Dim dim() const;  // cast to int64

 private:
  Number value_;
  const Formula* formula_;
};

Scalar apply(ScalarOp op, const std::vector<Scalar>& arguments);
Scalar cast(Scalar scalar, DType dtype, CastMode mode = {});

}  // namespace sardonyx::ir
