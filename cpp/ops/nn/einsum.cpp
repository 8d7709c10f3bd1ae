// Einsum: diagonals as views, sums as early as possible, and then a MatMul for each pair, smallest first.
#include <algorithm>
#include <array>

#include "ops/nn/operands.h"

namespace sardonyx::ops {
namespace {

// A character for each axis. The axes of an ellipsis count up from 1 toward the front, so they align on the
// right as in broadcasting, and come before every letter.
using Labels = std::string;
constexpr size_t kLabelCount = 128;
constexpr std::string_view kEllipsis = "...";

bool contains(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }

Labels ellipsis_labels(int count) {
  Labels labels;
  for (int label = count; label > 0; --label) labels += static_cast<char>(label);
  return labels;
}

// The letters before and after the ellipsis.
struct Subscripts {
  std::string front;
  std::string back;
  bool has_ellipsis;
};

Subscripts parse_term(const std::string& term) {
  const size_t dots = term.find(kEllipsis);
  Subscripts parsed{term.substr(0, dots), dots == Labels::npos ? "" : term.substr(dots + kEllipsis.size()),
                    dots != Labels::npos};
  for (const char letter : parsed.front + parsed.back) {
    require((letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z'),
            "a term of the equation must be letters and at most one ellipsis, got '", term, "'");
  }
  return parsed;
}

struct Operand {
  Value value;
  Labels labels;

  // With these labels, in this order; one that it lacks is an axis of extent 1.
  Value arranged(const Labels& order) const {
    Axes permutation;
    for (const char label : order) {
      if (contains(labels, label)) permutation.push_back(static_cast<int64_t>(labels.find(label)));
    }
    Value result = transpose(value, permutation);
    for (int axis = 0; axis < std::ssize(order); ++axis) {
      if (!contains(labels, order[axis])) result = unsqueeze(result, axis);
    }
    return result;
  }
};

class Contraction {
 public:
  Contraction(std::string equation, const Values& inputs) {
    std::erase(equation, ' ');
    const size_t arrow = equation.find("->");
    const std::string left = equation.substr(0, arrow) + ",";
    const int64_t terms = std::count(left.begin(), left.end(), ',');
    require(terms == std::ssize(inputs), "the equation '", equation, "' has ", terms,
            " operands, but the node has ", inputs.size());
    size_t start = 0;
    for (const Value input : inputs) {
      const size_t end = left.find(',', start);
      add_operand(left.substr(start, end - start), input);
      start = end + 1;
    }
    read_output(arrow == Labels::npos ? std::optional<std::string>() : equation.substr(arrow + 2), left);
    for (Operand& operand : operands_) drop_broadcast_axes(operand);
  }

  Value evaluate() {
    if (sums_no_terms()) return zeros(extents(output_), compute_type(operands_[0].value.dtype()));
    for (size_t i = 0; i < operands_.size(); ++i) sum_private_labels(i);
    while (operands_.size() > 1) {
      const auto [first, second] = cheapest_pair();
      operands_[first] = contract(operands_[first], operands_[second], needed_without(first, second));
      operands_.erase(operands_.begin() + static_cast<ptrdiff_t>(second));
    }
    return operands_[0].arranged(output_);
  }

 private:
  // Pairs are chosen among this many operands at a time, which keeps the search linear in their number.
  static constexpr size_t kSearchWindow = 8;

  Dim extent(char label) const { return extents_[label].value_or(1); }
  Dims extents(const Labels& labels) const {
    Dims shape;
    for (const char label : labels) shape.push_back(extent(label));
    return shape;
  }

  void add_operand(const std::string& term, Value value) {
    require(bool(value), "the operand for '", term, "' is missing");
    const Subscripts parsed = parse_term(term);
    const int64_t unnamed = value.rank() - std::ssize(parsed.front) - std::ssize(parsed.back);
    require(parsed.has_ellipsis ? unnamed >= 0 : unnamed == 0, "the term '", term, "' does not fit ", value);
    ellipsis_rank_ = std::max(ellipsis_rank_, static_cast<int>(unnamed));
    Labels labels = parsed.front + ellipsis_labels(static_cast<int>(unnamed)) + parsed.back;
    for (int axis = value.rank() - 1; axis >= 0; --axis) {
      const auto first = static_cast<int>(labels.find(labels[axis]));
      if (first != axis) {
        require(value.dim(first) == value.dim(axis), "the term '", term,
                "' repeats a letter over axes that differ: ", value);
        value = diagonal(value, first, axis);
        labels.erase(axis, 1);
        continue;
      }
      const Dim size = value.dim(axis);
      std::optional<Dim>& known = extents_[labels[axis]];
      // A static extent is preferred, so that a view of constant weights stays static.
      if (!known || (*known == size ? size.is_static() : *known == 1)) known = size;
      require(*known == size || size == 1, "the term '", term, "' is ", value,
              ", but another gives its axis ", axis, " the extent ", *known);
    }
    operands_.push_back({value, labels});
  }

  void read_output(const std::optional<std::string>& term, const std::string& left) {
    if (!term) {
      output_ = ellipsis_labels(ellipsis_rank_);
      for (char letter = 'A'; letter <= 'z'; ++letter) {
        if (std::count(left.begin(), left.end(), letter) == 1) output_ += letter;
      }
      return;
    }
    const Subscripts parsed = parse_term(*term);
    output_ = parsed.front + ellipsis_labels(parsed.has_ellipsis ? ellipsis_rank_ : 0) + parsed.back;
    for (size_t axis = 0; axis < output_.size(); ++axis) {
      require(extents_[output_[axis]] && output_.find(output_[axis]) == axis,
              "the output's letters must be distinct and come from the operands, got '", *term, "'");
    }
  }

  void drop_broadcast_axes(Operand& operand) {
    for (int axis = operand.value.rank() - 1; axis >= 0; --axis) {
      if (operand.value.dim(axis) == extent(operand.labels[axis])) continue;
      operand.value = squeeze(operand.value, axis);
      operand.labels.erase(axis, 1);
    }
  }

  // The labels of two operands that the output or a third operand has too.
  Labels needed_without(size_t first, size_t second) const {
    Labels needed;
    for (const char label : operands_[first].labels + operands_[second].labels) {
      bool wanted = contains(output_, label);
      for (size_t i = operands_.size(); !wanted && i-- > 0;) {
        wanted = i != first && i != second && contains(operands_[i].labels, label);
      }
      if (wanted && !contains(needed, label)) needed += label;
    }
    return needed;
  }

  // Such a sum must not go on into a product, where an infinity would turn it into NaN.
  bool sums_no_terms() const {
    return std::ranges::any_of(operands_, [&](const Operand& operand) {
      return std::ranges::any_of(operand.labels,
                                 [&](char label) { return !contains(output_, label) && extent(label) == 0; });
    });
  }

  void sum_private_labels(size_t index) {
    const Labels kept = needed_without(index, index);
    Operand& operand = operands_[index];
    Axes summed;
    for (int axis = 0; axis < operand.value.rank(); ++axis) {
      if (!contains(kept, operand.labels[axis])) summed.push_back(axis);
    }
    if (!summed.empty()) operand = {reduce(Reduction::Sum, operand.value, summed), kept};
  }

  // The pair whose product adds least to what is held.
  std::pair<size_t, size_t> cheapest_pair() const {
    const auto size = [&](const Labels& labels) { return product(extents(labels)); };
    std::pair<size_t, size_t> best = {0, 1};
    std::optional<Dim> least;
    for (size_t second = 1; second < std::min(operands_.size(), kSearchWindow); ++second) {
      for (size_t first = 0; first < second; ++first) {
        const Dim growth = size(needed_without(first, second)) - size(operands_[first].labels) -
                           size(operands_[second].labels);
        if (least && growth >= *least) continue;
        best = {first, second};
        least = growth;
      }
    }
    return best;
  }

  Operand contract(const Operand& a, const Operand& b, const Labels& needed) const {
    Labels batch, rows, inner, columns;
    for (const char label : a.labels)
      (!contains(needed, label) ? inner : contains(b.labels, label) ? batch : rows) += label;
    for (const char label : b.labels) {
      if (!contains(a.labels, label)) columns += label;
    }
    if (inner.empty()) return {widen(a.arranged(needed)) * widen(b.arranged(needed)), needed};
    const auto matrices = [&](const Operand& operand, const Labels& down, const Labels& across) {
      return reshape(operand.arranged(batch + down + across),
                     joined(extents(batch), {product(extents(down)), product(extents(across))}));
    };
    const Labels labels = batch + rows + columns;
    const Value left = matrices(a, rows, inner);
    return {reshape(matmul(left, matrices(b, inner, columns)), extents(labels)), labels};
  }

  std::vector<Operand> operands_;
  Labels output_;
  std::array<std::optional<Dim>, kLabelCount> extents_;
  int ellipsis_rank_ = 0;
};

Results einsum(Node& node) {
  return cast(Contraction(node.text("equation"), node.inputs()).evaluate(), node.input(0).dtype());
}

const Family kEinsumFamily("", {{"Einsum", einsum}});

}  // namespace
}  // namespace sardonyx::ops
