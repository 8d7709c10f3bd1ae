// Mixtures of experts: MoE, QMoE, and a router for them.
#include <limits>

#include "ir/fused/quantized_matmul.h"
#include "ir/fused/rows.h"
#include "ops/activations.h"
#include "ops/microsoft/inputs.h"
#include "ops/nn/quantization.h"
#include "ops/nn/routing.h"

namespace sardonyx::ops {
namespace {

constexpr double kNeverChosen = -std::numeric_limits<double>::infinity();

enum class ExpertActivation : uint8_t { Relu, Gelu, Silu, Identity, SquaredRelu, SwiGlu, GeGlu };
ExpertActivation expert_activation(const Declaration& node) {
  return static_cast<ExpertActivation>(
      node.choice("activation_type", {"relu", "gelu", "silu", "identity", "relu2", "swiglu", "geglu"}));
}

// Both are [tokens, k].
struct ExpertChoice {
  Value weights;
  Value experts;
};

Value at_experts(Value table, Value experts) { return gather(unsqueeze(table, 1), {experts}); }

// Phi-3.5-MoE's router: each choice is weighed against only the rivals that came within 2% of it.
Value sparse_mixer_weights(Value logits, const ExpertChoice& best) {
  constexpr double kMargin = 0.02;
  const Value top = unsqueeze(best.weights, 2), all = unsqueeze(logits, 1);
  const Value is_taken = equal(unsqueeze(slice(best.experts, 1, 0, 1), 2), arange(logits.dim(1))) &
                         equal(unsqueeze(arange(2), 1), 1);
  const Value is_out = is_taken | greater((top - all) / maximum(abs(all), top), kMargin);
  return 1 / reduce(Reduction::Sum, where(is_out, 0, exp(all - top)), {2});
}

ExpertChoice choose_experts(const Node& node, Value logits, Value mixing) {
  const int64_t k = positive_integer(node, "k");
  require(k <= logits.dim(1), "k must be at most the ", logits.dim(1), " experts, got ", k);
  const auto [scores, experts] = top_k(logits, 1, k, /*largest=*/true);
  if (node.flag("use_sparse_mixer")) return {sparse_mixer_weights(logits, {scores, experts}), experts};
  const bool normalizes = node.flag("normalize_routing_weights");
  // On the CPU, ONNX Runtime's QMoE takes the softmax of the chosen logits alone, whatever the attribute
  // says.
  if (!mixing && (normalizes || node.op_type() == "QMoE")) return {softmax(scores, 1), experts};
  if (!mixing) return {at_experts(softmax(logits, 1), experts), experts};
  const Value weights = at_experts(cast(mixing, logits.dtype()), experts);
  const Value sum = reduce(Reduction::Sum, weights, {1}, /*keep_axes=*/true);
  return {normalizes ? where(equal(sum, 0), 0, weights / sum) : weights, experts};
}

// `up` is the third projection, if there is one.
Value activate_experts(const Node& node, Value x, Value up) {
  const ExpertActivation activation = expert_activation(node);
  if (activation >= ExpertActivation::SwiGlu && !up) {
    require(x.dim(1) % 2 == 0, "a fused gate needs an even number of rows in fc1, got ", x.dim(1));
    // Files from before the attribute leave it at 0, and are interleaved.
    const bool is_interleaved = node.integer("swiglu_fusion") != 2;
    const Value pairs = is_interleaved ? swap_axes(unflatten(x, 1, {x.dim(1) / 2, 2}), 1, 2)
                                       : unflatten(x, 1, {2, x.dim(1) / 2});
    x = select(pairs, 1, 0);
    up = select(pairs, 1, 1);
  }
  switch (activation) {
    case ExpertActivation::Relu: x = maximum(x, 0); break;
    case ExpertActivation::SquaredRelu: x = square(maximum(x, 0)); break;
    case ExpertActivation::Gelu:
    case ExpertActivation::GeGlu: x = gelu(x, /*by_tanh=*/true); break;
    case ExpertActivation::Silu: x = silu(x); break;
    case ExpertActivation::Identity: break;
    case ExpertActivation::SwiGlu: {
      const double limit = node.real("swiglu_limit", std::numeric_limits<double>::infinity());
      const bool limits_late = node.flag("swiglu_limit_after_activation");
      if (!limits_late) x = minimum(x, limit);
      x = x * sigmoid(x * node.real("activation_alpha"));
      if (limits_late) x = minimum(x, limit);
      up = clamp(up, -limit, limit) + node.real("activation_beta");
    }
  }
  return up ? x * up : x;
}

// One of the three layers of every expert.
struct ExpertLayer {
  Value weights;  // [experts, N, ...]; absent if there is no such layer
  Value bias;
  std::function<Value(Value rows, int64_t expert)> multiply;
};

Value mix_experts(const Node& node, const std::array<ExpertLayer, 3>& layers, Value mixing) {
  const Value x = with_rank_at_least(floats(node.input(0), "the input"), "the input", 2);
  const Value tokens = flatten(x, 0, -2);
  const Dims scores = {tokens.dim(0), layers[0].weights.dim(0)};
  const ExpertChoice choice = choose_experts(
      node, shaped(wide_input(node, 1, "router_probs", compute_type(x.dtype())), "router_probs", scores),
      mixing ? shaped(floats(mixing, "router_weights"), "router_weights", scores) : mixing);
  const Routing routing(node, choice.experts, scores[1].pin());
  const auto apply = [&](const ExpertLayer& layer, Value rows) {
    if (!layer.weights) return Value();
    require(layer.weights.dim(0) == scores[1], "every layer must have ", scores[1], " experts, got ",
            layer.weights);
    const Value y = routing.by_group(rows, layer.multiply);
    if (!with_shape(floats(layer.bias, "a bias"), "a bias", {scores[1], y.dim(1)})) return y;
    return y + cast(routing.chosen(layer.bias), y.dtype());
  };
  const Value rows = routing.dispatch(tokens);
  const Value gate = apply(layers[0], rows);
  const Value y = apply(layers[1], activate_experts(node, gate, apply(layers[2], rows)));
  require(y.dim(1) == x.dim(-1), "fc2 must give ", x.dim(-1), " columns, got ", layers[1].weights);
  const Value sum = reduce(Reduction::Sum, routing.collect(y) * unsqueeze(choice.weights, 2), {1});
  return reshape(cast(sum, x.dtype()), x.shape());
}

Results mixture_of_experts(Node& node) {
  const auto layer = [&](int index, Value given) -> ExpertLayer {
    const Value weights = with_rank(floats(given, "the weights"), "the weights", 3);
    return {weights, node.optional_input(index + 1), [weights](Value rows, int64_t expert) {
              return matmul(rows, swap_axes(select(weights, 0, expert), 0, 1));
            }};
  };
  return mix_experts(
      node, {layer(2, node.input(2)), layer(4, node.input(4)), layer(6, node.optional_input(6))}, {});
}

int expert_bits(const Declaration& node, int layer) {
  const int64_t bits =
      node.integer(cat("fc", layer + 1, "_expert_weight_bits"), node.integer("expert_weight_bits"));
  require(bits == 2 || bits == 3 || bits == 4 || bits == 8, "weights must have 2, 3, 4 or 8 bits, got ",
          bits);
  return static_cast<int>(bits);
}

// Of codes[E, N, bytes], with scales and zero points for each row or for each block of a row.
Value times_expert_codes(const Node& node, int layer, Value rows, int64_t expert) {
  const int bits = expert_bits(node, layer);
  const Value codes = node.input(2 + 3 * layer);
  const Dim experts = codes.dim(0), columns = codes.dim(1), depth = rows.dim(1);
  require(codes.dtype() == DType::UInt8 && codes.dim(2) == ceil_divide(depth * bits, 8), "the weights of fc",
          layer + 1, " must be uint8 rows of ", depth, " codes of ", bits, " bits, got ", codes);
  const Value given = floats(node.input(3 + 3 * layer), "the scales");
  const Dim blocks = given.rank() == 3 ? given.dim(2) : 1;
  const Dim block = blocks == 1 || node.integer("block_size", 0) <= 0 ? depth / blocks
                                                                      : positive_integer(node, "block_size");
  require(block > 0 && block * blocks == depth, "the scales must divide rows of ", depth,
          " into blocks, got ", given);
  const Value scales = select(shaped(given, "the scales", {experts, columns, blocks}), 0, expert);
  Value zero_points = full(scales.shape(), 1 << (bits - 1), DType::UInt8);
  if (const Value all = node.optional_input(11 + layer)) {
    require(all.dtype() == DType::UInt8, "the zero points must be uint8, got ", all);
    const Dim lines = all.rank() == 2 ? 1 : columns, length = columns * blocks / lines;
    const Value packed = shaped(all, "the zero points", {experts, lines, ceil_divide(length * bits, 8)});
    zero_points = reshape(regroup_bits(select(packed, 0, expert), 8, bits, length), scales.shape());
  }
  if (bits != 3) {
    ir::QuantizedMatMul how;
    how.codes_per_byte = 8 / bits;
    how.block = block.pin();
    how.may_round_input = node.integer("accuracy_level") == 4 && blocks > 1;
    if (const Value y = try_quantized_matmul(how, rows, select(codes, 0, expert), scales, zero_points))
      return y;
  }
  // A batch of one matrix, or of none, so that an expert without rows is not dequantized.
  const Value used = regroup_bits(slice(codes, 0, expert, min(rows.dim(0), 1)), 8, bits, depth);
  const Value weights =
      dequantize(unflatten(used, 2, {blocks, block}), unsqueeze(scales, 2), unsqueeze(zero_points, 2));
  const Value y = matmul(rows, swap_axes(cast(flatten(weights, 2, 3), compute_type(rows.dtype())), 1, 2));
  return reshape(y, {rows.dim(0), columns});
}

Results quantized_mixture_of_experts(Node& node) {
  const auto layer = [&](int index, Value codes) -> ExpertLayer {
    return {
        with_rank(codes, "the weights", 3), node.optional_input(4 + 3 * index),
        [&node, index](Value rows, int64_t expert) { return times_expert_codes(node, index, rows, expert); }};
  };
  return mix_experts(node,
                     {layer(0, node.input(2)), layer(1, node.input(5)), layer(2, node.optional_input(8))},
                     node.optional_input(14));
}

void check_experts(const Declaration& node) {
  expert_activation(node);
  require(!node.flag("use_sparse_mixer") || node.integer("k") == 2, "the sparse mixer needs k = 2, got ",
          node.integer("k"));
}

void check_quantized_experts(const Declaration& node) {
  check_experts(node);
  refuse_if(node.text("quant_type") != "int", cat("quant_type '", node.text("quant_type"), "'"));
  refuse_if(node.integer("weights_prepacked") == 1, "weights_prepacked");
}

// DeepSeek-V3's router: the best experts of the best groups, as logits that MoE will choose again.
Results group_router(Node& node) {
  const Value x = with_rank_at_least(floats(node.input(0), "the logits"), "the logits", 1);
  Value logits = flatten(unsqueeze(x, 0), 0, -2);
  if (const Value projection =
          with_rank(floats(node.optional_input(2), "projection_weight"), "projection_weight", 2))
    logits = matmul(logits, swap_axes(projection, 0, 1));
  const Dim experts = logits.dim(1);
  const Value weights = sigmoid(widen(logits));
  const Value scores =
      weights + with_shape(wide_input(node, 1, "expert_bias", weights.dtype()), "expert_bias", {experts});
  const DType single = node.working_type(DType::Float32);
  if (!node.wants(0)) return {Value(), cast(scores, single), cast(weights, single)};

  const auto is_among_best = [](Value values, Dim count) {
    const Value best = unsqueeze(top_k(values, 1, count, /*largest=*/true).second, 2);
    return cast(reduce(Reduction::Max, equal(best, arange(values.dim(1))), {1}), DType::Bool);
  };
  const int64_t groups = positive_integer(node, "n_group");
  const Value grouped = unflatten(scores, 1, {groups, experts / groups});
  const Value leaders =
      top_k(grouped, 2, min(positive_integer(node, "group_topk"), grouped.dim(2)), true).first;
  const Value is_open =
      is_among_best(reduce(Reduction::Sum, leaders, {2}), positive_integer(node, "topk_group"));
  const Value is_chosen = is_among_best(flatten(where(unsqueeze(is_open, 2), grouped, kNeverChosen), 1, 2),
                                        positive_integer(node, "top_k"));
  return {cast(where(is_chosen, log(maximum(weights, 1e-20)), node.real("router_sentinel")), x.dtype()),
          cast(scores, single), cast(weights, single)};
}

const AttributeSchemas kExpertAttributes = {
    {"activation_alpha", 1.0},        {"activation_beta", 0.0},
    {"activation_type", "relu"},      {"k", 1},
    {"normalize_routing_weights", 0}, {"swiglu_fusion", 0},
    {"swiglu_limit", kFloat},         {"swiglu_limit_after_activation", 0},
    {"use_sparse_mixer", 0}};

const VendorFamily kMicrosoftExpertsFamily(
    kMicrosoft, {{"MoE", mixture_of_experts, kExpertAttributes, 0, check_experts},
                 {"QMoE", quantized_mixture_of_experts,
                  kExpertAttributes + AttributeSchemas{{"accuracy_level", 0},
                                                       {"block_size", kInt},
                                                       {"expert_weight_bits", 4},
                                                       {"fc1_expert_weight_bits", kInt},
                                                       {"fc2_expert_weight_bits", kInt},
                                                       {"fc3_expert_weight_bits", kInt},
                                                       {"quant_type", "int"},
                                                       {"weights_prepacked", -1}},
                  1 << 3 | 1 << 6 | 1 << 9, check_quantized_experts},
                 {"MoEGroupRouter",
                  group_router,
                  {{"group_topk", 2},
                   {"n_group", 1},
                   {"router_sentinel", -10000.0},
                   {"top_k", kInt, kRequired},
                   {"topk_group", 1}},
                  1 << 1}});

}  // namespace
}  // namespace sardonyx::ops
