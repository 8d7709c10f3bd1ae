#include "ops/host/forest.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"

namespace sardonyx::ops {
namespace {

using Link = Forest::Link;

// Walks that advance together, so that their loads overlap. More would only wait longer for the deepest.
constexpr int kWalks = 8;
// Rows that pass through a tree while it is in the cache.
constexpr int64_t kRowBlock = 256;

// Advances each link to a leaf. Most models have no lower bounds, and most data no NaN.
template <bool kHasLowerBounds, bool kHasNan, int... kWalk>
void walk_to_leaves(const Forest::Split* splits, const double* const* rows, Link* links,
                    std::integer_sequence<int, kWalk...>) {
  const auto step = [splits](Link link, const double* row) __attribute__((always_inline)) {
    const Forest::Split& split = splits[link];
    const double value = row[split.feature];
    size_t way = value <= split.high;
    if constexpr (kHasLowerBounds) way &= size_t{value >= split.low};
    if constexpr (kHasNan) way += 2 * size_t{std::isnan(value)};
    return split.next[way];
  };
  // A fold, because this layer is built without unrolling.
  Link at[] = {links[kWalk]...};
  while ((at[kWalk] & ...) >= 0) ((at[kWalk] = step(at[kWalk], rows[kWalk])), ...);
  ((links[kWalk] = at[kWalk]), ...);
}

void check(const Forest& forest, int64_t features) {
  const auto& splits = forest.splits;
  const int64_t leaves = std::ssize(forest.first_vote) - 1;
  const auto check_link = [&](Link link) {
    require(link < std::ssize(splits) && ~link < leaves, "a tree refers to ", link < 0 ? "leaf " : "node ",
            link < 0 ? ~link : link, ", which does not exist");
  };
  for (const Link root : forest.roots) check_link(root);
  for (const Forest::Vote& vote : forest.votes) {
    require(vote.target >= 0 && vote.target < forest.targets, "targets must be in [0, ", forest.targets,
            "), got ", vote.target);
  }
  std::vector<int64_t> parents(splits.size());
  for (const Forest::Split& split : splits) {
    require(split.feature >= 0 && split.feature < features, "a tree asks for feature ", split.feature,
            " of an input that has ", features);
    for (const Link link : split.next) {
      check_link(link);
      if (link >= 0) ++parents[link];
    }
  }
  // Taking away the splits that have no parent left takes all of them, unless there is a cycle.
  std::vector<Link> taken;
  for (Link link = 0; link < std::ssize(splits); ++link) {
    if (parents[link] == 0) taken.push_back(link);
  }
  for (size_t i = 0; i < taken.size(); ++i) {
    for (const Link link : splits[taken[i]].next) {
      if (link >= 0 && --parents[link] == 0) taken.push_back(link);
    }
  }
  require(taken.size() == splits.size(), "the trees must not have a cycle");
}

}  // namespace

ForestEvaluator::ForestEvaluator(Forest forest, int64_t features)
    : forest_(std::move(forest)), features_(features) {
  check(forest_, features);
  auto& splits = forest_.splits;
  for (const Forest::Split& split : splits) has_lower_bounds_ = has_lower_bounds_ || split.low != -HUGE_VAL;
  const Link leaves = static_cast<Link>(forest_.first_vote.size()) - 1;
  splits.insert(splits.begin(), leaves, {});
  for (Link link = -leaves; link < 0; ++link) splits[leaves + link].next.fill(link);
}

inline void ForestEvaluator::add_votes(Link leaf, double* scores) const {
  const Forest::Vote* end = forest_.votes.data() + forest_.first_vote[~leaf + 1];
  for (const Forest::Vote* vote = forest_.votes.data() + forest_.first_vote[~leaf]; vote != end; ++vote) {
    double& score = scores[vote->target];
    score = forest_.aggregate <= Forest::Aggregate::Sum   ? score + vote->weight
            : forest_.aggregate == Forest::Aggregate::Min ? std::fmin(score, vote->weight)
                                                          : std::fmax(score, vote->weight);
  }
}

void ForestEvaluator::evaluate(const double* x, int64_t rows, double* scores) const {
  const int64_t trees = std::ssize(forest_.roots), targets = forest_.targets;
  const Forest::Split* splits = forest_.splits.data() + forest_.first_vote.size() - 1;
  const bool adds = forest_.aggregate <= Forest::Aggregate::Sum;
  std::fill_n(scores, rows * targets, adds ? 0 : NAN);  // fmin and fmax pass over NaN
  for (int64_t first = 0; first < rows; first += kRowBlock) {
    const int64_t end = std::min(rows, first + kRowBlock);
    const bool may_have_nan =
        has_lower_bounds_ || std::any_of(x + first * features_, x + end * features_,
                                         [](double value) { return std::isnan(value); });
    // Each row meets the trees in order, so its sums do not depend on the batch.
    for (int64_t tree = 0, row = first; tree < trees;) {
      Link links[kWalks];
      const double* inputs[kWalks];
      double* outputs[kWalks];
      int count = 0;
      for (; count < kWalks && tree < trees; ++count) {
        links[count] = forest_.roots[tree];
        inputs[count] = x + row * features_;
        outputs[count] = scores + row * targets;
        if (++row == end) {
          row = first;
          ++tree;
        }
      }
      for (int i = count; i < kWalks; ++i) {
        links[i] = links[0];
        inputs[i] = inputs[0];
      }
      constexpr std::make_integer_sequence<int, kWalks> kEach;
      has_lower_bounds_ ? walk_to_leaves<true, true>(splits, inputs, links, kEach)
      : may_have_nan    ? walk_to_leaves<false, true>(splits, inputs, links, kEach)
                        : walk_to_leaves<false, false>(splits, inputs, links, kEach);
      for (int i = 0; i < count; ++i) add_votes(links[i], outputs[i]);
    }
  }
  for (double* score = scores; score != scores + rows * targets; ++score) {
    if (forest_.aggregate == Forest::Aggregate::Average && trees > 0) *score /= static_cast<double>(trees);
    if (!adds && std::isnan(*score)) *score = 0;
  }
}

}  // namespace sardonyx::ops
