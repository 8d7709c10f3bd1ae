// Softmax attention, and rotary position embeddings.
#include "ops/nn/attention.h"

#include <limits>

namespace sardonyx::ops {
namespace {

constexpr double kMasked = -std::numeric_limits<double>::infinity();

Value last_visible_key(Dim queries, Dim offset) { return unsqueeze(arange(queries), 1) + offset; }

// Zeroes the rows of `y` whose query sees no key. The mask decides, so that a NaN in the data still shows.
Value without_blind_rows(Value y, const Scoring& scoring, Dim keys) {
  if (!scoring.mask || keys == 0) return y;
  const Value mask = scoring.mask.rank() == 0 ? unsqueeze(scoring.mask, 0) : scoring.mask;
  const Value visible = mask.dtype() == DType::Bool ? mask : ~equal(mask, kMasked);
  Value sees = cast(reduce(Reduction::Max, visible, {-1}, /*keep_axes=*/true), DType::Bool);
  if (scoring.causal_offset) {
    const Value first = arg_reduce(Reduction::ArgMax, visible, -1, /*keep_axis=*/true);
    sees = sees & less_equal(first, last_visible_key(y.dim(2), *scoring.causal_offset));
  }
  return where(sees, y, 0);
}

}  // namespace

Value split_heads(Value x, std::string_view name, Dim heads) {
  require(x.rank() == 3 && x.dim(2) % heads == 0, name, " must have shape [batch, sequence, ", heads,
          " * width], got ", x);
  return swap_axes(unflatten(x, 2, {heads, x.dim(2) / heads}), 1, 2);
}

Value merge_heads(Value x) { return flatten(swap_axes(x, 1, 2), 2, 3); }

Value after_past(Value past, std::string_view name, Value fresh) {
  if (!past) return fresh;
  with_shape(past, name, {fresh.dim(0), fresh.dim(1), with_rank(past, name, 4).dim(2), fresh.dim(3)});
  return concat({past, fresh}, 2);
}

Value both_masks(Value a, Value b) {
  if (!a || !b) return a ? a : b;
  if (a.dtype() != DType::Bool) return add_mask(widen(a), b);
  return b.dtype() == DType::Bool ? a & b : add_mask(b, a);
}

Value attend(Value query, Value key, Value value, const Scoring& scoring) {
  with_rank(query, "the query", 4);
  with_shape(key, "the key", {query.dim(0), with_rank(key, "the key", 4).dim(1), key.dim(2), query.dim(3)});
  with_shape(value, "the value",
             {key.dim(0), key.dim(1), key.dim(2), with_rank(value, "the value", 4).dim(3)});
  require(key.dim(1) > 0 && query.dim(1) % key.dim(1) == 0,
          "the query's heads must be a multiple of the key's, got ", query, " and ", key);
  broadcastable(scoring.mask, "the mask", {query.dim(0), query.dim(1), query.dim(2), key.dim(2)});
  if (query.dtype() == DType::Float64 || value.dtype() == DType::Float64) {
    for (Value* operand : {&query, &key, &value}) *operand = cast(*operand, DType::Float64);
  }
  const Value scale =
      cast(scoring.scale != 0 ? scalar(scoring.scale, DType::Float64)
                              : 1.0 / sqrt(cast(scalar(max(query.dim(3), 1)), DType::Float64)),
           compute_type(query.dtype()));
  AttentionOptions options{.scale = scale,
                           .softcap = scoring.softcap,
                           .mask = scoring.mask,
                           .sinks = scoring.sinks,
                           .causal_offset = scoring.causal_offset};
  if (!scoring.visit) return without_blind_rows(attention(query, key, value, options), scoring, key.dim(2));
  options.visit = [&](ScoreStage stage, Value scores) {
    if (stage == ScoreStage::Weights) scores = without_blind_rows(scores, scoring, key.dim(2));
    return scoring.visit(stage, scores);
  };
  return attention(query, key, value, options);
}

Value rotate_heads(Value x, Value cosines, Value sines, bool interleaved) {
  const Dim pairs = cosines.dim(-1);
  require(pairs * 2 <= x.dim(3), "cannot rotate ", pairs * 2, " elements of heads that have ", x.dim(3));
  // Each element takes in its partner, which is the other end of an axis of two.
  const int axis = interleaved ? -1 : -2;
  const Value paired = unflatten(slice(x, 3, 0, pairs * 2), 3, interleaved ? Dims{pairs, 2} : Dims{2, pairs});
  const DType wide = compute_type(x.dtype());
  const auto spread = [&](Value table) { return unsqueeze(cast(table, wide), axis); };
  const Value signs = along_axis(cast(from_dims({-1, 1}), wide), axis, 2);
  const Value sum = widen(paired) * spread(cosines) + widen(flip(paired, axis)) * (spread(sines) * signs);
  const Value turned = flatten(cast(sum, x.dtype()), 3, 4);
  return pairs * 2 == x.dim(3) ? turned : concat({turned, slice(x, 3, pairs * 2, x.dim(3) - pairs * 2)}, 3);
}

namespace {

// A mask that stops short hides the remaining keys.
Value declared_mask(const Node& node, Dim keys, DType accumulator) {
  Value mask = node.optional_input(3);
  if (!mask) return mask;
  if (is_integer(mask.dtype())) mask = cast(mask, accumulator);
  if (mask.rank() == 0 || mask.dim(-1) >= keys || (node.version() < 24 && mask.dim(-1) == 1)) return mask;
  Dims after(mask.rank());
  after.back() = keys - mask.dim(-1);
  return pad(mask, Dims(mask.rank()), after, mask.dtype() == DType::Bool ? 0 : kMasked);
}

// Padding, causality and windows. Queries come after the past, or else end where each row's keys do.
void mask_by_position(const Node& node, Scoring& scoring, Value query, Dim keys, Dim past) {
  const Value key_at = arange(keys);
  Value query_at = last_visible_key(query.dim(2), past);
  const bool causal = node.flag("is_causal");
  Value visible;
  if (const Value given = with_shape(node.optional_input(6), "nonpad_kv_seqlen", {query.dim(0)})) {
    require(!node.optional_input(4), "nonpad_kv_seqlen cannot be combined with past_key");
    const Value lengths = along_axis(given, 0, 4);
    query_at = query_at + (lengths - query.dim(2));
    visible = causal ? less_equal(key_at, query_at) : less(key_at, lengths);
  } else if (causal) {
    scoring.causal_offset = past;
  }
  for (const char* side : {"left_window_size", "right_window_size"}) {
    const int64_t size = node.integer(side, -1);
    require(size >= -1, side, " must be -1 or more, got ", size);
    if (size >= 0)
      visible = both_masks(visible, less_equal(side[0] == 'l' ? query_at - key_at : key_at - query_at, size));
  }
  scoring.mask = both_masks(scoring.mask, visible);
}

// An explicit scale of 0 makes all the scores equal.
Value scaled_query(const Node& node, Value query, Scoring& scoring) {
  scoring.scale = node.real("scale", 0);
  return node.has("scale") && scoring.scale == 0 ? query * 0 : query;
}

Results attention_operator(Node& node) {
  const bool packed = node.input(0).rank() == 3;
  const auto heads = [&](int index, std::string_view name, std::string_view count) {
    if (packed) return split_heads(node.input(index), name, positive_integer(node, count));
    const Value x = with_rank(node.input(index), name, 4);
    require(!node.has(count) || x.dim(1) == node.integer(count), count, " is ", node.integer(count, 0),
            ", but ", name, " is ", x);
    return x;
  };
  const Value past_key = node.optional_input(4);
  require(!past_key == !node.optional_input(5), "past_key and past_value must be given together");
  Scoring scoring{.softcap = node.real("softcap")};
  const Value query = scaled_query(node, heads(0, "Q", "q_num_heads"), scoring);
  const Value key = after_past(past_key, "past_key", heads(1, "K", "kv_num_heads"));
  const Value value = after_past(node.optional_input(5), "past_value", heads(2, "V", "kv_num_heads"));
  const DType dtype = query.dtype();
  scoring.mask = broadcastable(declared_mask(node, key.dim(2), compute_type(dtype)), "attn_mask",
                               {query.dim(0), query.dim(1), query.dim(2), key.dim(2)});
  mask_by_position(node, scoring, query, key.dim(2), past_key ? past_key.dim(2) : 0);

  const int64_t shown = node.integer("qk_matmul_output_mode");
  require(shown >= 0 && shown <= 3, "qk_matmul_output_mode must be from 0 to 3, got ", shown);
  Value shown_scores;
  if (node.wants(3)) {
    scoring.visit = [&](ScoreStage stage, Value scores) {
      if (stage == static_cast<ScoreStage>(shown)) shown_scores = cast(scores, dtype);
      return scores;
    };
  }
  const bool in_doubles = node.dtype("softmax_precision", dtype) == DType::Float64;
  const Value y = cast(attend(in_doubles ? cast(query, DType::Float64) : query, key, value, scoring), dtype);
  return {packed ? merge_heads(y) : y, key, value, shown_scores};
}

Results flex_attention(Node& node) {
  const DType dtype = node.input(0).dtype();
  const DType precision = node.working_type(node.dtype("softmax_precision", compute_type(dtype)));
  require(is_float(precision), "softmax_precision must be a floating-point type, got ", precision);
  Scoring scoring;
  const Value query = scaled_query(node, node.input(0), scoring);
  if (node.has("score_mod") || node.has("prob_mod")) {
    scoring.visit = [&](ScoreStage stage, Value scores) {
      const std::string_view name = stage == ScoreStage::Scaled ? "score_mod" : "prob_mod";
      if (stage == ScoreStage::Capped || stage == ScoreStage::Masked || !node.has(name)) return scores;
      const Values results = node.call(node.graph(name), {cast(scores, precision)});
      require(results.size() == 1 && results[0].kind() == ObjectKind::Tensor, name, " must give one tensor");
      return cast(with_shape(results[0], cat("the result of ", name), scores.shape()), scores.dtype());
    };
  }
  return cast(attend(precision == DType::Float64 ? cast(query, precision) : query, node.input(1),
                     node.input(2), scoring),
              dtype);
}

Results rotary_embedding(Node& node) {
  const bool packed = node.input(0).rank() == 3;
  const Value x = packed ? split_heads(node.input(0), "X", positive_integer(node, "num_heads"))
                         : with_rank(node.input(0), "X", 4);
  const int64_t declared = node.integer("rotary_embedding_dim");
  const Dim width = declared == 0 ? x.dim(3) : declared;
  require(width >= 0 && width % 2 == 0, "the rotated width must be even, got ", width);
  const Value positions = broadcastable(with_rank(node.optional_input(3), "position_ids", 2), "position_ids",
                                        {x.dim(0), x.dim(2)});
  const auto table = [&](int index, std::string_view name) {
    const Value cache = with_rank(node.input(index), name, positions ? 2 : 3);
    require(cache.dim(-1) == width / 2, name, " must end in an axis of ", width / 2, ", got ", cache);
    return unsqueeze(
        positions ? take(cache, positions, 0) : broadcastable(cache, name, {x.dim(0), x.dim(2), width / 2}),
        1);
  };
  const Value cosines = table(1, "cos_cache");
  const Value y = rotate_heads(x, cosines, table(2, "sin_cache"), node.flag("interleaved"));
  return packed ? merge_heads(y) : y;
}

const Family kAttentionFamily("", {{"Attention", attention_operator}, {"RotaryEmbedding", rotary_embedding}});
const Family kPreview("ai.onnx.preview", {{"FlexAttention", flex_attention}});

}  // namespace
}  // namespace sardonyx::ops
