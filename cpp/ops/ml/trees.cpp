// The tree ensembles: two encodings of a Forest.
#include <algorithm>
#include <cmath>

#include "ir/constant.h"
#include "ops/host/forest.h"
#include "ops/ml/common.h"

namespace sardonyx::ops::ml {
namespace {

using Link = Forest::Link;
using Reals = std::vector<double>;

// What is worth handing to another thread. Rows share the cost of bringing a tree to the cache.
constexpr int64_t kWalksForEachThread = 1024, kFewestRows = 32;

// In the order of TreeEnsemble's codes.
enum Mode : uint8_t { kLessEqual, kLess, kGreaterEqual, kGreater, kEqual, kNotEqual, kMember, kLeaf };
constexpr std::string_view kModeNames[] = {"BRANCH_LEQ", "BRANCH_LT",  "BRANCH_GTE",    "BRANCH_GT",
                                           "BRANCH_EQ",  "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF"};

int32_t checked_index(int64_t number, std::string_view name) {
  require(number >= 0 && number < INT32_MAX, name, " must be in [0, 2^31), got ", number);
  return static_cast<int32_t>(number);
}

// Orderings all become upper bounds, which are the quickest to test: x < t is x <= the double below t.
Forest::Split split_for(int mode, double threshold, int32_t feature, Link yes, Link no, Link missing) {
  if (mode == kGreater || mode == kGreaterEqual || mode == kNotEqual) std::swap(yes, no);
  if (mode == kEqual || mode == kNotEqual) return {threshold, threshold, feature, {no, yes, missing}};
  // Nothing is above or below NaN.
  if (std::isnan(threshold) && (mode == kGreater || mode == kGreaterEqual)) no = yes;
  if (mode == kLess || mode == kGreaterEqual) {
    threshold = threshold == -HUGE_VAL ? NAN : std::nextafter(threshold, -HUGE_VAL);
  }
  return {-HUGE_VAL, threshold, feature, {no, yes, missing}};
}

// A binary search for one of the sorted members.
Link add_search(Forest& forest, std::span<const double> members, int32_t feature, Link yes, Link no) {
  if (members.empty()) return no;
  const size_t half = members.size() / 2;
  if (half > 0) {
    const Link lower = add_search(forest, members.first(half), feature, yes, no);
    const Link upper = add_search(forest, members.subspan(half), feature, yes, no);
    forest.splits.push_back(split_for(kLess, members[half], feature, lower, upper, no));
  } else {
    forest.splits.push_back(split_for(kEqual, members[0], feature, yes, no, no));
  }
  return checked_index(std::ssize(forest.splits) - 1, "the number of nodes");
}

// Empty if it is missing.
Reals tensor_list(const Node& node, std::string_view name) {
  if (!node.has(name)) return {};
  const Tensor tensor = node.tensor(name)->tensor();
  require(is_real(tensor.dtype), name, " must hold numbers, got ", tensor);
  Reals reals(tensor.size());
  for (size_t i = 0; i < reals.size(); ++i) {
    reals[i] = load_number(tensor.dtype, tensor.data + i * size_of(tensor.dtype)).real();
  }
  return reals;
}

// A list of floats that may also be given as a tensor of doubles.
Reals wide_list(const Node& node, const std::string& name) {
  const std::string as_tensor = name + "_as_tensor";
  if (!node.has(as_tensor)) return node.reals(name);
  require(node.reals(name).empty(), "expected only one of ", name, " and ", as_tensor);
  return tensor_list(node, as_tensor);
}

// Lists that run in parallel.
struct Columns {
  const Node& node;
  size_t length;

