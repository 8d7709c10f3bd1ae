// Operators that draw random numbers. Each number is a function of a key and its position, so a seed gives
// the same tensor on every target and at any thread count.
#include <numbers>
#include <random>

#include "ops/elements.h"
#include "ops/node.h"

namespace sardonyx::ops {
namespace {

Value key_of(const Node& node) {
  if (!node.has("seed")) return node.entropy();
  return scalar(Number{DType::UInt64, Number::of(node.real("seed")).bits});
}

// In [0, 1), with every bit of a float32 or a float64. Each stream is independent of the other.
Value uniform(Value key, const Dims& shape, DType dtype, int stream = 0) {
  const int digits = dtype == DType::Float64 ? 53 : 24;
  const Value counter = cast(reshape(arange(product(shape)), shape) * 2 + stream, DType::UInt64);
  const Value bits = map(ScalarOp::ShiftRight, {map(ScalarOp::Random, {key, counter}), 64 - digits});
  return cast(bits, dtype) * (1.0 / static_cast<double>(int64_t{1} << digits));
}

// From the attributes, or else like the input.
TensorType type_to_draw(const Node& node) {
  const Value like = node.optional_input(0);
  const DType dtype = node.dtype("dtype", like ? like.dtype() : DType::Float32);
  require(is_float(dtype), "dtype must be a float type, got ", dtype);
  if (like) return {dtype, like.shape()};
  element_count(node.integers("shape"));
  return {dtype, to_dims(node.integers("shape"))};
}

Results random_uniform(Node& node) {
  const auto [dtype, shape] = type_to_draw(node);
  const double low = node.real("low", 0), high = node.real("high", 1);
  const Value unit = uniform(key_of(node), shape, compute_type(dtype));
  // In halves, since the width of the range may overflow.
  const Value drawn = cast((unit * ((high - low) / 2) + low / 2) * 2, dtype);
  // Rounding may reach the end that is left out.
  return where(equal(drawn, high), low, drawn);
}

Results random_normal(Node& node) {
  const auto [dtype, shape] = type_to_draw(node);
  const Value key = key_of(node);
  const Value radius = sqrt(-2 * log(1 - uniform(key, shape, compute_type(dtype), 0)));
  const Value angle = 2 * std::numbers::pi * uniform(key, shape, compute_type(dtype), 1);
  return cast(radius * map(ScalarOp::Cos, {angle}) * node.real("scale", 1) + node.real("mean", 0), dtype);
}

Results bernoulli(Node& node) {
  const Value chance = widen(node.input(0));
  const Value drawn = less(uniform(key_of(node), chance.shape(), chance.dtype()), chance);
  return cast(drawn, node.dtype("dtype", node.input(0).dtype()));
}

// A binary search of each row's cumulative weights, for all samples at once.
Results multinomial(Node& node) {
  const Value logits = cast(node.input(0), DType::Float64);
  require(logits.rank() == 2 && logits.dim(1) > 0, "the input must be [batch, classes], got ", node.input(0));
  const DType dtype = node.dtype("dtype", DType::Int32);
  require(dtype == DType::Int32 || dtype == DType::Int64, "dtype must be int32 or int64, got ", dtype);
  const int64_t samples = node.integer("sample_size", 1);
  require(samples >= 0, "sample_size must not be negative, got ", samples);
  const Dim batch = logits.dim(0), classes = logits.dim(1);
  const Value cumulative = prefix(Reduction::Sum, exp(logits - reduce(Reduction::Max, logits, {1}, true)), 1);
  const Value goal =
      uniform(key_of(node), {batch, samples}, DType::Float64) * slice(cumulative, 1, classes - 1, 1);
  const Value rows = broadcast_to(unsqueeze(cumulative, 1), {batch, samples, classes});
  int64_t leap = 1;
  while (2 * leap < classes) leap *= 2;
  Value passed = full({batch, samples}, 0, DType::Int64);
  for (; leap > 0; leap /= 2) {
    const Value further = minimum(passed + leap, classes);
    passed = where(less_equal(gather(rows, {further - 1}), goal), further, passed);
  }
  return cast(passed, dtype);
}

// The doubles of MT19937's reference code, which ONNX's own tests expect of a seeded Dropout.
Value twisted_uniform(int64_t seed, const Dims& shape) {
  const auto draw = [seed](std::span<const Tensor>, std::span<const Tensor> outputs, StringPool&) {
    std::mt19937 generator(static_cast<uint32_t>(seed));
    for (double& number : outputs[0].elements<double>()) {
      const uint64_t high = generator() >> 5;
      number = static_cast<double>(high << 26 | generator() >> 6) * 0x1p-53;
    }
  };
  return on_host("MersenneTwister", {}, {{DType::Float64, shape}}, draw)[0];
}

Results dropout(Node& node) {
  const Value x = node.input(0);
  const DType mask_type = node.version() < 10 ? x.dtype() : DType::Bool;
  const Value mode = node.optional_input(2);
  const bool training = node.version() < 7 ? !node.flag("is_test")
                                           : mode && holds(node.read(only_element(mode, "training_mode"))[0]);
  const double default_ratio = node.real("ratio", 0.5);
  const int64_t seed = node.integer("seed", 0);
  if (!training) return {x, full(x.shape(), 1, mask_type)};

  const Scalar ratio = node.optional_input(1)
                           ? cast(node.read(only_element(node.input(1), "ratio"))[0], DType::Float64)
                           : Number::of(default_ratio);
  require(holds(apply(ScalarOp::LessEqual, {Number::of(0.0), ratio})) &&
              holds(apply(ScalarOp::Less, {ratio, Number::of(1.0)})),
          "ratio must be in [0, 1), got ", ratio.hint().real());
  const Value drawn = node.has("seed") ? twisted_uniform(seed, x.shape())
                                       : uniform(node.entropy(), x.shape(), DType::Float32);
  const Value kept = greater_equal(drawn, ratio), wide = widen(x);
  const Value scale = cast(1 / (1 - scalar(ratio)), wide.dtype());
  return {cast(wide * cast(kept, wide.dtype()) * scale, x.dtype()), cast(kept, mask_type)};
}

const Family kRandomFamily("", {
                                   {"Bernoulli", bernoulli},
                                   {"Dropout", dropout, 0b010},
                                   {"Multinomial", multinomial},
                                   {"RandomNormal", random_normal},
                                   {"RandomNormalLike", random_normal},
                                   {"RandomUniform", random_uniform},
                                   {"RandomUniformLike", random_uniform},
                               });

}  // namespace
}  // namespace sardonyx::ops
