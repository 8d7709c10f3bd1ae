// Attention, as exporters spell it out: MatMul(Softmax(scale * MatMul(Q, K) + bias + mask), V), where the
// scale may also sit on Q and K, a tanh may cap the scores, and NaN weights may be replaced by zero.
#include <cmath>

#include "ir/builder.h"
#include "ir/finite.h"
#include "ir/fused/attention.h"
#include "ir/fused/rows.h"
#include "passes/matching.h"

namespace sardonyx::passes {

using namespace ir;
using enum ScalarOp;

namespace {

constexpr double kLargestCap = 1 << 16;
// Beyond this or its reciprocal, the scales' product may overflow or vanish where no step of the model does.
constexpr double kLargestScoreScale = 0x1p40, kLargestFactorScale = 0x1p20;

// Looks past an operator's own rounding to `stored`, the dtype of the attention's tensors: the primitive
// rounds once, at its end. Any other cast is part of the model's result.
Value unrounded(Value x, DType stored) {
  return x.dtype() == stored && is_rounded_result(x) ? arguments_of(x, Cast)[0] : x;
}

bool is_uniform(Value x) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!is_broadcast(x, axis)) return false;
  }
  return x.size() != 0;
}

// Takes one scalar factor or divisor off x, into `scale`. With `bound`, it takes only one that is known to
// lie between that and its reciprocal.
Value unscaled(Value x, Value& scale, std::optional<double> bound = {}) {
  const auto taken = [&](Value tensor, Value uniform, ScalarOp op) -> Value {
    if (!is_uniform(uniform)) return {};
    const Value number = cast(strided(uniform, {}, {}, uniform.offset()), scale.dtype());
    if (bound && !is_known_within(op == Divide ? 1 / number : number, 1 / *bound, *bound)) return {};
    scale = map(op, {scale, number});
    return tensor;
  };
  const Values quotient = arguments_of(x, Divide);
  const Value rest =
      quotient.empty()
          ? either_order(x, Multiply,
                         [&](Value tensor, Value factor) { return taken(tensor, factor, Multiply); })
          : taken(quotient[0], quotient[1], Divide);
  return rest ? rest : x;
}

// The node of type P whose result x is, with at most the batch axes regrouped.
template <class P>
const Node* batched_producer(Value x) {
  const Node* node = producer_of<P>(x);
  if (!node || !is_whole(x) || node->outputs[0].rank() < 2) return nullptr;
  const Value result = node->outputs[0];
  return same(result.dim(-1), x.dim(-1)) && same(result.dim(-2), x.dim(-2)) ? node : nullptr;
}

// p, if x is Where(IsNaN(p), 0, p).
Value before_nan_removal(Value x) {
  const Values choice = arguments_of(x, Select);
  if (choice.empty() || !is_constant(choice[1], 0)) return {};
  const Values is_number = arguments_of(choice[0], Not);
  const Values compared = is_number.empty() ? Values() : arguments_of(is_number[0], Equal);
  return !compared.empty() && same(compared[0], choice[2]) && same(compared[1], choice[2]) ? choice[2]
                                                                                           : Value();
}

// heads[B, H, T, D] without the copy that repeated each head for its group of queries; else absent.
Value unrepeated(Value heads) {
  const Node* node = producer_of<Copy>(heads);
  if (!node || node->inputs.size() != 1 || node->inputs[0].rank() != 5) return {};
  const Value source = node->inputs[0];
  if (!is_broadcast(source, 2) || !is_whole(node->outputs[0]) ||
      !same(source.dim(1) * source.dim(2), heads.dim(1)))
    return {};
  const Value grouped = view_through(unflatten(heads, 1, {source.dim(1), source.dim(2)}), source);
  return grouped && is_broadcast(grouped, 2) && source.dim(2) > 0 ? select(grouped, 2, 0) : Value();
}

struct Scores {
  const Node* product = nullptr;
  Value scale;
  double softcap = 0;
  Value bias, mask;
  explicit operator bool() const { return product != nullptr; }
};

// The argument of the tanh, if x is that times a positive number, which becomes `softcap`.
Value uncapped(Value x, double& softcap, DType stored) {
  return either_order(x, Multiply, [&](Value bounded, Value factor) -> Value {
    const std::optional<Number> limit = uniform_constant(factor);
    const Values argument = arguments_of(unrounded(bounded, stored), Tanh);
    if (argument.empty() || !limit || !(limit->real() >= 1 && limit->real() <= kLargestCap)) return {};
    softcap = limit->real();
    return argument[0];
  });
}

