// Runs one primitive on host tensors, and makes tensors with awkward strides to run it on.
#pragma once

#include <functional>
#include <random>

#include "ir/primitives.h"
#include "targets/cpu/instruction_sets.h"
#include "targets/cpu/kernel.h"

namespace sardonyx::cpu::rig {

std::vector<DType> real_dtypes();

// Elements by their row-major position.
Number get(const Tensor& tensor, int64_t position);
void set(const Tensor& tensor, int64_t position, Number number);
Shape coordinates(const Shape& shape, int64_t position);
// Equal, or both NaN.
bool agree(Number a, Number b);
// Requires that every element agrees with its definition.
void expect(const Tensor& actual, const std::function<Number(int64_t position)>& definition);

class Source {
 public:
  explicit Source(unsigned seed) : engine_(seed) {}

  int64_t between(int64_t low, int64_t high);  // inclusive
  double uniform(double low, double high);
  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[between(0, std::ssize(choices) - 1)];
  }
  // Extents on both sides of a vector's length, with at most about `most` elements.
  Shape shape(int rank, int64_t most);
  // Half of them are dense. The others have axes that are permuted, flipped, stepped or broadcast.
  Tensor tensor(DType dtype, const Shape& shape, const std::function<Number()>& element);
  // Of small integers, whose sums are exact in any order. With `specials`, some floats are NaN or infinite.
  Tensor small_integers(DType dtype, const Shape& shape, bool specials = false);

 private:
  std::mt19937 engine_;
};

struct Call {
  std::shared_ptr<const ir::Primitive> primitive;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  ir::Program program;
  std::vector<Tensor> operands;  // one without a buffer is an index that starts at kFirstIndex
  Shape sizes;
};
constexpr int64_t kFirstIndex = 1000;

Argument argument_for(const Tensor& tensor);
// Runs it on one thread and on three, and requires the same bits of both.
void run(const Call& call, Isa isa);

}  // namespace sardonyx::cpu::rig
