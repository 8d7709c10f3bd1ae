// The primitive graph: nodes in execution order, and the storages that they read and write.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <typeinfo>
#include <vector>

#include "ir/constant.h"
#include "ir/program.h"
#include "ir/value.h"

namespace sardonyx::ir {

class Formulas;
struct Node;

// One use of a storage: among a node's inputs and then its operands, or without a node among the graph's
// outputs.
struct Read {
  const Node* node;
  int position;
  bool operator<(const Read& other) const;  // the same in every process; a node's reads are neighbours
};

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
  // Set by a target's last rewrite, which has other nodes write parts of it.
  bool has_several_writers = false;
  // The Graph keeps these two true.
  const Node* producer = nullptr;
  std::set<Read> reads;

  const Node* sole_reader() const;  // the node that has all the reads, or null
  bool is_output() const { return !reads.empty() && !reads.begin()->node; }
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
  int id = 0;                        // counts from 0 in its graph

  template <class P>
  const P* as() const {
    const Primitive& held = *primitive;
    return typeid(held) == typeid(P) ? static_cast<const P*>(&held) : nullptr;
  }
  void for_each_read(const std::function<void(Value)>& visit) const;  // inputs, then operands
  std::vector<Storage*> written() const;                              // in order
};

// Its nodes change only through the functions below, so that Storage::reads is true at every moment.
class Graph {
 public:
  Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  const std::vector<const Node*>& nodes() const { return nodes_; }  // not during a sweep
  const Values& outputs() const { return outputs_; }
  Value value_of(Read read) const;

  Formulas& formulas() const { return *formulas_; }
  size_t storage_count() const { return storages_.size(); }
  const Storage& storage(size_t id) const { return storages_[id]; }

  Value add_storage(Storage storage);  // returns the dense view of all of it
  Value add_view(View view);
  const Node& append(Node node);
  void add_output(Value value);

  // Visits each node in order, unless it has been erased by then. What a visit appends follows the visited
  // node, is not visited, and is erased again if the visit leaves it unread. Errors name the node.
  void sweep(const std::function<void(const Node&)>& visit);
  void sweep_backwards(const std::function<void(const Node&)>& visit);  // its visits append nothing

  // Makes one read of another value, which must be written by then.
  void redirect(Read read, Value value);
  // Puts `changed` in the place of `node`, which then refers to it.
  void update(const Node& node, Node changed);

  // Frees what the passes have left behind, which is most of it. Ids change, and every Value, Node and
  // Storage that is held outside the graph is gone.
  void compact();

  // The rest need a sweep.
  // Updates `reader` to `merged`, which does the work of `producer` too, and erases that. It is an error if
  // anything still reads its results.
  void absorb(const Node& reader, const Node& producer, Node merged);
  // Whatever reads its results must get them from elsewhere.
  void erase(const Node& node);
  // Erases a node whose results nothing reads, and then likewise those that it read.
  void erase_if_unread(const Node& node);

 private:
  void index(const Node& node);
  void unindex(const Node& node);
  void visit_node(const Node& node, const std::function<void(const Node&)>& visit);
  void drop_erased();

  std::unique_ptr<Formulas> formulas_;
  std::deque<Storage> storages_;
  std::deque<View> views_;
  std::deque<Node> owned_nodes_;  // by id
  std::vector<bool> is_erased_;   // by id
  std::vector<const Node*> nodes_;
  Values outputs_;
  // Those that no node reads any more. A later plan finds what was made of them through them.
  std::vector<std::shared_ptr<const Constant>> replaced_constants_;
};

// Raises an internal error if the graph breaks a rule that kernels rely on.
void check(const Graph& graph);
std::string to_text(const Node& node);
std::string to_text(const Graph& graph);

}  // namespace sardonyx::ir
