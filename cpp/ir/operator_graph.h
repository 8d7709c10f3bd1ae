// The operator graph: an ONNX graph with its names resolved and its nodes in execution order.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "core/object.h"

namespace sardonyx::ir {

class Constant;
struct OperatorGraph;

// What a model says of a value. Only a subgraph's results use it, when a loop makes no trip.
struct DeclaredType {
  ObjectKind kind = ObjectKind::Tensor;
  DType dtype = DType::Undefined;
  bool has_shape = false;
  Shape shape;  // -1 where it is not fixed
};

using AttributeValue = std::variant<int64_t, double, std::string, std::vector<int64_t>, std::vector<double>,
                                    std::vector<std::string>, std::shared_ptr<const Constant>,
                                    std::shared_ptr<const OperatorGraph>, DeclaredType>;

struct Attribute {
  AttributeValue value;
  mutable bool was_read = false;  // by a lowering; tests use it to find attributes that are ignored
};

// What an operator's schema allows as inputs.
struct Signature {
  struct Input {
    std::string name;
    int type_variable;         // inputs that share one must share a dtype; -1 for none
    uint64_t tensor_dtypes;    // a bit per DType
    uint64_t sequence_dtypes;  // the same, for a sequence's tensors
    bool takes_other;          // maps, sequences of maps, or an empty optional
  };
  std::vector<Input> inputs;  // the last repeats, for a variadic operator
};

constexpr int kAbsent = -1;

struct OperatorNode {
  std::string name;
  std::string domain;
  std::string op_type;
  int opset = 0;            // that the model imports
  int version = 0;          // the opset that last changed this operator
  std::vector<int> inputs;  // indices into OperatorGraph::names, or kAbsent
  std::vector<int> outputs;
  std::vector<std::pair<std::string, int>> captures;  // the outer names that its subgraphs use, sorted
  std::map<std::string, Attribute, std::less<>> attributes;
  std::shared_ptr<const Signature> signature;
  // At most one of these replaces the registered lowering: the schema's function body for these input
  // types, or a function of the user's on dense host tensors.
  std::function<std::shared_ptr<const OperatorGraph>(const std::vector<DeclaredType>&)> expand;
  std::function<std::vector<Object>(std::span<const Object>)> custom;

  std::vector<int> reads() const;                            // its inputs that are present, and its captures
  size_t find_capture(const std::string& outer_name) const;  // its position in `captures`
};
std::string to_text(const OperatorNode& node);  // node '/fc/Gemm' (Gemm, opset 13)

struct OperatorGraph {
  std::vector<std::string> names;
  std::unordered_map<std::string, int> index_of;
  std::vector<int> inputs;
  std::vector<int> captures;  // values of an enclosing graph, passed after the inputs
  std::vector<int> outputs;
  std::vector<DeclaredType> output_types;
  std::vector<std::shared_ptr<const Constant>> initializers;  // by value; null for the others
  std::vector<OperatorNode> nodes;
};

class OperatorGraphBuilder {
 public:
  // An input that also has an initializer may be left unfed.
  void add_input(const std::string& name);
  void add_initializer(const std::string& name, std::shared_ptr<const Constant> constant);
  // An empty name is an absent input or an unwanted output. Nodes may come in any order.
  void add_node(OperatorNode node, const std::vector<std::string>& inputs,
                const std::vector<std::string>& outputs);
  void add_output(const std::string& name, DeclaredType type = {});
  // Refuses cycles. In a subgraph a name that nothing defines is a capture; elsewhere it is an error.
  std::shared_ptr<const OperatorGraph> finish(bool is_subgraph);

 private:
  int index_of(const std::string& name);

  OperatorGraph graph_;
};

}  // namespace sardonyx::ir
