// ONNX Runtime's attention operators, with the meaning that its CPU kernels give them.
#include "ops/nn/attention.h"

#include "ir/fused/rows.h"
#include "ops/microsoft/inputs.h"
#include "ops/nn/normalization.h"

namespace sardonyx::ops {
namespace {

Dims score_shape(Value query, Dim keys) { return {query.dim(0), query.dim(1), query.dim(2), keys}; }

// Which keys are not padding: flags per key or per query and key, or each row's end and perhaps its start.
Value unpadded_keys(Value mask, Value query, Dim keys) {
  const Dim batch = query.dim(0);
  if (mask.rank() == 2)
    return greater(unsqueeze(unsqueeze(broadcastable(mask, "the mask", {batch, keys}), 1), 1), 0);
  if (mask.rank() == 3)
    return greater(unsqueeze(with_shape(mask, "the mask", {batch, query.dim(2), keys}), 1), 0);
  require(mask.rank() == 1, "the mask must have rank 1, 2 or 3, got ", mask);
  const auto bound = [&](int index) {
    return cast(along_axis(slice(mask, 0, batch * index, batch), 0, 4), DType::Int64);
  };
  if (mask.dim(0) == batch) return less(arange(keys), bound(0));
  if (mask.dim(0) == batch * 2) return less(arange(keys), bound(0)) & less_equal(bound(1), arange(keys));
  with_shape(mask, "a mask of lengths and offsets", {batch * 3 + 2});
  return less(arange(keys), bound(0));
}

// Padding lowers a score by a finite amount, so a row that is all padding attends to every key.
Scoring padded_scoring(const Node& node, Value query, Dim keys, Dim past, Value mask, Value bias) {
  Scoring scoring{
      .scale = node.real("scale", 0),
      .mask = broadcastable(floats(bias, "attention_bias"), "attention_bias", score_shape(query, keys))};
  if (indices(mask, "the mask")) {
    const Value penalty = scalar(node.real("mask_filter_value", -10000), compute_type(query.dtype()));
    scoring.mask = both_masks(where(unpadded_keys(mask, query, keys), 0, penalty), scoring.mask);
  }
  // A lone query sees every key, however many are new.
  if (node.flag("unidirectional") && (keys == past + query.dim(2) || query.dim(2) > 1))
    scoring.causal_offset = past;
  return scoring;
}

void show_scores(Scoring& scoring, ScoreStage shown, Value& result) {
  scoring.visit = [&result, shown](ScoreStage stage, Value scores) {
    if (stage == shown) result = scores;
    return scores;
  };
}

Results projecting_attention(Node& node) {
  refuse_if(node.flag("do_rotary"), "do_rotary");
  refuse_if(node.flag("past_present_share_buffer"), "past_present_share_buffer");
  const Value x = with_rank(floats(node.input(0), "the input"), "the input", 3);
  const Value weights = with_rank(floats(node.input(1), "the weights"), "the weights", 2);
  const int64_t heads = positive_integer(node, "num_heads");
  const Dims widths = node.integers("qkv_hidden_sizes").empty()
                          ? Dims(3, weights.dim(1) / 3)
                          : to_dims(integer_list(node, "qkv_hidden_sizes", 3, 1));
  with_shape(weights, "the weights", {x.dim(2), widths[0] + widths[1] + widths[2]});
  const Value all = cast(plus_bias(matmul(x, weights), node.optional_input(2)), x.dtype());
  const Value past = with_rank(node.optional_input(4), "the past", 5);
  require(!past || past.dim(0) == 2, "the past must start with an axis of 2, got ", past);
  const Value query = split_heads(slice(all, 2, 0, widths[0]), "the query", heads);
  Value key = split_heads(slice(all, 2, widths[0], widths[1]), "the key", heads);
  Value value = split_heads(slice(all, 2, widths[0] + widths[1], widths[2]), "the value", heads);
  Value present;
  if (past || node.wants(1)) {
    require(widths[1] == widths[2], "with a past or a present, keys and values must be as wide, got ",
            widths);
    present = swap_axes(unflatten(slice(all, 2, widths[0], widths[1] * 2), 2, {2, heads, key.dim(3)}), 1, 3);
    present = move_axis(present, 2, 0);
    if (past)
      present =
          concat({with_shape(past, "the past", {2, x.dim(0), heads, past.dim(3), key.dim(3)}), present}, 3);
    key = select(present, 0, 0);
    value = select(present, 0, 1);
  }
  const Scoring scoring = padded_scoring(node, query, key.dim(2), past ? past.dim(3) : 0,
                                         node.optional_input(3), node.optional_input(5));
  return {merge_heads(cast(attend(query, key, value, scoring), x.dtype())), present};
}

Results multi_head_attention(Node& node) {
  refuse_if(node.optional_input(8) || node.optional_input(9), "a cache that the past and the present share");
  const int64_t heads = positive_integer(node, "num_heads");
  Value parts[] = {floats(node.input(0), "the query"), floats(node.optional_input(1), "the key"),
                   floats(node.optional_input(2), "the value")};
  // [B, S, heads, count, width] packs the last `count` of the three.
  for (int first = 0; first < 2; ++first) {
    const Value packed = parts[first];
    if (!packed || packed.rank() != 5) continue;
    with_shape(packed, "a packed input", {packed.dim(0), packed.dim(1), heads, 3 - first, packed.dim(4)});
    for (int i = first; i < 3; ++i) parts[i] = flatten(select(packed, 3, i - first), 2, 3);
  }
  require(parts[1] && parts[2], "the key and the value are required unless they are packed");
  const Value bias = with_rank(node.optional_input(3), "the bias", 1);
  constexpr std::string_view kNames[] = {"the query", "the key", "the value"};
  Dim offset = 0;
  for (int i = 0; i < 3; ++i) {
    // Keys and values that come as heads are from an earlier step, and have had their bias.
    const bool is_split = i > 0 && parts[i].rank() == 4;
    const Dim width = is_split ? parts[i].dim(3) * heads : with_rank(parts[i], kNames[i], 3).dim(2);
    require(!bias || bias.dim(0) >= offset + width,
            "the bias must cover the query, the key and the value, got ", bias);
    if (bias && !is_split)
      parts[i] = cast(plus_bias(widen(parts[i]), slice(bias, 0, offset, width)), parts[i].dtype());
    if (!is_split) parts[i] = split_heads(parts[i], kNames[i], heads);
    offset = offset + width;
  }
  const Value past = node.optional_input(6);
  require(!past == !node.optional_input(7), "past_key and past_value must be given together");
  const Value query = parts[0];
  const Value key = after_past(past, "past_key", parts[1]);
  const Value value = after_past(node.optional_input(7), "past_value", parts[2]);
  Scoring scoring = padded_scoring(node, query, key.dim(2), past ? past.dim(2) : 0, node.optional_input(4),
                                   node.optional_input(5));
  Value scores;
  if (node.wants(3)) show_scores(scoring, ScoreStage::Masked, scores);
  const Value y = merge_heads(cast(attend(query, key, value, scoring), query.dtype()));
  return {y, key, value, scores ? cast(scores, query.dtype()) : scores};
}

// The rows of the cosine and sine caches, which are two neighbouring inputs, at positions[B or 1, S].
Value rotate_at(const Node& node, int caches_at, Value x, Value positions, bool interleaved) {
  const Value cosines = with_rank(floats(node.input(caches_at), "cos_cache"), "cos_cache", 2);
  const Value sines =
      with_shape(floats(node.input(caches_at + 1), "sin_cache"), "sin_cache", cosines.shape());
  const int64_t width = node.integer("rotary_embedding_dim", 0);
  require(width >= 0 && width % 2 == 0 && width / 2 <= cosines.dim(1),
          "rotary_embedding_dim must be even and at most ", cosines.dim(1) * 2, ", got ", width);
  const auto rows = [&](Value cache) {
    return unsqueeze(take(width ? slice(cache, 1, 0, width / 2) : cache, positions, 0), 1);
  };
  return rotate_heads(x, rows(cosines), rows(sines), interleaved);
}

// One number is where the sequence starts.
Value token_positions(Value ids, Value x) {
  if (indices(ids, "position_ids").rank() < 2)
    return reshape(cast(single_element(ids, "position_ids"), DType::Int64) + arange(x.dim(2)), {1, x.dim(2)});
  return broadcastable(with_rank(ids, "position_ids", 2), "position_ids", {x.dim(0), x.dim(2)});
}

Results microsoft_rotary_embedding(Node& node) {
  refuse_if(node.flag("is_packed_batching"), "is_packed_batching");
  refuse_if(node.real("scale", 1) != 1, "a scale other than 1");
  Value x = floats(node.input(0), "the input");
  const bool packed = x.rank() == 3;
  if (packed) {
    const Dim heads = node.integer("num_heads", 0) != 0
                          ? positive_integer(node, "num_heads")
                          : max(x.dim(2) / (with_rank(node.input(2), "cos_cache", 2).dim(1) * 2), 1);
    x = split_heads(x, "the input", heads);
  }
  const Value y = rotate_at(node, 2, x, token_positions(node.input(1), with_rank(x, "the input", 4)),
                            node.flag("interleaved"));
  return packed ? merge_heads(y) : y;
}

// Where GroupQueryAttention's new tokens go in its cache.
struct CacheLayout {
  Dim total;     // the keys of the longest row
  Dim capacity;  // of the present
  Value starts;  // int64[B or 1, 1]
  // Set if every row starts here, and so ends at `total`.
  std::optional<Dim> start;
};

// The lengths are read, so that the usual step is an append and needs no mask. Layers share that one reading.
CacheLayout read_cache_layout(const Node& node, Dim batch, Dim tokens, Dim past) {
  const Dim total =
      node.read_dim(single_element(indices(node.input(6), "total_sequence_length"), "total_sequence_length"));
  const Value last_keys = indices(node.input(5), "seqlens_k");
  require(last_keys.size() == batch, "seqlens_k must have ", batch, " elements, got ", last_keys);
  if (total < tokens)
    fail(ErrorKind::Input, "total_sequence_length must be at least the ", tokens, " new tokens, got ", total);
  CacheLayout layout{total, max(total, past)};
  Dims starts;
  bool aligned = true;
  for (const Dim last : node.read_dims(last_keys)) {
    // A first prompt may be padded on the right.
    starts.push_back(max(last + 1 - tokens, 0));
    if (last < 0 || last >= total || starts.back() > past) {
      fail(ErrorKind::Input, "seqlens_k must be from 0 to ", min(total, past + tokens) - 1, ", got ", last);
    }
    aligned = aligned && starts.back() == total - tokens;
  }
  if (aligned) layout.start = total - tokens;
  layout.starts = unsqueeze(from_dims(aligned ? Dims{total - tokens} : starts), 1);
  return layout;
}

// The present: each row's past up to its start, then the new tokens, then zeros.
Value updated_cache(Value past, std::string_view name, Value fresh, const CacheLayout& layout) {
  if (!past) past = zeros({fresh.dim(0), fresh.dim(1), 0, fresh.dim(3)}, fresh.dtype());
  with_shape(past, name, {fresh.dim(0), fresh.dim(1), with_rank(past, name, 4).dim(2), fresh.dim(3)});
  if (layout.start && *layout.start == past.dim(2)) return concat({past, fresh}, 2);
  const Value starts = unsqueeze(layout.starts, 2);
  const Value roomy = pad(past, Dims(4), {0, 0, layout.capacity - past.dim(2), 0}, 0);
  const Value kept = where(less(unsqueeze(arange(layout.capacity), 1), unsqueeze(starts, 3)), roomy, 0);
  const auto by_position = [](Value cache) { return unsqueeze(swap_axes(cache, 2, 3), 2); };
  return scatter(kept, by_position, {unsqueeze(starts + arange(fresh.dim(2)), 3)}, fresh);
}

Scoring group_scoring(const Node& node, Value query, const CacheLayout& layout) {
  Scoring scoring{.scale = node.real("scale", 0), .softcap = node.real("softcap", 0)};
  const Value key_at = arange(layout.total);
  const Value query_at = unsqueeze(unsqueeze(layout.starts + arange(query.dim(2)), 1), 3);
  if (!node.flag("causal", true)) {
    scoring.mask = less_equal(key_at, cast(reshape(node.input(5), {query.dim(0), 1, 1, 1}), DType::Int64));
  } else if (layout.start) {
    scoring.causal_offset = layout.start;
  } else {
    scoring.mask = less_equal(key_at, query_at);
  }
  // The window counts the query's own position.
  const int64_t window = node.integer("local_window_size", -1);
  if (window >= 0 && layout.total > window)
    scoring.mask = both_masks(scoring.mask, less(query_at - key_at, window));
  if (const Value bias = with_rank(floats(node.optional_input(10), "attention_bias"), "attention_bias", 4)) {
    require(bias.dim(3) >= layout.total, "attention_bias must cover ", layout.total, " keys, got ", bias);
    const Value used =
        broadcastable(slice(bias, 3, 0, layout.total), "attention_bias", score_shape(query, layout.total));
    scoring.mask = both_masks(used, scoring.mask);
  }
  scoring.sinks = with_shape(floats(node.optional_input(11), "head_sink"), "head_sink", {query.dim(1)});
  if (!scoring.sinks && node.integer("smooth_softmax", -1) == 1) scoring.sinks = zeros({1}, query.dtype());
  return scoring;
}

Results group_query_attention(Node& node) {
  refuse_if(node.text("k_quant_type", "NONE") != "NONE" || node.text("v_quant_type", "NONE") != "NONE",
            "a quantized cache");
  refuse_if(node.flag("sliding_window_cache"), "sliding_window_cache");
  refuse_if(bool(node.optional_input(16)), "query_seqlens");
  const int64_t heads = positive_integer(node, "num_heads");
  const int64_t groups = positive_integer(node, "kv_num_heads");
  const bool packed = !node.optional_input(1);
  const Value all =
      split_heads(floats(node.input(0), "the query"), "the query", packed ? heads + 2 * groups : heads);
  Value query = slice(all, 1, 0, heads);
  const auto cached = [&](int index, std::string_view name) {
    if (packed) return slice(all, 1, heads + (index - 1) * groups, groups);
    return split_heads(with_shape(node.input(index), name, {all.dim(0), all.dim(2), all.dim(3) * groups}),
                       name, groups);
  };
  Value key = cached(1, "the key");
  const Value past_key = with_rank(node.optional_input(3), "past_key", 4);
  require(!past_key == !node.optional_input(4), "past_key and past_value must be given together");
  const CacheLayout layout = read_cache_layout(node, all.dim(0), all.dim(2), past_key ? past_key.dim(2) : 0);

  const auto prepared = [&](Value x, int weight_at, std::string_view epsilon) {
    if (const Value weight = floats(node.optional_input(weight_at), "a norm's weight")) {
      const Value unit =
          normalize(x, -1, node.real(epsilon, node.real("qk_norm_epsilon", 1e-6)), /*center=*/false);
      x = cast(scale_and_shift(unit, weight, {}), x.dtype());
    }
    if (!node.flag("do_rotary")) return x;
    const Value ids = node.optional_input(9);
    return rotate_at(node, 7, x, ids ? token_positions(ids, x) : layout.starts + arange(x.dim(2)),
                     node.flag("rotary_interleaved"));
  };
  query = prepared(query, 14, "q_norm_epsilon");
  key = updated_cache(past_key, "past_key", prepared(key, 15, "k_norm_epsilon"), layout);
  const Value value = updated_cache(node.optional_input(4), "past_value", cached(2, "the value"), layout);

  Scoring scoring = group_scoring(node, query, layout);
  Value scores;
  if (node.wants(3)) {
    const int64_t shown = node.integer("qk_output", 0);
    require(shown == 1 || shown == 2, "with the output output_qk, qk_output must be 1 or 2, got ", shown);
    show_scores(scoring, shown == 1 ? ScoreStage::Masked : ScoreStage::Weights, scores);
  }
  const Value y = attend(query, slice(key, 2, 0, layout.total), slice(value, 2, 0, layout.total), scoring);
  return {merge_heads(cast(y, all.dtype())), key, value, scores ? cast(scores, all.dtype()) : scores};
}

const Family kMicrosoftAttentionFamily(kMicrosoft, {{"Attention", projecting_attention},
                                                    {"MultiHeadAttention", multi_head_attention},
                                                    {"GroupQueryAttention", group_query_attention},
                                                    {"RotaryEmbedding", microsoft_rotary_embedding}});

}  // namespace
}  // namespace sardonyx::ops
