// ONNX Runtime's attention operators, with the meaning that its CPU kernels give them.
#include "ops/nn/attention.h"

#include "ops/microsoft/products.h"

namespace sardonyx::ops {
namespace {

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

// Of the queries, keys and values side by side: all[B, S, widths].
Results attend_to_projections(const Node& node, Value all, Value mask, Value past, Value bias) {
  const int64_t heads = positive_integer(node, "num_heads");
  const Dims widths = node.integers("qkv_hidden_sizes").empty()
                          ? Dims(3, all.dim(2) / 3)
                          : to_dims(integer_list(node, "qkv_hidden_sizes", 3, 1));
  require(all.dim(2) == widths[0] + widths[1] + widths[2], "the weights must have columns for ", widths,
          ", got ", all.dim(2));
  with_rank(past, "the past", 5);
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
          concat({with_shape(past, "the past", {2, all.dim(0), heads, past.dim(3), key.dim(3)}), present}, 3);
    key = select(present, 0, 0);
    value = select(present, 0, 1);
  }
  const Scoring scoring = padded_scoring(node, query, key.dim(2), past ? past.dim(3) : 0, mask, bias);
  return {merge_heads(cast(attend(query, key, value, scoring), all.dtype())), present};
}

Results projecting_attention(Node& node) {
  const Value x = with_rank(floats(node.input(0), "the input"), "the input", 3);
  const Value weights = with_rank(floats(node.input(1), "the weights"), "the weights", 2);
  const Value all = cast(plus_bias(matmul(x, weights), node.optional_input(2)), x.dtype());
  return attend_to_projections(node, all, node.optional_input(3), node.optional_input(4),
                               node.optional_input(5));
}

Results quantized_attention(Node& node) {
  const Quantized x{with_rank(bytes(node.input(0), "the input"), "the input", 3), node.input(3),
                    node.optional_input(6)};
  const Quantized weights{with_rank(bytes(node.input(1), "the weights"), "the weights", 2), node.input(4),
                          node.optional_input(7)};
  const Value bias = node.input(2);
  return attend_to_projections(node, cast(scaled_product(x, weights, bias), bias.dtype()),
                               node.optional_input(5), node.optional_input(8), {});
}

Results multi_head_attention(Node& node) {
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

void check_projecting_attention(const Declaration& node) {
  refuse_if(node.flag("do_rotary"), "do_rotary");
  refuse_if(node.flag("past_present_share_buffer"), "past_present_share_buffer");
}

void check_multi_head_attention(const Declaration& node) {
  refuse_if(node.has_input(8) || node.has_input(9), "a cache that the past and the present share");
}

const AttributeSchemas kScoringAttributes = {{"mask_filter_value", -10000.0},
                                             {"num_heads", kInt, kRequired},
                                             {"scale", kFloat},
                                             {"unidirectional", 0}};
const AttributeSchemas kProjectingAttributes =
    kScoringAttributes + AttributeSchemas{{"do_rotary", 0}, {"past_present_share_buffer", 0}};

const VendorFamily kMicrosoftAttentionFamily(
    kMicrosoft,
    {{"Attention", projecting_attention,
      kProjectingAttributes + AttributeSchemas{{"qkv_hidden_sizes", kInts}, {"rotary_embedding_dim", 0}}, 0,
      check_projecting_attention},
     {"QAttention", quantized_attention, kProjectingAttributes, 1 << 3 | 1 << 4, check_projecting_attention},
     {"MultiHeadAttention", multi_head_attention, kScoringAttributes, 0, check_multi_head_attention}});

}  // namespace
}  // namespace sardonyx::ops
