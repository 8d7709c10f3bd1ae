#include "ops/host/ngrams.h"

namespace sardonyx::ops {

void NgramCounter::add(std::span<const int64_t> ngram, int64_t column, float weight) {
  size_t prefix = 0;
  for (const int64_t token : ngram) {
    prefix = prefixes_[prefix].longer.try_emplace(token, prefixes_.size()).first->second;
    if (prefix == prefixes_.size()) prefixes_.emplace_back();
  }
  prefixes_[prefix].column = column;
  prefixes_[prefix].weight = weight;
}

void NgramCounter::count(std::span<const int64_t> tokens, float* columns) const {
  const int64_t length = std::ssize(tokens);
  std::unordered_map<int64_t, size_t> counts;
  for (int64_t skips = 0; skips <= most_skips_ && skips < length; ++skips) {
    for (int64_t start = 0; start < length; ++start) {
      size_t prefix = 0;
      for (int64_t at = start; at < length; at += skips + 1) {
        const auto found = prefixes_[prefix].longer.find(tokens[at]);
        if (found == prefixes_[prefix].longer.end()) break;
        prefix = found->second;
        // A single token is the same n-gram at every distance.
        if (prefixes_[prefix].column >= 0 && (skips == 0 || at > start)) ++counts[prefix];
      }
    }
  }
  for (const auto& [prefix, count] : counts) {
    columns[prefixes_[prefix].column] += prefixes_[prefix].weight * (presence_only_ ? 1.0F : count);
  }
}

}  // namespace sardonyx::ops
