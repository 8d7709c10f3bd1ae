// GroupQueryAttention and SparseAttention, with the meaning that ONNX Runtime's CPU kernels give them.
#include "ir/fused/rows.h"
#include "ops/microsoft/kv_cache.h"
#include "ops/microsoft/rotary.h"
#include "ops/nn/attention.h"
#include "ops/nn/normalization.h"
#include "ops/nn/quantization.h"

namespace sardonyx::ops {
namespace {

struct GroupedHeads {
  Value query, key, value;
};

// A layer that borrows another's cache has keys and values without tokens.
GroupedHeads grouped_heads(const Node& node) {
  const int64_t heads = positive_integer(node, "num_heads"), groups = positive_integer(node, "kv_num_heads");
  const bool packed = !node.optional_input(1);
  const Value all =
      split_heads(floats(node.input(0), "the query"), "the query", packed ? heads + 2 * groups : heads);
  const auto cached = [&](int index, std::string_view name) {
    if (packed) return slice(all, 1, heads + (index - 1) * groups, groups);
    const Dim tokens = with_rank(node.input(1), "the key", 3).dim(1) == all.dim(2) ? all.dim(2) : 0;
    const Value x = floats(node.input(index), name);
    return split_heads(with_shape(x, name, {all.dim(0), tokens, all.dim(3) * groups}), name, groups);
  };
  return {slice(all, 1, 0, heads), cached(1, "the key"), cached(2, "the value")};
}

// The layers of a model share one reading of the lengths.
CacheStep read_cache_step(const Node& node, const GroupedHeads& heads, Value total, Value lengths,
                          int64_t missing) {
  const Value past = with_rank(node.optional_input(3), "past_key", 4);
  require(!past == !node.optional_input(4), "past_key and past_value must be given together");
  CacheStep step{.total = node.read_dim(
                     single_element(indices(total, "total_sequence_length"), "total_sequence_length")),
                 .queries = heads.query.dim(2),
                 .appends = heads.key.dim(2) == heads.query.dim(2),
                 .past = past ? past.dim(2) : 0,
                 .shares_buffer = node.flag("past_present_share_buffer")};
  require(indices(lengths, "seqlens_k").size() == heads.query.dim(0), "seqlens_k must have ",
          heads.query.dim(0), " elements, got ", lengths);
  for (const Dim length : node.read_dims(lengths)) step.lengths.push_back(length + missing);
  return step;
}

bool is_quantized_cache(const Declaration& node, std::string_view attribute) {
  return node.choice(attribute, {"NONE", "PER_TENSOR", "PER_CHANNEL"}) != 0;
}

// For the keys (0) or the values (1). What is visible comes as floats, also where the cache holds codes.
CacheLayout::Updated updated_cache(const Node& node, const CacheLayout& layout, int which, Value fresh) {
  const std::string_view name = which == 0 ? "past_key" : "past_value";
  Value past = node.optional_input(3 + which);
  const auto update = [&](Value x) {
    if (!past) past = zeros({x.dim(0), x.dim(1), 0, x.dim(3)}, x.dtype());
    with_shape(past, name, {x.dim(0), x.dim(1), node.optional_input(3) ? node.input(3).dim(2) : 0, x.dim(3)});
    require(past.dtype() == x.dtype(), name, " must be ", x.dtype(), ", got ", past);
    return layout.update(past, x);
  };
  if (!is_quantized_cache(node, which == 0 ? "k_quant_type" : "v_quant_type")) return update(fresh);

  const Value given = wide_input(node, 12 + which, "a cache's scale", DType::Float32);
  const Value scale = given.size() == 1 ? reshape(given, {})
                                        : shaped(given, "a cache's scale", {fresh.dim(1), 1, fresh.dim(3)});
  const Value scaled = cast(fresh, DType::Float32) * where(equal(scale, 0), 0, 1 / scale);
  CacheLayout::Updated cache;
  if (node.integer("kv_cache_bit_width", 8) == 4) {
    // Two to a byte, the first in the low half, and each 8 more than its value.
    const Value codes =
        unflatten(cast(clamp(round(scaled), -8, 7) + 8, DType::UInt8), 3, {fresh.dim(3) / 2, 2});
    cache = update(select(codes, 4, 0) | shift_left(select(codes, 4, 1), 4));
    cache.visible = cast(regroup_bits(cache.visible, 8, 4, fresh.dim(3)), DType::Float32) - 8;
  } else {
    cache = update(quantize(scaled, {}, past && is_float(past.dtype()) ? DType::Float8E4M3FN : DType::Int8));
  }
  return {cache.present, cast(dequantize(cache.visible, scale, {}), compute_type(fresh.dtype()))};
}

Value per_query(Value by_row_and_token) { return unsqueeze(unsqueeze(by_row_and_token, 1), 3); }

// Over the keys from slot `skipped` on.
Scoring group_scoring(const Node& node, Value query, const CacheLayout& layout, Dim skipped) {
  Scoring scoring{.scale = node.real("scale", 0), .softcap = node.real("softcap", 0)};
  const Dim keys = layout.keys() - skipped;
  const Value key_at = arange(keys) + skipped;
  const Value query_at = per_query(layout.first_positions() - layout.evicted() + arange(query.dim(2)));
  const std::optional<Dim> first = layout.first_slot();
  const bool is_causal = node.flag("causal", true);
  if (is_causal && first) scoring.causal_offset = *first - skipped;
  if (is_causal && !first) scoring.mask = less_equal(key_at, query_at);
  if (!is_causal || layout.has_padded_queries())
    scoring.mask = both_masks(scoring.mask, less(key_at, per_query(layout.lengths())));
  // The window counts the query's own position.
  const int64_t window = node.integer("local_window_size", -1);
  if (window >= 0 && keys > window) scoring.mask = both_masks(scoring.mask, less(query_at - key_at, window));
  return scoring;
}

// The bias has a column for each position in the sequence, whether or not the cache still has it.
Value visible_bias(const Node& node, Value query, const CacheLayout& layout, Dim total, Dim skipped) {
  const Value bias = with_rank(floats(node.input(10), "attention_bias"), "attention_bias", 4);
  require(bias.dim(3) >= total, "attention_bias must cover ", total, " keys, got ", bias);
  const Dim keys = layout.keys() - skipped;
  broadcastable(slice(bias, 3, 0, keys), "attention_bias", score_shape(query, keys));
  if (!node.flag("sliding_window_cache")) return slice(bias, 3, skipped, keys);
  return gather(unsqueeze(bias, 3),
                {minimum(per_query(layout.evicted()) + arange(keys) + skipped, total - 1)});
}

Results group_query_attention(Node& node) {
  const GroupedHeads heads = grouped_heads(node);
  const DType dtype = heads.query.dtype();
  const int64_t window = node.integer("local_window_size");
  CacheStep step = read_cache_step(node, heads, node.input(6), node.input(5), 1);
  if (node.flag("sliding_window_cache")) step.window = positive_integer(node, "local_window_size");
  if (const Value valid = indices(node.optional_input(16), "query_seqlens"))
    step.valid = node.read_dims(shaped(valid, "query_seqlens", {heads.query.dim(0)}));
  const CacheLayout layout(step);

  const auto prepared = [&](Value x, int weight_at, std::string_view epsilon) {
    if (const Value weight = floats(node.optional_input(weight_at), "a norm's weight")) {
      const Value unit = normalize(x, -1, node.real(epsilon, node.real("qk_norm_epsilon")), /*center=*/false);
      x = cast(scale_and_shift(unit, weight, {}), x.dtype());
    }
    if (!node.flag("do_rotary")) return x;
    const Value ids = node.optional_input(9);
    Value positions = ids ? token_positions(ids, x) : layout.first_positions() + arange(x.dim(2));
    if (!step.valid.empty() && !ids)
      positions = minimum(positions, step.total - 1);  // padding may lie past the tables
    return rotate_at(node, 7, x, positions, node.flag("rotary_interleaved"));
  };
  const Value query = prepared(heads.query, 14, "q_norm_epsilon");
  const auto keys =
      updated_cache(node, layout, 0, step.appends ? prepared(heads.key, 15, "k_norm_epsilon") : heads.key);
  const auto values = updated_cache(node, layout, 1, heads.value);

  // The keys before the first query's window are not read.
  const std::optional<Dim> first = layout.first_slot();
  const Dim skipped = first && window > 0 && !node.wants(3) ? max(*first + 1 - window, 0) : 0;
  Scoring scoring = group_scoring(node, query, layout, skipped);
  if (node.optional_input(10))
    scoring.mask = both_masks(visible_bias(node, query, layout, step.total, skipped), scoring.mask);
  scoring.sinks = with_shape(floats(node.optional_input(11), "head_sink"), "head_sink", {query.dim(1)});
  if (!scoring.sinks && node.integer("smooth_softmax") == 1) scoring.sinks = zeros({1}, dtype);
  Value scores;
  if (node.wants(3))
    show_scores(scoring, node.integer("qk_output") == 1 ? ScoreStage::Masked : ScoreStage::Weights, scores);
  const auto seen = [&](Value x) { return slice(x, 2, skipped, layout.keys() - skipped); };
  const Value y = attend(query, seen(keys.visible), seen(values.visible), scoring);
  return {merge_heads(cast(y, dtype)), keys.present, values.present, scores ? cast(scores, dtype) : scores};
}

void check_group_query_attention(const Declaration& node) {
  const int64_t bits = node.integer("kv_cache_bit_width", 8), shown = node.integer("qk_output");
  if (is_quantized_cache(node, "k_quant_type") || is_quantized_cache(node, "v_quant_type"))
    require(bits == 4 || bits == 8, "kv_cache_bit_width must be 4 or 8, got ", bits);
  const bool slides = node.flag("sliding_window_cache");
  require(!slides || (node.integer("local_window_size") > 0 && node.has_input(3)),
          "sliding_window_cache needs a past and a positive local_window_size");
  if (!node.wants(3)) return;
  require(shown == 1 || shown == 2, "with the output output_qk, qk_output must be 1 or 2, got ", shown);
  refuse_if(slides || node.has_input(16), "output_qk with sliding_window_cache or query_seqlens");
}

// bool[layouts, blocks, blocks], from compressed rows.
Value block_layouts(Value row_starts, Value columns) {
  const Dim layouts = with_rank(indices(row_starts, "block_row_indices"), "block_row_indices", 2).dim(0);
  const Dim blocks = row_starts.dim(1) - 1;
  const Dim entries = with_rank(indices(columns, "block_col_indices"), "block_col_indices", 2).dim(1);
  with_shape(columns, "block_col_indices", {layouts, entries});
  const Value ends = cast(unsqueeze(slice(row_starts, 1, 1, blocks), 1), DType::Int64);
  // The entries that only pad a layout fall into one more row.
  const Value rows = reduce(Reduction::Sum, less_equal(ends, unsqueeze(arange(entries), 1)), {2});
  const Value marks = scatter(
      zeros({layouts, blocks + 1, blocks}, DType::Bool), [](Value x) { return unsqueeze(x, 1); },
      {rows, maximum(columns, 0)}, scalar(1, DType::Bool));
  return slice(marks, 1, 0, blocks);
}

// Computes every score, and hides the blocks that a head's layout leaves out.
Results sparse_attention(Node& node) {
  GroupedHeads heads = grouped_heads(node);
  const CacheLayout layout(read_cache_step(node, heads, node.input(7), node.input(8), 0));
  const Value positions = layout.first_positions() + arange(heads.query.dim(2));
  if (node.flag("do_rotary")) {
    for (Value* x : {&heads.query, &heads.key})
      *x = rotate_at(node, 9, *x, positions, node.flag("rotary_interleaved"));
  }
  const auto keys = updated_cache(node, layout, 0, heads.key),
             values = updated_cache(node, layout, 1, heads.value);
  const int64_t block = positive_integer(node, "sparse_block_size");
  const Value layouts = block_layouts(node.input(5), node.input(6));
  const Value of_head = modulo(positions_along(heads.query.dim(1), 1, 4), layouts.dim(0));
  Scoring scoring = group_scoring(node, heads.query, layout, 0);
  scoring.mask = both_masks(
      scoring.mask, gather(layouts, {of_head, per_query(positions) / block, arange(layout.keys()) / block}));
  const Value y = attend(heads.query, keys.visible, values.visible, scoring);
  return {merge_heads(cast(y, heads.query.dtype())), keys.present, values.present};
}

// past_present_share_buffer is ours: sardonyx.ort sets it where both are bound to the same memory.
const AttributeSchemas kGroupedAttributes = {{"do_rotary", 0},
                                             {"kv_num_heads", kInt, kRequired},
                                             {"num_heads", kInt, kRequired},
                                             {"past_present_share_buffer", 0},
                                             {"rotary_interleaved", 0},
                                             {"scale", kFloat}};

const VendorFamily kMicrosoftGroupedAttentionFamily(
    kMicrosoft, {{"GroupQueryAttention", group_query_attention,
                  kGroupedAttributes + AttributeSchemas{{"causal", 1},
                                                        {"k_norm_epsilon", kFloat},
                                                        {"k_quant_type", "NONE"},
                                                        {"kv_cache_bit_width", kInt},
                                                        {"local_window_size", -1},
                                                        {"q_norm_epsilon", kFloat},
                                                        {"qk_norm_epsilon", 1e-6},
                                                        {"qk_output", 0},
                                                        {"sliding_window_cache", 0},
                                                        {"smooth_softmax", -1},
                                                        {"softcap", 0.0},
                                                        {"v_quant_type", "NONE"}},
                  1 << 12 | 1 << 13, check_group_query_attention},
                 {"SparseAttention", sparse_attention,
                  kGroupedAttributes + AttributeSchemas{{"sparse_block_size", kInt, kRequired}}}});

}  // namespace
}  // namespace sardonyx::ops
