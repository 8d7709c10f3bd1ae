// Decision trees, evaluated without a branch for each comparison.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace sardonyx::ops {

struct Forest {
  // A split's position, or the complement of a leaf's.
  using Link = int32_t;

  // Every comparison is a test for a closed interval.
  struct Split {
    double low;
    double high;
    int32_t feature;
    std::array<Link, 3> next;  // for a value outside the interval, inside it, and NaN
  };
  struct Vote {
    int64_t target;
    double weight;
  };
  enum class Aggregate : uint8_t { Average, Sum, Min, Max };

  std::vector<Link> roots;
  std::vector<Split> splits;
  std::vector<int32_t> first_vote;  // of each leaf, and then the number of votes
  std::vector<Vote> votes;
  int64_t targets = 0;
  Aggregate aggregate = Aggregate::Sum;
};

class ForestEvaluator {
 public:
  // ModelError for a link, a feature or a target that is out of range, and for a cycle.
  ForestEvaluator(Forest forest, int64_t features);

  // x[rows, features] to scores[rows, targets]. A target that gets no vote scores 0.
  void evaluate(const double* x, int64_t rows, double* scores) const;

 private:
  void add_votes(Forest::Link leaf, double* scores) const;

  // Before its splits, it has one for each leaf that leads to itself: a walk that has arrived may go on.
  Forest forest_;
  int64_t features_;
  bool has_lower_bounds_ = false;
};

}  // namespace sardonyx::ops
