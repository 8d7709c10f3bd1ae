// The rules of the primitive graph, checked after every pass.
#include "ir/primitives.h"

namespace sardonyx::ir {
namespace {

// The first rule that the node's program breaks, or null.
const char* broken_program_rule(const Node& node) {
  if (node.program.empty())
    return node.as<Map>() || !node.operands.empty() ? "a program is missing" : nullptr;
  if (!node.as<Map>() && !node.primitive->takes_epilogue()) return "the primitive takes no epilogue";
  if (node.program.size() > kMaxInstructions || node.operands.size() > kMaxOperands)
    return "a program is too long";
  if (node.program.back().dtype != node.outputs[0].dtype()) return "a program gives the wrong dtype";
  for (const Value operand : node.operands) {
    if (hints(operand.shape()) != hints(node.outputs[0].shape())) return "an operand has the wrong shape";
  }
  for (size_t i = 0; i < node.program.size(); ++i) {
    const Instruction& step = node.program[i];
    if (step.op == ScalarOp::Load && node.operands.at(step.arguments[0]).dtype() != step.dtype) {
      return "a load has the wrong dtype";
    }
    for (int k = 0; k < arity(step.op); ++k) {
      if (static_cast<size_t>(step.arguments[k]) >= i) return "an instruction is used before it is defined";
    }
  }
  return nullptr;
}

// Whether Storage::reads lists the reads of the nodes and outputs, and nothing else.
bool has_true_index(const Graph& graph) {
  size_t reads = graph.outputs().size();
  for (const Node* node : graph.nodes()) node->for_each_read([&](Value) { ++reads; });
  for (size_t id = 0; id < graph.storage_count(); ++id) {
    for (const Read read : graph.storage(id).reads) {
      if (&graph.value_of(read).storage() != &graph.storage(id)) return false;
      --reads;
    }
  }
  return reads == 0;
}

}  // namespace

void check(const Graph& graph) {
  std::vector<bool> written(graph.storage_count());
  const auto is_ready = [&](Value value) {
    return value.storage().kind != Storage::Kind::Computed || written[value.storage().id];
  };
  for (const Node* node : graph.nodes()) {
    const char* broken = broken_program_rule(*node);
    node->for_each_read([&](Value value) {
      if (!is_ready(value)) broken = "a value is read before it is written";
    });
    for (const Value input : node->inputs) {
      if (input && input.storage().kind == Storage::Kind::Index) broken = "an input has no memory";
    }
    for (const Value output : node->outputs) {
      if (output.storage().producer != node && !output.storage().has_several_writers)
        broken = "an output belongs to another node";
      written[output.storage().id] = true;
    }
    ensure(!broken, broken ? broken : "", " in the kernel of ", node->origins);
  }
  for (const Value output : graph.outputs()) ensure(is_ready(output), "an output is not written");
  ensure(has_true_index(graph), "the index of reads is out of date");
}

}  // namespace sardonyx::ir
