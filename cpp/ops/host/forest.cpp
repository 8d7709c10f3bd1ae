#include "ops/host/forest.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace sardonyx::ops {
namespace {

// Walks that advance in turn, so that their loads overlap. They are as many rows as there are, to keep one
// tree in the cache, and then several trees.
constexpr int kWalks = 256;

struct Walk {
  Forest::Link link;
  int32_t slot;
  const double* row;
};

// Leaves each walk's leaf at its slot. Walks that arrive drop out, so a deep path delays no other.
void walk_to_leaves(const Forest::Split* splits, Walk* walks, int count, Forest::Link* leaves) {
  while (count > 0) {
    Walk* kept = walks;
    for (const Walk* walk = walks; walk != walks + count; ++walk) {
      const Forest::Split& split = splits[walk->link];
      const double value = walk->row[split.feature];
      const int inside = static_cast<int>(value >= split.low) & static_cast<int>(value <= split.high);
      const Forest::Link next = split.next[inside + 2 * static_cast<int>(std::isnan(value))];
      leaves[walk->slot] = next;
      *kept = {next, walk->slot, walk->row};
      kept += next >= 0;
    }
    count = static_cast<int>(kept - walks);
  }
}

}  // namespace

void Forest::check(int64_t features) const {
  const int64_t leaves = std::ssize(first_vote) - 1;
  const auto check_link = [&](Link link) {
    require(link < std::ssize(splits) && ~link < leaves, "a tree refers to ", link < 0 ? "leaf " : "node ",
            link < 0 ? ~link : link, ", which does not exist");
  };
  for (const Link root : roots) check_link(root);
  for (const Vote& vote : votes) {
    require(vote.target >= 0 && vote.target < targets, "targets must be in [0, ", targets, "), got ",
            vote.target);
  }
  std::vector<int64_t> parents(splits.size());
  for (const Split& split : splits) {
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

void Forest::evaluate(const double* x, int64_t rows, int64_t features, double* scores) const {
  const bool adds = aggregate == Aggregate::Sum || aggregate == Aggregate::Average;
  std::fill_n(scores, rows * targets, adds ? 0 : NAN);  // fmin and fmax pass over NaN
  Walk walks[kWalks];
  Link leaves[kWalks];
  for (int64_t first_row = 0; first_row < rows; first_row += kWalks) {
    const int64_t block = std::min<int64_t>(kWalks, rows - first_row), group = kWalks / block;
    for (int64_t first_tree = 0; first_tree < std::ssize(roots); first_tree += group) {
      const int64_t trees = std::min(group, std::ssize(roots) - first_tree);
      int count = 0, slot = 0;
      for (int64_t tree = 0; tree < trees; ++tree) {
        const Link root = roots[first_tree + tree];
        for (int64_t row = 0; row < block; ++row, ++slot) {
          leaves[slot] = root;
          if (root >= 0) walks[count++] = {root, slot, x + (first_row + row) * features};
        }
      }
      walk_to_leaves(splits.data(), walks, count, leaves);
      const Link* leaf = leaves;
      for (int64_t tree = 0; tree < trees; ++tree) {
        for (int64_t row = 0; row < block; ++row, ++leaf) {
          double* row_scores = scores + (first_row + row) * targets;
          const Vote* end = votes.data() + first_vote[~*leaf + 1];
          for (const Vote* vote = votes.data() + first_vote[~*leaf]; vote != end; ++vote) {
            double& score = row_scores[vote->target];
            score = adds                          ? score + vote->weight
                    : aggregate == Aggregate::Min ? std::fmin(score, vote->weight)
                                                  : std::fmax(score, vote->weight);
          }
        }
      }
    }
  }
  for (double* score = scores; score != scores + rows * targets; ++score) {
    if (aggregate == Aggregate::Average && !roots.empty()) *score /= static_cast<double>(roots.size());
    if (!adds && std::isnan(*score)) *score = 0;
  }
}

}  // namespace sardonyx::ops