Scores match_scores(Value x, DType accumulator, DType stored) {
  Scores scores{.scale = scalar(1, accumulator)};
  x = unrounded(x, stored);
  if (const Value inner = uncapped(x, scores.softcap, stored)) {
    scores.scale = scores.scale * scores.softcap;
    x = unrounded(unscaled(unrounded(inner, stored), scores.scale), stored);
  }
  scores.product = batched_producer<MatMul>(unrounded(unscaled(x, scores.scale), stored));
  return scores;
}

// `inner` matches what the term is added to.
template <class Inner>
Scores match_sum(Value x, Value Scores::*term, DType stored, const Inner& inner) {
  const Scores found = either_order(unrounded(x, stored), Add, [&](Value rest, Value addend) {
    Scores scores = inner(rest);
    scores.*term = addend;
    return scores;
  });
  return found ? found : inner(x);
}

Scores match_masked_scores(Value x, DType accumulator, DType stored) {
  const auto biased = [&](Value y) {
    return match_sum(y, &Scores::bias, stored, [&](Value z) { return match_scores(z, accumulator, stored); });
  };
  const Values choice = arguments_of(unrounded(x, stored), Select);
  if (choice.empty()) return match_sum(x, &Scores::mask, stored, biased);
  const bool is_inverted = !is_constant(choice[2], -INFINITY);
  if (is_inverted && !is_constant(choice[1], -INFINITY)) return {};
  Scores scores = biased(choice[1 + is_inverted]);
  if (scores) scores.mask = is_inverted ? ~choice[0] : choice[0];
  return scores;
}

}  // namespace

Value match_attention(const Node& node) {
  const Value result = node.outputs[0];
  if (result.rank() < 3 || result.rank() > 4 || !is_float(result.dtype())) return {};
  const DType stored = node.inputs[1].dtype();
  Value weights = unrounded(node.inputs[0], stored);
  const Value raw_weights = before_nan_removal(weights);
  if (raw_weights) weights = unrounded(raw_weights, stored);
  const Node* softmax = batched_producer<Softmax>(weights);
  if (!softmax || softmax->as<Softmax>()->logarithm) return {};
  const Value logits = softmax->inputs[0];
  Scores scores = match_masked_scores(logits, result.dtype(), stored);
  if (!scores || scores.product->outputs[0].dtype() != result.dtype() || logits.rank() < 3 ||
      logits.rank() > 4)
    return {};

  // Everything takes the batch axes of the logits, where the mask has its own.
  const Dims batch = {logits.rank() == 4 ? logits.dim(0) : 1, logits.dim(-3)};
  if (batch[1] == 0) return {};
  const auto batched = [&](Value x) { return reshape(x, {batch[0], batch[1], x.dim(-2), x.dim(-1)}); };
  const auto factor = [&](int index) {
    return batched(unscaled(scores.product->inputs[index], scores.scale, kLargestFactorScale));
  };
  const Value query = factor(0);
  Value key = swap_axes(factor(1), 2, 3);
  Value value = batched(node.inputs[1]);
  const Value shared_key = unrepeated(key);
  const Value shared_value = unrepeated(value);
  if (shared_key && shared_value && same(shared_key.dim(1), shared_value.dim(1))) {
    key = shared_key;
    value = shared_value;
  }
  // The cap would hide the infinities of an extreme scale, but not the NaNs that they give inside the
  // product.
  const std::optional<Number> scale = uniform_constant(scores.scale);
  if (scores.softcap > 0 && !(scale && std::abs(scale->real()) <= kLargestCap)) return {};
  if (scale &&
      !(std::abs(scale->real()) <= kLargestScoreScale && std::abs(scale->real()) >= 1 / kLargestScoreScale))
    return {};
  const AttentionOptions options{.scale = scores.scale,
                                 .softcap = scores.softcap,
                                 .bias = scores.bias ? batched(scores.bias) : Value(),
                                 .mask = scores.mask ? batched(scores.mask) : Value(),
                                 .zero_nan_rows = static_cast<bool>(raw_weights)};
  Builder& builder = Builder::current();
  for (const Node* absorbed : {scores.product, softmax}) {
    if (absorbed->origins != node.origins) {
      builder.origins.insert(builder.origins.end(), absorbed->origins.begin(), absorbed->origins.end());
    }
  }
  const Value fused = try_attention(query, key, value, options);
  return fused ? reshape(fused, result.shape()) : fused;
}

}  // namespace sardonyx::passes
