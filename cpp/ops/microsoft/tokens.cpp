// ONNX Runtime's operators on tokens and features: hashes, and n-grams.
#include <bit>
#include <cstring>
#include <limits>

#include "core/strings.h"
#include "ops/microsoft/inputs.h"

namespace sardonyx::ops {
namespace {

// MurmurHash3_x86_32, on a little-endian machine.
uint32_t murmur_hash(std::string_view data, uint32_t seed) {
  uint32_t hash = seed;
  for (size_t at = 0; at < data.size(); at += 4) {
    uint32_t word = 0;
    std::memcpy(&word, data.data() + at, std::min<size_t>(4, data.size() - at));
    hash ^= std::rotl(word * 0xcc9e2d51, 15) * 0x1b873593;
    if (at + 4 <= data.size()) hash = std::rotl(hash, 13) * 5 + 0xe6546b64;
  }
  hash ^= static_cast<uint32_t>(data.size());
  hash = (hash ^ hash >> 16) * 0x85ebca6b;
  hash = (hash ^ hash >> 13) * 0xc2b2ae35;
  return hash ^ hash >> 16;
}

Results murmur_hash3(Node& node) {
  const Value x = node.input(0);
  require(x.dtype() == DType::String || (is_real(x.dtype()) && size_of(x.dtype()) >= 4),
          "X must be strings, or numbers of 32 or 64 bits, got ", x);
  const auto hash_all = [seed = static_cast<uint32_t>(node.integer("seed"))](auto inputs, auto outputs,
                                                                             StringPool&) {
    const Tensor& keys = inputs[0];
    const size_t width = size_of(keys.dtype);
    const std::span<uint32_t> hashes = outputs[0].template elements<uint32_t>();
    for (size_t i = 0; i < hashes.size(); ++i) {
      const std::byte* const key = keys.data + i * width;
      hashes[i] = murmur_hash(keys.dtype == DType::String
                                  ? text_of(*reinterpret_cast<const StringHandle*>(key))
                                  : std::string_view(reinterpret_cast<const char*>(key), width),
                              seed);
    }
  };
  return on_host("MurmurHash3", {x}, {{node.flag("positive") ? DType::UInt32 : DType::Int32, x.shape()}},
                 hash_all);
}

// Rules out each token that would complete an n-gram for the second time.
Results ngram_repeat_block(Node& node) {
  const Value ids = with_rank(indices(node.input(0), "input_ids"), "input_ids", 2);
  const Value scores = with_rank(floats(node.input(1), "the scores"), "the scores", 2);
  with_shape(scores, "the scores", {ids.dim(0), scores.dim(1)});
  const int64_t size = positive_integer(node, "ngram_size");
  if (ids.dim(1) < size) return scores;
  const Value grams = windows(ids, 1, ids.dim(1) - size + 1, size, 1);
  const Value latest = unsqueeze(slice(ids, 1, ids.dim(1) - size + 1, size - 1), 1);
  const Value differences = reduce(Reduction::Sum, ~equal(slice(grams, 2, 0, size - 1), latest), {2});
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const Value ceilings = where(equal(differences, 0), scalar(-kInfinity, scores.dtype()), kInfinity);
  return scatter(
      scores, [](Value x) { return unsqueeze(x, 1); }, {select(grams, 2, size - 1)}, ceilings,
      Reduction::Min);
}

// Engram's hashes of the 2, 3, ... tokens that end at each position.
Results ngram_hash_mapping(Node& node) {
  const Value ids = with_rank(indices(node.input(0), "input_ids"), "input_ids", 2);
  const Dim batch = ids.dim(0), length = ids.dim(1);
  const int64_t history = positive_integer(node, "max_ngram_size") - 1,
                heads = positive_integer(node, "n_head_per_ngram");
  const Value multipliers = with_rank(indices(node.input(1), "the multipliers"), "the multipliers", 1);
  require(history >= 1 && multipliers.dim(0) > history, "max_ngram_size must be from 2 to the ",
          multipliers.dim(0), " multipliers, got ", history + 1);
  const Value end = single_element(indices(node.optional_input(5), "eos_token_id"), "eos_token_id");
  const Value filler = end ? end : scalar(cast(Dim(node.integer("pad_id")), ids.dtype()));
  const Value past = with_shape(node.optional_input(3), "past_ids", {batch, history});
  const Value all = concat({past ? past : broadcast_to(filler, {batch, history}), ids}, 1);
  const Value segments =
      with_shape(indices(node.optional_input(6), "segment_ids"), "segment_ids", ids.shape());

  Value mix = ids * select(multipliers, 0, 0);
  Value is_cut =
      zeros(ids.shape(), DType::Bool);  // whether a boundary lies between a token and the one so far back
  Values mixes;
  for (int64_t back = 1; back <= history; ++back) {
    const Value earlier = slice(all, 1, history - back, length);
    if (end && node.flag("reset_on_eos")) is_cut = is_cut | equal(earlier, end);
    if (segments) is_cut = is_cut | ~equal(take(segments, maximum(arange(length) - back, 0), 1), segments);
    mix = map(ScalarOp::Xor, {mix, where(is_cut, filler, earlier) * select(multipliers, 0, back)});
    mixes.push_back(unsqueeze(mix, 2));
  }
  const auto per_head = [&](int index, std::string_view name) {
    return shaped(indices(node.input(index), name), name, {history, heads});
  };
  Value hashes = modulo(stack(mixes, 2), per_head(2, "vocab_sizes"));
  if (node.optional_input(4)) hashes = hashes + per_head(4, "head_offsets");
  return {flatten(hashes, 2, 3), slice(all, 1, length, history)};
}

const VendorFamily kMicrosoftTokensFamily(
    kMicrosoft, {{"MurmurHash3", murmur_hash3, {{"positive", 1}, {"seed", 0}}, kAllInputs},
                 {"NGramRepeatBlock", ngram_repeat_block, {{"ngram_size", kInt, kRequired}}},
                 {"NGramHashMapping",
                  ngram_hash_mapping,
                  {{"max_ngram_size", kInt, kRequired},
                   {"n_head_per_ngram", kInt, kRequired},
                   {"pad_id", kInt, kRequired},
                   {"reset_on_eos", 0}}}});

}  // namespace
}  // namespace sardonyx::ops
