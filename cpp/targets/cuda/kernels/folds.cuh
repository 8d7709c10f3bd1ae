// The ways to combine many elements into one. Each is associative and commutative, up to rounding.
//
// start() gives the state of no elements, from the bits of the identity; lift() that of one element.
#pragma once

#include "targets/cuda/kernels/walk.cuh"

namespace sardonyx::cuda::kernels {

inline float minus_infinity() { return -reinterpret<float>(formats::kFloatInfinity); }

template <ScalarOp Op, class T>
struct Fold {
  using State = T;
  using Result = T;
  static T start(Word identity) { return from_bits<T>(identity); }
  static T lift(T element, Word /*position*/) { return element; }
  static T combine(T a, T b) { return apply_scalar<Op>(a, b); }
  static T finish(T state, Word /*count*/) { return state; }
};

template <class T>
using Sum = Fold<ScalarOp::Add, T>;
template <class T>
using Product = Fold<ScalarOp::Multiply, T>;
template <class T>
using Max = Fold<ScalarOp::Maximum, T>;
template <class T>
using Min = Fold<ScalarOp::Minimum, T>;

template <class T>
struct Mean : Sum<T> {
  static T finish(T sum, Word count) { return apply_scalar<ScalarOp::Divide>(sum, T(count)); }
};

template <class T>
struct LogSumExp : Sum<T> {
  static T combine(T a, T b) {
    const T gap = a == b ? T(0) : apply_scalar<ScalarOp::Abs>(a - b);  // equal infinities have none
    return Max<T>::combine(a, b) + apply_scalar<ScalarOp::Log1p>(apply_scalar<ScalarOp::Exp>(-gap));
  }
};

template <class T, bool Largest, bool LastOfTies>
struct Extreme {
  struct State {
    T value;
    Word position;  // -1 for none
  };
  using Result = formats::Int64;
  static State start(Word) { return {T(0), -1}; }
  static State lift(T element, Word position) { return {element, position}; }
  static State combine(State a, State b) {
    const bool b_comes_first = LastOfTies ? b.position > a.position : b.position < a.position;
    const bool b_wins = beats(b.value, a.value) || (b_comes_first && !beats(a.value, b.value));
    return a.position < 0 || (b.position >= 0 && b_wins) ? b : a;
  }
  static Result finish(State state, Word) { return state.position; }

  static bool beats(T a, T b) { return (Largest ? a > b : a < b) || (a != a && b == b); }
};

}  // namespace sardonyx::cuda::kernels