  void check(std::string_view name, size_t size) const {
    require(size == length, name, " must have ", length, " entries, got ", size);
    checked_index(static_cast<int64_t>(size), "the length of a list");
  }
  // An optional one that is missing is all zeros.
  Shape integers(std::string_view name, bool optional = false) const {
    const Shape& list = node.integers(name);
    if (optional && list.empty()) return Shape(length);
    check(name, list.size());
    return list;
  }
};

// The older encoding, in which nodes and leaves share one list and are known by (tree, id). The attributes
// of the votes start with `prefix`.
Forest forest_by_ids(const Node& node, const std::string& prefix) {
  const auto& mode_names = node.texts("nodes_modes");
  const Columns nodes{node, mode_names.size()};
  const Shape trees = nodes.integers("nodes_treeids"), ids = nodes.integers("nodes_nodeids");
  const Shape features = nodes.integers("nodes_featureids");
  const Shape yes_ids = nodes.integers("nodes_truenodeids"), no_ids = nodes.integers("nodes_falsenodeids");
  const Shape missing_is_yes = nodes.integers("nodes_missing_value_tracks_true", /*optional=*/true);
  const Reals thresholds = wide_list(node, "nodes_values");
  nodes.check("nodes_values", thresholds.size());
  wide_list(node, "nodes_hitrates");  // only a hint

  using Key = std::pair<int64_t, int64_t>;
  std::vector<std::pair<Key, Link>> links;
  std::vector<int> modes;
  Link splits = 0, leaves = 0;
  for (size_t i = 0; i < nodes.length; ++i) {
    modes.push_back(std::find(std::begin(kModeNames), std::end(kModeNames), mode_names[i]) - kModeNames);
    require(modes[i] < kMember || modes[i] == kLeaf, "nodes_modes must be comparisons or LEAF, got '",
            mode_names[i], "'");
    links.emplace_back(Key(trees[i], ids[i]), modes[i] == kLeaf ? ~leaves++ : splits++);
  }
  if (!std::ranges::is_sorted(links)) std::ranges::sort(links);
  for (size_t i = 1; i < links.size(); ++i) {
    const auto [tree, id] = links[i].first;
    require(links[i].first != links[i - 1].first, "tree ", tree, " has node ", id, " twice");
  }
  // Converters number a tree's nodes without gaps, so one is found by its distance from the last.
  size_t place = 0;
  const auto link_to = [&](int64_t tree, int64_t id) {
    const Key key(tree, id);
    if (place < links.size())
      place += static_cast<size_t>(id) - static_cast<size_t>(links[place].first.second);
    if (place >= links.size() || links[place].first != key)
      place = std::ranges::lower_bound(links, key, {}, &std::pair<Key, Link>::first) - links.begin();
    require(place < links.size() && links[place].first == key, "tree ", tree, " refers to node ", id,
            ", which does not exist");
    return links[place].second;
  };

  Forest forest;
  std::vector<uint8_t> is_child(leaves + splits);
  for (size_t i = 0; i < nodes.length; ++i) {
    if (modes[i] == kLeaf) continue;
    const Link yes = link_to(trees[i], yes_ids[i]), no = link_to(trees[i], no_ids[i]);
    is_child[leaves + yes] = is_child[leaves + no] = 1;
    const int32_t feature = checked_index(features[i], "nodes_featureids");
    forest.splits.push_back(
        split_for(modes[i], thresholds[i], feature, yes, no, missing_is_yes[i] ? yes : no));
  }
  const int64_t* rooted = nullptr;
  for (const auto& [tree_and_id, link] : links) {
    if (is_child[leaves + link] || (rooted && *rooted == tree_and_id.first)) continue;
    rooted = &tree_and_id.first;
    forest.roots.push_back(link);
  }

  const Reals weights = wide_list(node, prefix + "_weights");
  const Columns votes{node, weights.size()};
  const Shape targets = votes.integers(prefix + "_ids"), vote_trees = votes.integers(prefix + "_treeids");
  const Shape vote_ids = votes.integers(prefix + "_nodeids");
  std::vector<Link> voters;
  forest.first_vote.resize(leaves + 1);
  for (size_t i = 0; i < votes.length; ++i) {
    voters.push_back(link_to(vote_trees[i], vote_ids[i]));
    if (voters[i] < 0) ++forest.first_vote[~voters[i]];  // some converters also list weights for inner nodes
  }
  for (Link leaf = 0; leaf < leaves; ++leaf) forest.first_vote[leaf + 1] += forest.first_vote[leaf];
  forest.votes.resize(forest.first_vote.back());
  for (size_t i = votes.length; i-- > 0;) {
    if (voters[i] < 0) forest.votes[--forest.first_vote[~voters[i]]] = {targets[i], weights[i]};
  }
  return forest;
}

// TreeEnsemble's encoding, in which nodes and leaves have their own lists and are known by position.
Forest forest_by_positions(const Node& node) {
  const Reals modes = tensor_list(node, "nodes_modes"), thresholds = tensor_list(node, "nodes_splits");
  const Columns nodes{node, modes.size()};
  nodes.check("nodes_splits", thresholds.size());
  const Shape features = nodes.integers("nodes_featureids");
  const Shape yes_ids = nodes.integers("nodes_truenodeids"), yes_is_leaf = nodes.integers("nodes_trueleafs");
  const Shape no_ids = nodes.integers("nodes_falsenodeids"), no_is_leaf = nodes.integers("nodes_falseleafs");
  const Shape missing_is_yes = nodes.integers("nodes_missing_value_tracks_true", /*optional=*/true);
  tensor_list(node, "nodes_hitrates");  // only a hint
  Reals members = tensor_list(node, "membership_values");
  const auto link_to = [&](int64_t position, bool is_leaf) {
    require(is_leaf || position < std::ssize(modes), "a tree refers to node ", position,
            ", which does not exist");
    const Link link = checked_index(position, "a node's position");
    return is_leaf ? ~link : link;
  };

  Forest forest;
  forest.splits.resize(nodes.length);
  auto next_set = members.begin();
  for (size_t i = 0; i < nodes.length; ++i) {
    require(modes[i] >= 0 && modes[i] <= int{kMember}, "nodes_modes must be in [0, 6], got ", modes[i]);
    const auto mode = static_cast<int>(modes[i]);
    const Link yes = link_to(yes_ids[i], yes_is_leaf[i]), no = link_to(no_ids[i], no_is_leaf[i]);
    const Link missing = missing_is_yes[i] ? yes : no;
    const int32_t feature = checked_index(features[i], "nodes_featureids");
    if (mode != kMember) {
      forest.splits[i] = split_for(mode, thresholds[i], feature, yes, no, missing);
      continue;
    }
    require(next_set != members.end(), "membership_values has no set for node ", i);
    const auto end = std::find_if(next_set, members.end(), [](double member) { return std::isnan(member); });
    std::sort(next_set, end);
    const Link search = add_search(forest, {next_set, end}, feature, yes, no);
    forest.splits[i] = split_for(kLessEqual, HUGE_VAL, feature, search, no, missing);
    next_set = end + (end != members.end());
  }
  for (const int64_t root : node.integers("tree_roots")) forest.roots.push_back(link_to(root, false));
  const Reals weights = tensor_list(node, "leaf_weights");
  const Shape targets = Columns{node, weights.size()}.integers("leaf_targetids");
  forest.first_vote.push_back(0);
  for (size_t i = 0; i < weights.size(); ++i) {
    forest.votes.push_back({targets[i], weights[i]});
    forest.first_vote.push_back(static_cast<int32_t>(i + 1));
  }
  return forest;
}

// [N, targets] in float64, in which every threshold and weight is exact.
Value scores_of(const Node& node, Forest built, int64_t targets) {
  const Value x = as_rows(cast(node.input(0), DType::Float64));
  require(targets > 0, "expected at least one target, got ", targets);
  built.targets = targets;
  const int64_t grain = kWalksForEachThread / (std::ssize(built.roots) + 1) + kFewestRows;
  const auto forest = std::make_shared<const ForestEvaluator>(std::move(built), x.dim(1).pin());
  const auto evaluate = [forest](Tensors inputs, Tensors outputs, StringPool&) {
    const Tensor& rows = inputs[0];
    forest->evaluate(rows.elements<double>().data(), rows.shape[0], outputs[0].elements<double>().data());
  };
  const Value scores = on_host("Forest", {x}, {{DType::Float64, {x.dim(0), targets}}}, evaluate, grain)[0];
  const Reals base = wide_list(node, "base_values");
  require(base.size() <= 1 || std::ssize(base) == targets, "base_values must have ", targets,
          " entries, got ", base.size());
  return base.empty() ? scores : scores + real_constant(base, DType::Float64);
}

Results tree_ensemble(Node& node) {
  const int64_t aggregate = node.integer("aggregate_function", 1),
                transform = node.integer("post_transform", 0);
  require(aggregate >= 0 && aggregate <= 3, "aggregate_function must be in [0, 3], got ", aggregate);
  require(transform >= 0 && transform <= 4, "post_transform must be in [0, 4], got ", transform);
  Forest forest = forest_by_positions(node);
  forest.aggregate = static_cast<Forest::Aggregate>(aggregate);
  const Value scores = scores_of(node, std::move(forest), node.integer("n_targets", 1));
  return cast(transformed(scores, static_cast<Transform>(transform)), node.input(0).dtype());
}

Results tree_ensemble_regressor(Node& node) {
  using enum Forest::Aggregate;
  constexpr Forest::Aggregate kAggregates[] = {Sum, Average, Min, Max};
  Forest forest = forest_by_ids(node, "target");
  forest.aggregate = kAggregates[node.choice("aggregate_function", {"SUM", "AVERAGE", "MIN", "MAX"})];
  return final_scores(node, scores_of(node, std::move(forest), node.integer("n_targets", 1)));
}

Results tree_ensemble_classifier(Node& node) {
  const Tensor labels = one_list_of(node, {"classlabels_int64s", "classlabels_strings"});
  Forest forest = forest_by_ids(node, "class");
  const int64_t column = forest.votes.empty() ? 0 : forest.votes[0].target;
  const Transform transform = post_transform(node);
  bool one_column = labels.size() == 2,
       are_chances = transform == Transform::None || transform == Transform::Probit;
  for (const Forest::Vote& vote : forest.votes) {
    one_column = one_column && vote.target == column;
    are_chances = are_chances && vote.weight >= 0;
  }
  // Ranked as they are reported, so that sums which differ only by the weights' rounding are ties.
  Value scores = cast(scores_of(node, std::move(forest), labels.size()), DType::Float32);
  // Converters give a model of two classes one column: the second class's probability, or else its margin.
  if (one_column) {
    const Value second = slice(scores, 1, column, 1);
    scores = concat({are_chances ? 1 - second : -second, second}, 1);
  }
  return classified(node, labels, scores, scores);
}

const Family kMlTreesFamily(kDomain, {
                                         {"TreeEnsemble", tree_ensemble, kAllInputs},
                                         {"TreeEnsembleClassifier", tree_ensemble_classifier, kAllInputs},
                                         {"TreeEnsembleRegressor", tree_ensemble_regressor, kAllInputs},
                                     });

}  // namespace
}  // namespace sardonyx::ops::ml
