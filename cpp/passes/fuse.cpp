// Elementwise fusion. A value that only one program reads is computed inside that program, and a Map that
// alone reads another primitive's result becomes its epilogue. Nothing is ever computed twice.
#include <algorithm>

#include "ir/builder.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace sardonyx::passes {

using namespace ir;

namespace {

// A program under construction, which loads each distinct operand once.
struct Body {
  Program program;
  Values operands;

  // Appends `code`. Loads of `replaced` become the instruction that was last before it.
  void append(const Program& code, const Values& loaded, const Storage* replaced) {
    const int previous = static_cast<int>(program.size()) - 1;
    std::vector<int> renamed;
    for (Instruction step : code) {
      if (step.op == ScalarOp::Load) {
        const Value operand = loaded[step.arguments[0]];
        renamed.push_back(&operand.storage() == replaced ? previous : load(operand));
        continue;
      }
      for (int k = 0; k < arity(step.op); ++k) step.arguments[k] = renamed[step.arguments[k]];
      renamed.push_back(static_cast<int>(program.size()));
      program.push_back(step);
    }
  }

  int load(Value operand) {
    for (size_t i = 0; i < program.size(); ++i) {
      if (program[i].op == ScalarOp::Load && same(operands[program[i].arguments[0]], operand))
        return static_cast<int>(i);
    }
    program.push_back({ScalarOp::Load, operand.dtype(), {static_cast<int>(operands.size())}});
    operands.push_back(operand);
    return static_cast<int>(program.size()) - 1;
  }
};

// Each value through `view`; false if one cannot be.
bool transform(Values& values, const std::function<Value(Value)>& view) {
  return std::all_of(values.begin(), values.end(),
                     [&](Value& value) { return static_cast<bool>(value = view(value)); });
}

class Fusion {
 public:
  explicit Fusion(Graph& graph) : graph_(graph), reads_(graph.count_reads()) {}

  // Epilogues go first, so that a bias joins its own product and not the Map that sums two of them. They go
  // last again for results that several Maps read until those were joined, as in x * sigmoid(x).
  void run() {
    attach_epilogues();
    for (size_t i = graph_.nodes.size(); i-- > 0;) {
      Node& node = *graph_.nodes[i];
      while (is_read(node) && absorb_a_map(node)) {
      }
    }
    attach_epilogues();
  }

 private:
  bool is_read(const Node& node) const { return reads_[node.outputs[0].storage().id] > 0; }

  // The producer of `operand`, if `reader`'s program is its only reader, always through this view.
  Node* private_producer(const Node& reader, Value operand) const {
    const Storage& storage = operand.storage();
    if (storage.kind != Storage::Kind::Computed || operand.dtype() != storage.dtype) return nullptr;
    const auto uses = std::count_if(reader.operands.begin(), reader.operands.end(),
                                    [&](Value v) { return same(v, operand); });
    return uses == reads_[storage.id] ? storage.producer : nullptr;
  }

  // Makes `reader` compute `first` and then its own program, on operands of one shape.
  bool join(Node& reader, const Values& reader_operands, Node& first, const Values& first_operands) {
    const Value joint = first.outputs[0];
    Body body;
    body.append(first.program.empty() ? Program{{ScalarOp::Accumulator, joint.dtype()}} : first.program,
                first_operands, nullptr);
    body.append(reader.program, reader_operands, &joint.storage());
    if (body.program.size() > kMaxInstructions || body.operands.size() > kMaxOperands) return false;

    for (const Node* node : {&first, &reader}) {
      for (const Value operand : node->operands) --reads_[operand.storage().id];
    }
    for (const Value operand : body.operands) ++reads_[operand.storage().id];
    reader.program = std::move(body.program);
    reader.operands = std::move(body.operands);

    const bool reader_leads = !reader.as<Map>();
    std::vector<std::string> origins = reader_leads ? reader.origins : first.origins;
    for (const std::string& origin : reader_leads ? first.origins : reader.origins) {
      if (std::find(origins.begin(), origins.end(), origin) == origins.end()) origins.push_back(origin);
    }
    reader.origins = std::move(origins);
    return true;
  }

  // Joins by giving a Map the shape of the dense result that it reads.
  bool join_in_shape_of(Node& map, Node& first) {
    const Dims& shape = first.outputs[0].shape();
    Values operands = map.operands;
    if (!transform(operands, [&](Value operand) { return try_reshape(operand, shape); })) return false;
    if (!join(map, operands, first, first.operands)) return false;
    map.outputs[0] = try_reshape(map.outputs[0], shape);
    return true;
  }

  bool absorb_a_map(Node& reader) {
    for (const Value operand : Values(reader.operands)) {
      Node* first = private_producer(reader, operand);
      if (!first || !first->as<Map>() || !same(operand.size(), first->outputs[0].size())) continue;
      const Dims& stored = operand.storage().shape;
      Values operands = first->operands;
      const auto through_operand = [&](Value loaded) -> Value {
        loaded = try_reshape(loaded, stored);
        return loaded ? view_through(operand, loaded) : loaded;
      };
      if (transform(operands, through_operand) && join(reader, reader.operands, *first, operands))
        return true;
      if (reader.as<Map>() && is_whole(operand) && join_in_shape_of(reader, *first)) return true;
    }
    return false;
  }

  void attach_epilogues() {
    for (Node* node : graph_.nodes) {
      if (!node->as<Map>() || !is_read(*node)) continue;
      // Of two candidates the later is taken: its inputs are the fresher in the cache.
      Values candidates = node->operands;
      std::sort(candidates.begin(), candidates.end(),
                [](Value a, Value b) { return a.storage().id > b.storage().id; });
      for (const Value operand : candidates) {
        Node* first = private_producer(*node, operand);
        if (!first || !first->primitive->takes_epilogue() || !is_whole(operand)) continue;
        if (!join_in_shape_of(*node, *first)) continue;
        node->primitive = first->primitive;
        node->inputs = first->inputs;
        node->sizes = first->sizes;
        break;
      }
    }
  }

  Graph& graph_;
  std::vector<int> reads_;
};

}  // namespace

void fuse_elementwise(Graph& graph) { Fusion(graph).run(); }

}  // namespace sardonyx::passes
