// The primitive graph: nodes in execution order, and the storages that they read and write.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <typeinfo>
#include <vector>

#include "ir/constant.h"
#include "ir/program.h"
#include "ir/value.h"

namespace sardonyx::ir {

class Formulas;
struct Node;

// A dense row-major block of elements.
struct Storage {
  enum class Kind : uint8_t {
    Input,     // of the plan
    Constant,  // `constant`
    Formula,   // `elements`, evaluated on the host for each set of sizes
    Index,     // no memory: the int64 element at offset i is i. Only programs read it.
    Computed,  // written by `producer`
  };
  Kind kind;
  DType dtype;
  Dims shape;
  int id = 0;  // counts from 0 in its graph
  ObjectKind object = ObjectKind::Tensor;
  int input = -1;
  std::shared_ptr<const Constant> constant;
  std::vector<Scalar> elements;
  Node* producer = nullptr;
  // Set by a target's last rewrite, which has other nodes write parts of it.
  bool has_several_writers = false;
};

// What a node computes. The subclasses are in ir/primitives.h and ir/fused/.
struct Primitive {
  virtual ~Primitive() = default;
  virtual std::string_view name() const = 0;
  // Every field that changes the result: equal names and attributes mean the same function.
  virtual std::string attributes() const { return {}; }
  // Whether its kernel runs Node::program on each element of its only output before storing it.
  virtual bool takes_epilogue() const { return false; }
  // Whether the same inputs always give the same outputs, so that it may be folded or shared.
  virtual bool is_pure() const { return true; }
};

struct Node {
  std::shared_ptr<const Primitive> primitive;
  Values inputs;   // an optional one may be absent
  Values outputs;  // views of storages that this node alone writes; dense unless the primitive says not
  Dims sizes;      // parameters that may change from run to run, such as pads
  // Empty, or what to compute for each element of outputs[0], whose dtype is that of its last instruction.
  Program program;
  Values operands;                   // what the program loads; each has the shape of outputs[0]
  std::vector<std::string> origins;  // the ONNX nodes that it came from, the main one first

  template <class P>
  const P* as() const {
    const Primitive& held = *primitive;
    return typeid(held) == typeid(P) ? static_cast<const P*>(&held) : nullptr;
  }
  void for_each_read(const std::function<void(Value)>& visit) const;  // inputs, then operands
};

class Graph {
 public:
  Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  std::vector<Node*> nodes;
  Values outputs;

  Formulas& formulas() const { return *formulas_; }
  size_t storage_count() const { return storages_.size(); }
  const Storage& storage(size_t id) const { return storages_[id]; }

  Value add_storage(Storage storage);  // returns the dense view of all of it
  Value add_view(View view);
  // Owns the node and makes it its outputs' producer, but does not list it in `nodes`.
  Node* adopt(Node node);
  // For each storage, how many times it is read by the listed nodes and as an output.
  std::vector<int> count_reads() const;

 private:
  std::unique_ptr<Formulas> formulas_;
  std::deque<Storage> storages_;
  std::deque<View> views_;
  std::deque<Node> owned_nodes_;
};

// Raises an internal error, naming `stage`, if the graph breaks a rule that kernels rely on.
void check(const Graph& graph, std::string_view stage);
std::string to_text(const Node& node);
std::string to_text(const Graph& graph);

}  // namespace sardonyx::ir
