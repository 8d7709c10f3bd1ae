#include "ops/microsoft/rotary.h"

#include "ops/nn/attention.h"

namespace sardonyx::ops {
namespace {

// The cosines and the sines of the pairs that turn.
std::array<Value, 2> rotation_tables(const Node& node, int caches_at) {
  const Value cosines = with_rank(floats(node.input(caches_at), "cos_cache"), "cos_cache", 2);
  const Value sines =
      with_shape(floats(node.input(caches_at + 1), "sin_cache"), "sin_cache", cosines.shape());
  const int64_t width = node.integer("rotary_embedding_dim", 0);
  require(width >= 0 && width % 2 == 0 && width / 2 <= cosines.dim(1),
          "rotary_embedding_dim must be even and at most ", cosines.dim(1) * 2, ", got ", width);
  const Dim pairs = width ? width / 2 : cosines.dim(1);
  return {slice(cosines, 1, 0, pairs), slice(sines, 1, 0, pairs)};
}

}  // namespace

Value rotate_at(const Node& node, int caches_at, Value x, Value positions, bool interleaved) {
  const auto [cosines, sines] = rotation_tables(node, caches_at);
  const auto rows = [&](Value table) { return unsqueeze(take(table, positions, 0), 1); };
  return rotate_heads(x, rows(cosines), rows(sines), interleaved);
}

Value token_positions(Value ids, Value x) {
  if (indices(ids, "position_ids").rank() < 2)
    return reshape(cast(single_element(ids, "position_ids"), DType::Int64) + arange(x.dim(2)), {1, x.dim(2)});
  return broadcastable(with_rank(ids, "position_ids", 2), "position_ids", {x.dim(0), x.dim(2)});
}

namespace {

Value rotate_by_token(const Node& node, Value x) {
  return rotate_at(node, 2, x, token_positions(node.input(1), x), node.flag("interleaved"));
}

// Each pair turns by the token's position in time, in height or in width.
Value rotate_by_section(const Node& node, Value x) {
  const auto [cosines, sines] = rotation_tables(node, 2);
  const Shape sections = integer_list(node, "mrope_section", 3, 0);
  const int64_t layout = node.integer("mrope_layout");
  require(layout == 0 || layout == 1, "mrope_layout must be 0 or 1, got ", layout);
  const int64_t pairs = cosines.dim(1).pin();
  require(sections[0] + sections[1] + sections[2] == pairs, "mrope_section must add up to ", pairs, ", got ",
          sections);
  Shape streams(pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    streams[pair] = layout == 0 ? (pair >= sections[0]) + (pair >= sections[0] + sections[1])
                    : pair / 3 < sections[pair % 3] ? pair % 3
                                                    : 0;
  }
  const Value ids =
      with_shape(indices(node.input(1), "position_ids"), "position_ids", {3, x.dim(0), x.dim(2)});
  const Value positions = take(move_axis(ids, 0, 2), constant(Tensor::of(DType::Int64, {pairs}, streams)), 2);
  const auto rows = [&](Value table) {
    return unsqueeze(widen(gather(swap_axes(table, 0, 1), {positions})) * node.real("scale"), 1);
  };
  return rotate_heads(x, rows(cosines), rows(sines), node.flag("interleaved"));
}

template <Value (*kRotate)(const Node&, Value)>
Results rotate_input(Node& node) {
  const Value x = floats(node.input(0), "the input");
  if (x.rank() != 3) return kRotate(node, with_rank(x, "the input", 4));
  const Dim heads = node.integer("num_heads") != 0
                        ? positive_integer(node, "num_heads")
                        : max(x.dim(2) / (with_rank(node.input(2), "cos_cache", 2).dim(1) * 2), 1);
  return merge_heads(kRotate(node, split_heads(x, "the input", heads)));
}

void check_rotary(const Declaration& node) {
  refuse_if(node.flag("is_packed_batching"), "is_packed_batching");
  refuse_if(node.op_type() == "RotaryEmbedding" && node.real("scale") != 1, "a scale other than 1");
}

const AttributeSchemas kRotaryAttributes = {{"interleaved", 0},
                                            {"is_packed_batching", 0},
                                            {"num_heads", 0},
                                            {"rotary_embedding_dim", 0},
                                            {"scale", 1.0}};

const VendorFamily kMicrosoftRotaryFamily(
    kMicrosoft,
    {{"RotaryEmbedding", rotate_input<rotate_by_token>, kRotaryAttributes, 0, check_rotary},
     {"MRotaryEmbedding", rotate_input<rotate_by_section>,
      kRotaryAttributes + AttributeSchemas{{"mrope_layout", 0}, {"mrope_section", kInts, kRequired}}, 0,
      check_rotary}});

}  // namespace
}  // namespace sardonyx::ops
