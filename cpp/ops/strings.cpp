// Operators on text. They run on the host.
#include "ops/strings.h"

#include <algorithm>
#include <unordered_set>

#include "core/strings.h"
#include "ops/host/ngrams.h"
#include "ops/host/text.h"
#include "ops/node.h"

namespace sardonyx::ops {

using Tensors = std::span<const Tensor>;

Value cast_strings(Value x, DType to, CastMode mode) {
  if (x.dtype() == to) return x;
  require(is_real(x.dtype()) || is_real(to), "cannot cast ", x, " to ", to);
  const auto convert = [mode](Tensors inputs, Tensors outputs, StringPool& pool) {
    const Tensor &from = inputs[0], &result = outputs[0];
    const bool parsing = from.dtype == DType::String;
    std::byte* number = (parsing ? result : from).data;
    const DType dtype = (parsing ? result : from).dtype;
    for (StringHandle& handle : (parsing ? from : result).elements<StringHandle>()) {
      if (parsing) {
        store_number(parse_number(text_of(handle), dtype, mode), number);
      } else {
        handle = pool.intern(format_number(load_number(dtype, number)));
      }
      number += size_of(dtype);
    }
  };
  return on_host("CastStrings", {x}, {{to, x.shape()}}, convert)[0];
}

namespace {

Results string_concat(Node& node) {
  const Dims shape = broadcast_shapes(node.input(0).shape(), node.input(1).shape());
  const Values halves{broadcast_to(node.input(0), shape), broadcast_to(node.input(1), shape)};
  return on_host("StringConcat", halves, {{DType::String, shape}},
                 [](Tensors inputs, Tensors outputs, StringPool& pool) {
                   const auto left = inputs[0].elements<StringHandle>(),
                              right = inputs[1].elements<StringHandle>();
                   const auto result = outputs[0].elements<StringHandle>();
                   for (size_t i = 0; i < result.size(); ++i)
                     result[i] = pool.intern(cat(text_of(left[i]), text_of(right[i])));
                 });
}

// `locale` is not followed: the answer would depend on what the machine has installed.
Results string_normalizer(Node& node) {
  const Value x = node.input(0);
  require(x.rank() == 1 || (x.rank() == 2 && x.dim(0) == 1), "the input must be [C] or [1, C], got ", x);
  const int action = node.choice("case_change_action", {"NONE", "LOWER", "UPPER"});
  const bool folds = !node.flag("is_case_sensitive");
  node.text("locale", "");
  std::unordered_set<std::string> stopwords;
  for (const std::string& word : node.texts("stopwords"))
    stopwords.insert(folds ? change_case(word, false) : word);
  return node.step("StringNormalizer", {x}, [=](std::span<const Object> inputs, Run& run) {
    const Tensor texts = run.to_host(inputs[0].tensor());
    std::vector<std::string> kept;
    for (const StringHandle handle : texts.elements<StringHandle>()) {
      const std::string text(text_of(handle));
      if (!stopwords.empty() && stopwords.contains(folds ? change_case(text, false) : text)) continue;
      kept.push_back(action == 0 ? text : change_case(text, action == 2));
    }
    if (kept.empty()) kept.emplace_back();
    Shape shape = texts.shape;
    shape.back() = std::ssize(kept);
    return std::vector<Object>{Tensor::of_strings(shape, kept)};
  });
}

Results string_split(Node& node) {
  const std::string delimiter = node.text("delimiter", "");
  const int64_t most_splits = node.integer("maxsplit", -1);
  return node.step("StringSplit", {node.input(0)}, [=](std::span<const Object> inputs, Run& run) {
    const Tensor texts = run.to_host(inputs[0].tensor());
    std::vector<std::vector<std::string_view>> rows;
    Shape counts;
    for (const StringHandle handle : texts.elements<StringHandle>()) {
      rows.push_back(split_text(text_of(handle), delimiter, most_splits));
      counts.push_back(std::ssize(rows.back()));
    }
    Shape shape = texts.shape;
    shape.push_back(counts.empty() ? 0 : *std::max_element(counts.begin(), counts.end()));
    const Tensor parts = Tensor::empty(DType::String, shape);
    for (size_t row = 0; row < rows.size(); ++row) {
      StringHandle* slot = parts.elements<StringHandle>().data() + row * shape.back();
      for (const std::string_view part : rows[row]) *slot++ = parts.buffer->strings->intern(part);
    }
    return std::vector<Object>{parts, Tensor::of(DType::Int64, texts.shape, counts)};
  });
}

std::shared_ptr<const NgramCounter> ngram_counter(const Node& node, std::span<const int64_t> pool) {
  const int64_t shortest = node.integer("min_gram_length"), longest = node.integer("max_gram_length");
  const int64_t skips = node.integer("max_skip_count");
  require(shortest >= 1 && shortest <= longest && skips >= 0,
          "expected 1 <= min_gram_length <= max_gram_length", " and max_skip_count >= 0, got ",
          Shape{shortest, longest, skips});
  const int mode = node.choice("mode", {"TF", "IDF", "TFIDF"});
  const auto &columns = node.integers("ngram_indexes"), &starts = node.integers("ngram_counts");
  const auto& weights = node.reals("weights");
  require(weights.empty() || weights.size() == columns.size(), "weights must have ", columns.size(),
          " entries, got ", weights.size());
  auto counter = std::make_shared<NgramCounter>(longest > 1 ? skips : 0, mode == 1);
  size_t index = 0;
  for (int64_t n = 1; n <= std::ssize(starts); ++n) {
    const int64_t start = starts[n - 1], end = n < std::ssize(starts) ? starts[n] : std::ssize(pool);
    require(start >= 0 && start <= end && end <= std::ssize(pool) && (end - start) % n == 0,
            "ngram_counts must cut the pool of ", pool.size(), " into whole n-grams, got ", starts);
    for (int64_t at = start; at < end; at += n, ++index) {
      require(index < columns.size() && columns[index] >= 0 && columns[index] < kMaxElements,
              "ngram_indexes must give a position in the output for n-gram ", index);
      const double weight = mode == 0 || weights.empty() ? 1 : weights[index];
      if (n >= shortest && n <= longest) counter->add(pool.subspan(at, n), columns[index], weight);
    }
  }
  require(index == columns.size() && index > 0, "ngram_indexes must have an entry for each of the pool's ",
          index, " n-grams, got ", columns.size());
  return counter;
}

Results tf_idf_vectorizer(Node& node) {
  const Value x = node.input(0);
  require(x.rank() == 1 || x.rank() == 2, "the input must be [C] or [N, C], got ", x);
  const auto& words = node.texts("pool_strings");
  const auto& numbers = node.integers("pool_int64s");
  const bool is_text = x.dtype() == DType::String;
  require(is_text ? numbers.empty() : words.empty(), "the pool must be of the same kind as the input, ", x);
  const Tensor vocabulary = Tensor::of_strings({std::ssize(words)}, words);
  const auto counter =
      ngram_counter(node, is_text ? vocabulary.elements<const int64_t>() : std::span(numbers));
  const auto& columns = node.integers("ngram_indexes");
  Dims shape = x.shape();
  shape.back() = *std::max_element(columns.begin(), columns.end()) + 1;
  // The counter knows words by their handles, which the vocabulary keeps alive.
  const auto count = [counter, vocabulary](Tensors inputs, Tensors outputs, StringPool&) {
    const auto result = outputs[0].elements<float>();
    std::fill(result.begin(), result.end(), 0.0F);
    const size_t length = inputs[0].shape.back(), width = outputs[0].shape.back();
    for (size_t row = 0; row * width < result.size(); ++row) {
      counter->count(inputs[0].elements<int64_t>().subspan(row * length, length), &result[row * width]);
    }
  };
  constexpr int64_t kRowsForEachThread = 4;
  return on_host("TfIdfVectorizer", {is_text ? x : cast(x, DType::Int64)}, {{DType::Float32, shape}}, count,
                 x.rank() == 2 ? kRowsForEachThread : 0);
}

const Family kStringsFamily("", {
                                    {"StringConcat", string_concat},
                                    {"StringNormalizer", string_normalizer},
                                    {"StringSplit", string_split},
                                    {"TfIdfVectorizer", tf_idf_vectorizer},
                                });

}  // namespace
}  // namespace sardonyx::ops
