// Products of one input with several constant matrices, such as a transformer's query, key and value, become
// one wider product. The input is read once, and the threads meet once.
#include <algorithm>
#include <unordered_map>

#include "ir/builder.h"
#include "ir/fused/quantized_matmul.h"
#include "ir/joined_constants.h"
#include "passes/matching.h"
#include "passes/passes.h"

namespace sardonyx::passes {

using namespace ir;

namespace {

// Siblings that are far apart, like all the layers' keys of an encoder's output, would be kept for longer.
constexpr size_t kFurthestNodes = 8;
constexpr size_t kMostSiblings = 4;
// The joined matrix exists beside its parts while it is packed.
constexpr int64_t kMostBytes = int64_t{64} << 20;
// Narrower results would no longer start on a cache line.
constexpr int64_t kColumnMultiple = 16;

using Siblings = std::vector<const Node*>;

// x's last axes, if it is a constant that is the same along all the others.
Value trailing_constant(Value x, int axes) {
  const int first = x.rank() - axes;
  for (int axis = 0; axis < first; ++axis) {
    if (!is_broadcast(x, axis)) return {};
  }
  const Value trailing = strided(x, {x.shape().begin() + first, x.shape().end()},
                                 {x.strides().begin() + first, x.strides().end()}, x.offset());
  return x.storage().constant && is_static(trailing) ? trailing : Value();
}

// The weights are all of a constant, and the columns run along this axis of it.
std::optional<int> column_axis(const Node& node) {
  const Value weights = trailing_constant(node.inputs[1], 2);
  if (!weights || weights.dtype() != weights.storage().dtype || weights.size().is(0)) return {};
  if (node.as<QuantizedMatMul>())
    return is_whole(weights) && same(weights.dim(0), weights.storage().shape[0]) ? std::optional(0)
                                                                                 : std::nullopt;
  if (is_whole(weights) && same(weights.shape(), weights.storage().shape)) return 1;
  const Value turned = swap_axes(weights, 0, 1);
  return is_whole(turned) && same(turned.shape(), weights.storage().shape) ? std::optional(0) : std::nullopt;
}

// Scales and zero points.
std::span<const Value> parameters_of(const Node& node) { return std::span(node.inputs).subspan(2); }

bool is_projection(const Node& node) {
  const bool is_product =
      node.as<QuantizedMatMul>() || (node.as<MatMul>() && is_float(node.inputs[1].dtype()));
  if (!is_product || !column_axis(node)) return false;
  const Value result = node.outputs[0];
  return is_whole(result) && result.dtype() == result.storage().dtype &&
         result.dim(-1).hint() % kColumnMultiple == 0 &&
         std::ranges::all_of(parameters_of(node),
                             [](Value x) { return static_cast<bool>(trailing_constant(x, 2)); }) &&
         std::ranges::all_of(node.operands,
                             [](Value x) { return static_cast<bool>(trailing_constant(x, 1)); });
}

int64_t weight_bytes(const Node& node) {
  const Storage& weights = node.inputs[1].storage();
  return product(weights.shape).hint() * size_of(weights.dtype);
}

// Equal for products that differ only in their number of columns.
std::string kind_of(const Node& node) {
  Shape stored = hints(node.inputs[1].storage().shape);
  stored[column_axis(node).value_or(0)] = 0;
  std::string kind =
      cat(node.primitive->name(), node.primitive->attributes(), node.inputs[1].dtype(), stored, node.program);
  for (const Value parameter : parameters_of(node)) kind += cat(parameter.dtype(), parameter.dim(1));
  return kind;
}

bool can_join(const Siblings& group, const Node& node) {
  const Node& first = *group[0];
  int64_t bytes = weight_bytes(node);
  for (const Node* sibling : group) bytes += weight_bytes(*sibling);
  return group.size() < kMostSiblings && bytes <= kMostBytes && same(first.inputs[0], node.inputs[0]) &&
         kind_of(first) == kind_of(node);
}

bool allows_wider_rows(Value view) {
  Dims wider = view.storage().shape;
  wider.back() = wider.back() * 2;
  const Value probe = strided(view, view.storage().shape, row_major_strides(wider), 0);
  return static_cast<bool>(view_through(view, probe));
}

// Whether its readers could take it where it lies in a wider result.
bool can_lie_in_wider_rows(const Graph& graph, const Storage& result) {
  return !result.is_output() && !result.shape.empty() && std::ranges::all_of(result.reads, [&](Read read) {
    return allows_wider_rows(graph.value_of(read));
  });
}

std::vector<Siblings> find_siblings(const Graph& graph) {
  std::vector<Siblings> groups;
  std::vector<size_t> starts;
  for (size_t i = 0; i < graph.nodes().size(); ++i) {
    const Node& node = *graph.nodes()[i];
    if (!is_projection(node) || !can_lie_in_wider_rows(graph, node.outputs[0].storage())) continue;
    const auto near = std::ranges::lower_bound(starts, i - std::min(i, kFurthestNodes)) - starts.begin();
    const auto group = std::find_if(groups.begin() + near, groups.end(),
                                    [&](const Siblings& siblings) { return can_join(siblings, node); });
    if (group != groups.end()) {
      group->push_back(&node);
    } else {
      groups.push_back({&node});
      starts.push_back(i);
    }
  }
  std::erase_if(groups, [](const Siblings& siblings) { return siblings.size() < 2; });
  return groups;
}

// One zero point for all the weights stays one number.
Value joined_parameter(const Siblings& group, size_t input, Dim columns) {
  Values parts;
  for (const Node* sibling : group) parts.push_back(sibling->inputs[input]);
  const std::optional<Number> first = uniform_constant(parts[0]);
  if (first && std::ranges::all_of(parts, [&](Value part) { return uniform_constant(part) == first; }))
    return broadcast_to(unbroadcast(parts[0]), {columns, parts[0].dim(1)});
  return concat(parts, 0);
}

Value emit_joined(const Siblings& group) {
  Builder& builder = Builder::current();
  const Node& first = *group[0];
  std::vector<std::shared_ptr<const ir::Constant>> parts;
  for (const Node* sibling : group) {
    parts.push_back(sibling->inputs[1].storage().constant);
    if (sibling != &first)
      builder.origins.insert(builder.origins.end(), sibling->origins.begin(), sibling->origins.end());
  }
  const int axis = column_axis(first).value_or(1);
  const Value weights = constant(join_constants(parts, axis));
  const bool is_quantized = first.as<QuantizedMatMul>() != nullptr;
  Dims weight_shape = first.inputs[1].shape(), shape = first.outputs[0].shape();
  (is_quantized ? weight_shape.front() : weight_shape.back()) = shape.back() = weights.dim(axis);

  Node joined{
      .primitive = first.primitive,
      .inputs = {first.inputs[0], is_quantized ? reshape(weights, weight_shape)
                                               : broadcast_to(move_axis(weights, axis, 1), weight_shape)},
      .program = first.program};
  for (size_t i = 2; i < first.inputs.size(); ++i)
    joined.inputs.push_back(joined_parameter(group, i, shape.back()));
  for (size_t i = 0; i < first.operands.size(); ++i) {
    Values vectors;
    for (const Node* sibling : group) vectors.push_back(trailing_constant(sibling->operands[i], 1));
    joined.operands.push_back(broadcast_to(concat(vectors, 0), shape));
  }
  joined.outputs = {builder.result(first.outputs[0].dtype(), shape)};
  return builder.emit(std::move(joined));
}

}  // namespace

void merge_siblings(Graph& graph) {
  const std::vector<Siblings> groups = find_siblings(graph);
  if (groups.empty()) return;
  std::unordered_map<const Node*, const Siblings*> led_by;
  for (const Siblings& group : groups) led_by[group[0]] = &group;
  rewrite(graph, [&](const Node& node) {
    const auto group = led_by.find(&node);
    if (group == led_by.end()) return;
    const Value joined = emit_joined(*group->second);
    Dim column = 0;
    for (const Node* sibling : *group->second) {
      const Value result = sibling->outputs[0];
      replace(result.storage(), reshape(slice(joined, -1, column, result.dim(-1)), result.storage().shape));
      column = column + result.dim(-1);
    }
  });
}

}  // namespace sardonyx::passes
