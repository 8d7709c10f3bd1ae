// Counts the n-grams of a fixed pool in rows of tokens.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace sardonyx::ops {

// Tokens are integers or string handles.
class NgramCounter {
 public:
  // An n-gram's tokens may be up to `most_skips` apart, all by the same distance. If `presence_only`, it adds
  // its weight once however often it is found.
  NgramCounter(int64_t most_skips, bool presence_only)
      : most_skips_(most_skips), presence_only_(presence_only) {}

  void add(std::span<const int64_t> ngram, int64_t column, float weight);
  // Adds to `columns`.
  void count(std::span<const int64_t> tokens, float* columns) const;

 private:
  // A node of the trie.
  struct Prefix {
    std::unordered_map<int64_t, size_t> longer;
    int64_t column = -1;
    float weight = 0;
  };

  int64_t most_skips_;
  bool presence_only_;
  std::vector<Prefix> prefixes_{1};
};

}  // namespace sardonyx::ops
