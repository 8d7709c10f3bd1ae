// Runs one MatMul or Conv node on the CPU target, and checks it against sums that a test worked out plainly.
#pragma once

#include <functional>

#include "ir/primitives.h"
#include "targets/cpu/instruction_sets.h"
#include "targets/cpu/kernel.h"

namespace sardonyx::cpu::testing {

// Seeded whole numbers, small enough that every dtype holds them and every sum of products is exact.
// `order` lists the axes from the outermost in memory; `gap` elements follow each innermost run.
Tensor small_integers(DType dtype, const Shape& shape, const std::vector<int>& order = {}, int64_t gap = 0);
Tensor fractions(const Shape& shape);  // float32, where the order of a sum shows
double element(const Tensor& tensor, const Shape& index);
void set_element(const Tensor& tensor, const Shape& index, double value);
void for_each_index(const Shape& shape, const std::function<void(const Shape&)>& visit);

enum class Ending : uint8_t {
  None,
  BiasResidualClamp,  // all in registers
  BiasThenAbs,        // begun in registers
  UnevenResidual,     // an addend that the registers cannot follow
  Float64,            // a result of another width
  RoundedClamp,       // float32 sums: to bfloat16, then clamped
  RoundedResidual,    // float32 sums: to float16, plus a float16 residual
};

struct ProductRig {
  std::shared_ptr<const ir::Primitive> primitive;
  Tensor a;
  Tensor b;
  Shape result;
  Shape sizes;
  bool constant = true;  // whether b is
  Ending ending = Ending::None;

  Tensor run(Isa isa, int threads, std::string* description = nullptr) const;
  // On every instruction set. Results that are not finite must be so in the same way.
  void check(const std::function<double(const Shape&)>& sum_at, double tolerance = 0) const;
  void check_same_bits_on_any_threads() const;
};

}  // namespace sardonyx::cpu::testing
