// Linear models and support vector machines, as matrix products.
#include <algorithm>
#include <cmath>

#include "ops/ml/common.h"

namespace sardonyx::ops::ml {
namespace {

// A list attribute as a matrix with a column for each feature of `x`.
Value rows_like(const Node& node, std::string_view name, Value x) {
  const int64_t size = std::ssize(node.reals(name)), width = x.dim(1).pin();
  require(width > 0 && size > 0 && size % width == 0, name, " must be whole rows as wide as ", x, ", got ",
          size, " numbers");
  return reshape(real_constant(node.reals(name), x.dtype()), {size / width, width});
}

Value dot_products(Value x, Value rows) { return matmul(x, swap_axes(rows, 0, 1)); }

// A list attribute whose length the rest of the model fixes.
Value list_of(const Node& node, std::string_view name, Dim length, DType dtype = DType::Float64) {
  const Value list = real_constant(node.reals(name), dtype);
  require(list.dim(0) == length, name, " must have ", length, " entries, got ", list.dim(0));
  return list;
}

Value linear_scores(const Node& node) {
  const Value x = as_rows(real_input(node));
  const Value scores = dot_products(x, rows_like(node, "coefficients", x));
  if (node.reals("intercepts").empty()) return scores;
  return scores + list_of(node, "intercepts", scores.dim(1), x.dtype());
}

// One score for two classes is that of the second.
Value for_both_classes(Value scores, const Tensor& labels) {
  return scores.dim(1) == 1 && labels.size() == 2 ? concat({-scores, scores}, 1) : scores;
}

Tensor class_labels(const Node& node) {
  return one_list_of(node, {"classlabels_ints", "classlabels_strings"});
}

// `multi_class` says how the model was trained, and changes nothing here.
Results linear_classifier(Node& node) {
  node.flag("multi_class");
  const Tensor labels = class_labels(node);
  const Value scores = for_both_classes(linear_scores(node), labels);
  return classified(node, labels, scores, scores);
}

Results linear_regressor(Node& node) {
  const Value scores = linear_scores(node);
  require(scores.dim(1) == node.integer("targets", 1), "coefficients must have a row for each of ",
          node.integer("targets", 1), " targets, got ", scores.dim(1));
  return final_scores(node, scores);
}

// Machines work in float64, since their sums cancel.
Value machine_input(const Node& node) { return as_rows(cast(node.input(0), DType::Float64)); }

// [N, vectors]. A distance that comes from dot products cancels, so the features are centred first, and those
// that are still large beside the kernel's width are subtracted one by one.
Value squared_distances(const Node& node, Value x, Value vectors, double gamma) {
  constexpr double kLargestCancelled = 1 << 16;
  const std::vector<double>& elements = node.reals("support_vectors");
  const int64_t width = vectors.dim(1).pin();
  std::vector<double> centres;
  Shape narrow;
  Value distances = scalar(0, x.dtype());
  for (int64_t feature = 0; feature < width; ++feature) {
    double reach = 0;
    for (size_t i = feature; i < elements.size(); i += width)
      reach = std::max(reach, std::abs(elements[i] - elements[feature]));
    if (std::isfinite(elements[feature]) && std::abs(gamma) * reach * reach <= kLargestCancelled) {
      narrow.push_back(feature);
      centres.push_back(elements[feature]);
    } else {
      const Value gaps = slice(x, 1, feature, 1) - select(vectors, 1, feature);
      distances = distances + gaps * gaps;
    }
  }
  const auto centred = [&](Value rows) {
    if (std::ssize(narrow) < width)
      rows = take(rows, constant(Tensor::of(DType::Int64, {std::ssize(narrow)}, narrow)), 1);
    return rows - real_constant(centres, x.dtype());
  };
  const Value a = centred(x), b = centred(vectors), norms = reduce(Reduction::Sum, a * a, {1}, true);
  const Value sums = norms + reduce(Reduction::Sum, b * b, {1}) - 2 * dot_products(a, b);
  return distances + where(equal(norms, INFINITY), norms, sums);
}

// [N, vectors]
Value kernel_values(const Node& node, Value x, int64_t count) {
  const Value vectors = rows_like(node, "support_vectors", x), dots = dot_products(x, vectors);
  require(vectors.dim(0) == count, "expected ", count, " support vectors as wide as ", x, ", got ",
          vectors.dim(0));
  std::vector<double> parameters = node.reals("kernel_params");
  require(parameters.empty() || parameters.size() == 3, "kernel_params must be [gamma, coef0, degree], got ",
          parameters);
  parameters.resize(3);
  const double gamma = parameters[0], offset = parameters[1], degree = parameters[2];
  switch (node.choice("kernel_type", {"LINEAR", "POLY", "RBF", "SIGMOID"})) {
    case 0: return dots;
    case 1: return power(gamma * dots + offset, degree);
    case 2: return exp(-gamma * squared_distances(node, x, vectors, gamma));
    default: return tanh(gamma * dots + offset);
  }
}

// A machine without support vectors holds its weights as coefficients.
Value primal_scores(const Node& node, Value x) {
  const Value scores = dot_products(x, rows_like(node, "coefficients", x));
  return scores + list_of(node, "rho", node.reals("rho").size() == 1 ? 1 : scores.dim(1));
}

Results svm_regressor(Node& node) {
  const Value x = machine_input(node);
  const int64_t count = node.integer("n_supports", 0);
  const Value scores =
      count == 0 ? primal_scores(node, x)
                 : matmul(kernel_values(node, x, count), unsqueeze(list_of(node, "coefficients", count), 1)) +
                       list_of(node, "rho", 1);
  return final_scores(node, node.flag("one_class") ? 2 * cast(greater(scores, 0), x.dtype()) - 1 : scores);
}

// Wu, Lin and Weng's second method: the class probabilities p that best explain the pairwise ones, by
// coordinate descent on p'Qp. The loose tolerance is LIBSVM's, whose answers the models are meant to give.
void couple_row(const double* pairwise, int64_t classes, double* p) {
  std::vector<double> q(classes * classes), qp(classes);
  for (int64_t i = 0; i < classes; ++i) {
    for (int64_t j = i + 1; j < classes; ++j) {
      const double wins = *pairwise++, loses = 1 - wins;
      q[i * classes + i] += loses * loses;
      q[j * classes + j] += wins * wins;
      q[i * classes + j] = q[j * classes + i] = -wins * loses;
    }
  }
  std::fill_n(p, classes, 1.0 / classes);
  for (int64_t sweep = 0; sweep < std::max<int64_t>(100, classes); ++sweep) {
    double objective = 0, worst = 0;
    for (int64_t i = 0; i < classes; ++i) {
      qp[i] = 0;
      for (int64_t j = 0; j < classes; ++j) qp[i] += q[i * classes + j] * p[j];
      objective += p[i] * qp[i];
    }
    if (std::isnan(objective)) std::fill_n(p, classes, objective);
    for (const double slope : qp) worst = std::max(worst, std::abs(slope - objective));
    if (worst < 0.005 / classes) return;
    for (int64_t i = 0; i < classes; ++i) {
      const double* row = &q[i * classes];
      const double change = (objective - qp[i]) / row[i], total = 1 + change;
      objective = (objective + change * (change * row[i] + 2 * qp[i])) / (total * total);
      p[i] += change;
      for (int64_t j = 0; j < classes; ++j) {
        qp[j] = (qp[j] + change * row[j]) / total;
        p[j] /= total;
      }
    }
  }
}

Value class_probabilities(const Node& node, Value margins, int64_t classes) {
  const Value odds =
      margins * list_of(node, "prob_a", margins.dim(1)) + list_of(node, "prob_b", margins.dim(1));
  const Value pairwise = clamp(sigmoid(-odds), 1e-7, 1 - 1e-7);
  const auto couple = [classes](Tensors inputs, Tensors outputs, StringPool&) {
    for (int64_t row = 0; row < inputs[0].shape[0]; ++row) {
      couple_row(&inputs[0].elements<double>()[row * inputs[0].shape[1]], classes,
                 &outputs[0].elements<double>()[row * classes]);
    }
  };
  return on_host("CoupleProbabilities", {pairwise}, {{DType::Float64, {margins.dim(0), classes}}}, couple)[0];
}

// One machine for each pair of classes, which votes for the first if its margin is positive.
Results svm_classifier(Node& node) {
  const Value x = machine_input(node);
  const Tensor labels = class_labels(node);
  const int64_t classes = labels.size();
  const auto& counts = node.integers("vectors_per_class");
  int64_t total = 0;
  for (const int64_t count : counts) {
    require(count >= 0 && count <= std::ssize(node.reals("support_vectors")) - total,
            "vectors_per_class must count the support vectors, got ", counts);
    total += count;
  }
  if (total == 0) {
    const Value scores = for_both_classes(primal_scores(node, x), labels);
    return classified(node, labels, scores, scores);
  }
  require(classes >= 2 && std::ssize(counts) == classes,
          "vectors_per_class must have an entry for each of at least 2 labels, got ", counts, " for ",
          classes);
  const Value kernel = kernel_values(node, x, total);
  const Value weights = reshape(list_of(node, "coefficients", (classes - 1) * total), {classes - 1, total});
  const Value rho = list_of(node, "rho", classes * (classes - 1) / 2);

  // What each class's vectors add to its contest with each of the other classes.
  Values shares;
  int64_t start = 0;
  for (const int64_t count : counts) {
    shares.push_back(dot_products(slice(kernel, 1, start, count), slice(weights, 1, start, count)));
    start += count;
  }
  Shape first_share, second_share, contest(classes * (classes - 1)), is_second(contest.size());
  for (int64_t i = 0; i < classes; ++i) {
    for (int64_t j = i + 1; j < classes; ++j) {
      first_share.push_back(i * (classes - 1) + j - 1);
      second_share.push_back(j * (classes - 1) + i);
      contest[first_share.back()] = contest[second_share.back()] = std::ssize(first_share) - 1;
      is_second[second_share.back()] = 1;
    }
  }
  const auto list = [](const Shape& numbers) {
    return constant(Tensor::of(DType::Int64, {std::ssize(numbers)}, numbers));
  };
  const Value all_shares = concat(shares, 1);
  const Value margins =
      take(all_shares, list(first_share), 1) + take(all_shares, list(second_share), 1) + rho;
  const Value won = abs(cast(greater(take(margins, list(contest), 1), 0), DType::Int64) - list(is_second));
  const Value votes = reduce(Reduction::Sum, unflatten(won, 1, {classes, classes - 1}), {2});
  const bool calibrated = !node.reals("prob_a").empty();
  return classified(
      node, labels, votes,
      calibrated ? class_probabilities(node, margins, classes) : for_both_classes(margins, labels));
}

const Family kMlLinearFamily(kDomain, {
                                          {"LinearClassifier", linear_classifier},
                                          {"LinearRegressor", linear_regressor},
                                          {"SVMClassifier", svm_classifier},
                                          {"SVMRegressor", svm_regressor},
                                      });

}  // namespace
}  // namespace sardonyx::ops::ml
