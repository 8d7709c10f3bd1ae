// Elementwise fusion. A value that only one program reads is computed inside that program, and a Map that
// alone reads another primitive's result becomes its epilogue. Nothing is computed twice, except the
// dequantizing of bytes and what a target asks for with fuse_broadcasts.
#include <algorithm>

#include "ir/builder.h"
#include "passes/matching.h"
#include "passes/passes.h"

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

// The producer of `operand`, if `reader`'s program is its only reader, always through this view.
const Node* private_producer(const Node& reader, Value operand) {
  const Storage& storage = operand.storage();
  if (operand.dtype() != storage.dtype) return nullptr;
  const size_t uses = std::ranges::count_if(reader.operands, [&](Value v) { return same(v, operand); });
  return uses == storage.reads.size() ? storage.producer : nullptr;
}

// Makes `merged` compute `first` and then its own program, on operands of one shape.
bool join(Node& merged, const Node& first, const Values& first_operands) {
  const Value joint = first.outputs[0];
  Body body;
  body.append(first.program.empty() ? Program{{ScalarOp::Accumulator, joint.dtype()}} : first.program,
              first_operands, nullptr);
  body.append(merged.program, merged.operands, &joint.storage());
  if (body.program.size() > kMaxInstructions || body.operands.size() > kMaxOperands) return false;
  merged.program = std::move(body.program);
  merged.operands = std::move(body.operands);

  std::vector<std::string> later = first.origins;
  if (merged.as<Map>()) std::swap(later, merged.origins);
  for (const std::string& origin : later) {
    if (std::ranges::count(merged.origins, origin) == 0) merged.origins.push_back(origin);
  }
  return true;
}

// Joins by giving a Map the shape of the dense result that it reads, and the primitive that computes that.
bool absorb_whole(Graph& graph, const Node& map, const Node& first) {
  const Dims& shape = first.outputs[0].shape();
  Node merged = map;
  if (!transform(merged.operands, [&](Value operand) { return try_reshape(operand, shape); })) return false;
  if (!join(merged, first, first.operands)) return false;
  merged.primitive = first.primitive;
  merged.inputs = first.inputs;
  merged.sizes = first.sizes;
  merged.outputs[0] = try_reshape(map.outputs[0], shape);
  graph.absorb(map, first, std::move(merged));
  return true;
}

bool is_cheap(const Program& program) {
  constexpr size_t kMostInstructions = 8;
  return program.size() <= kMostInstructions && std::ranges::none_of(program, [](const Instruction& step) {
           return (step.op >= ScalarOp::Sqrt && step.op <= ScalarOp::Gelu) ||
                  (step.op >= ScalarOp::Divide && step.op <= ScalarOp::Power) || step.op == ScalarOp::Random;
         });
}

bool starts_dequantizing(const Node& map) {
  return map.operands.size() == 1 && size_of(map.operands[0].dtype()) == 1 &&
         is_integer(map.operands[0].dtype()) && is_float(map.outputs[0].dtype());
}

// The producer of `operand`, if it only dequantizes bytes, which costs each reader less than loading floats.
const Node* dequantizing_producer(const Node& reader, Value operand) {
  const Storage& storage = operand.storage();
  const Node* map = storage.producer;
  if (!map || !map->as<Map>() || operand.dtype() != storage.dtype || !starts_dequantizing(*map) ||
      !is_cheap(map->program))
    return nullptr;
  const auto is_another_view = [&](Value v) { return &v.storage() == &storage && !same(v, operand); };
  return std::ranges::none_of(reader.operands, is_another_view) ? map : nullptr;
}

bool absorb_a_map(Graph& graph, const Node& reader, bool may_repeat) {
  for (const Value operand : Values(reader.operands)) {
    const Node* const own = private_producer(reader, operand);
    const Node* const first = own ? own : dequantizing_producer(reader, operand);
    if (!first || !first->as<Map>()) continue;
    if (!same(operand.size(), first->outputs[0].size()) && !(may_repeat && is_cheap(first->program)))
      continue;
    Values operands = first->operands;
    const auto through_operand = [&](Value loaded) -> Value {
      loaded = try_reshape(loaded, operand.storage().shape);
      return loaded ? view_through(operand, loaded) : loaded;
    };
    if (Node merged = reader; transform(operands, through_operand) && join(merged, *first, operands)) {
      own ? graph.absorb(reader, *first, std::move(merged)) : graph.update(reader, std::move(merged));
      return true;
    }
    if (own && reader.as<Map>() && is_whole(operand) && absorb_whole(graph, reader, *first)) return true;
  }
  return false;
}

void attach_epilogues(Graph& graph, bool keeps_codes) {
  graph.sweep([&](const Node& node) {
    if (!node.as<Map>() || (keeps_codes && starts_dequantizing(node))) return;
    // Of two candidates the later is taken: its inputs are the fresher in the cache.
    Values candidates = node.operands;
    std::ranges::sort(candidates, [](Value a, Value b) { return a.storage().id > b.storage().id; });
    for (const Value operand : candidates) {
      const Node* first = private_producer(node, operand);
      if (first && first->primitive->takes_epilogue() && is_whole(operand) &&
          absorb_whole(graph, node, *first))
        return;
    }
  });
}

}  // namespace

// Epilogues go first, so that a bias joins its own product and not the Map that sums two of them. They stop
// at codes, so that one of those two is stored as bytes. They go last again for results that several Maps
// read until those were joined, as in x * sigmoid(x).
void fuse_elementwise(Graph& graph) {
  attach_epilogues(graph, /*keeps_codes=*/true);
  for (int round = 0; round < 2; ++round) {  // The first makes each dequantizing one Map.
    graph.sweep_backwards([&](const Node& node) {
      while (absorb_a_map(graph, node, /*may_repeat=*/false)) continue;
    });
  }
  attach_epilogues(graph, /*keeps_codes=*/false);
}

void fuse_broadcasts(Graph& graph) {
  graph.sweep_backwards([&](const Node& node) {
    while (node.as<Map>() && absorb_a_map(graph, node, /*may_repeat=*/true)) continue;
  });
}

}  // namespace sardonyx::passes
