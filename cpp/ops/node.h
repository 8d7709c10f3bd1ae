// What a lowering sees: one ONNX node, its inputs as Values, and the registry that finds it.
#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <variant>

#include "ir/build.h"

namespace sardonyx::ir {
struct OperatorGraph;
struct OperatorNode;
struct DeclaredType;
}  // namespace sardonyx::ir

namespace sardonyx::ops {

using namespace ir;  // lowerings read as formulas

// The run in progress, for the steps between plans. Tensors may be on the host or the target, and strided.
class Run {
 public:
  virtual Tensor to_host(const Tensor& tensor) = 0;       // dense
  virtual Tensor allocate(DType dtype, Shape shape) = 0;  // dense, on the target
  virtual void copy(const Tensor& from, const Tensor& to) = 0;
  // Runs a subgraph of the present step's node; its captures are supplied. Also notices Ctrl-C.
  virtual std::vector<Object> call(const OperatorGraph& graph, std::span<const Object> inputs) = 0;

 protected:
  ~Run() = default;
};

// It outlives the lowering, so it must own what it captures (subgraphs excepted), and hold no Value or Dim.
// It must not change its inputs. An absent input arrives as an empty optional.
using Step = std::function<std::vector<Object>(std::span<const Object> inputs, Run& run)>;

// What a lowering may ask of whoever is building the plan. Node documents the functions.
class Tracer {
 public:
  virtual std::vector<Scalar> read(Value value) = 0;
  virtual Values step(std::string label, const Values& inputs, Step function) = 0;
  virtual Values call(const OperatorGraph& graph, const Values& inputs) = 0;
  virtual Value entropy() = 0;
  virtual DType working_type(DType dtype) const = 0;

 protected:
  ~Tracer() = default;
};

// What the model says of a node, which is all that is known of it at load.
class Declaration {
 public:
  explicit Declaration(const OperatorNode& node) : node_(node) {}

  const OperatorNode& definition() const { return node_; }
  std::string_view op_type() const;
  int version() const;  // the opset that last changed this operator, at or below the model's
  bool has_input(int index) const;
  int output_count() const;
  bool wants(int output) const;

  // Attributes. The reader fills in the defaults of the node's version; a fallback serves the versions
  // that lack the attribute. Without one, a missing attribute is a ModelError.
  bool has(std::string_view name) const;
  int64_t integer(std::string_view name, std::optional<int64_t> fallback = {}) const;
  bool flag(std::string_view name, bool fallback = false) const { return integer(name, fallback) != 0; }
  double real(std::string_view name, std::optional<double> fallback = {}) const;
  std::string text(std::string_view name, std::optional<std::string_view> fallback = {}) const;
  // The position of a text attribute among the choices; the first is the fallback.
  int choice(std::string_view name, std::initializer_list<std::string_view> choices) const;
  // An element type; 0 counts as missing.
  DType dtype(std::string_view name, std::optional<DType> fallback = {}) const;
  // A missing list is empty.
  const std::vector<int64_t>& integers(std::string_view name) const;
  const std::vector<double>& reals(std::string_view name) const;
  const std::vector<std::string>& texts(std::string_view name) const;
  std::shared_ptr<const Constant> tensor(std::string_view name) const;  // sparse ones arrive dense
  const OperatorGraph& graph(std::string_view name) const;
  const DeclaredType& type(std::string_view name) const;

 private:
  const OperatorNode& node_;
};

class Node : public Declaration {
 public:
  Node(const OperatorNode& node, Values inputs, Tracer& tracer)
      : Declaration(node), inputs_(std::move(inputs)), tracer_(tracer) {}

  // Dtypes have been checked against the schema. Some of inputs() may be absent.
  const Values& inputs() const { return inputs_; }
  Value input(int index) const;           // ModelError if absent
  Value optional_input(int index) const;  // absent if absent

  // The elements of a small tensor, as formulas. If a kernel computes it, the plan ends here, and the
  // lowering starts again in the next plan with the elements as fresh symbols.
  std::vector<Scalar> read(Value value) const { return tracer_.read(value); }
  Dims read_dims(Value value) const;
  Dim read_dim(Value value) const;  // of a tensor with one element
  // A list that was an attribute before it became an input; nullopt if neither is there.
  std::optional<Dims> dims_input_or_attribute(int index, std::string_view name) const;
  // The same for a number, which takes the dtype of the first input.
  Value input_or_attribute(int index, std::string_view name) const;

  // Work whose result types depend on data, or that handles sequences and maps. It ends the plan as read()
  // does, so a lowering must make the same calls to both each time that it starts.
  Values step(std::string label, const Values& inputs, Step function) const {
    return tracer_.step(std::move(label), inputs, std::move(function));
  }
  // Applies one of this node's subgraphs: inline if it needs no step of its own, else as a step.
  Values call(const OperatorGraph& graph, const Values& inputs) const { return tracer_.call(graph, inputs); }
  // A uint64 scalar that is new in every run: the key of unseeded random numbers.
  Value entropy() const { return tracer_.entropy(); }
  // The dtype in which the model's `precision` holds floats of this dtype.
  DType working_type(DType dtype) const { return tracer_.working_type(dtype); }

  // The results of a standard operator on these inputs, whose dtypes nothing checks. It sees this node's
  // outputs and attributes, and the settings in place of those that have their names.
  using Setting = std::pair<std::string, std::variant<int64_t, double, std::string, Shape>>;
  Values lower_as(std::string_view op_type, int version, Values inputs,
                  const std::vector<Setting>& settings = {}) const;

 private:
  Values inputs_;
  Tracer& tracer_;
};

// What a lowering returns. It may give more values than the node has outputs, and absent unwanted ones.
struct Results {
  Results(Value value) : values{value} {}
  Results(Values all) : values(std::move(all)) {}
  Results(std::initializer_list<Value> all) : values(all) {}
  Values values;
};

// A bit for each input that `precision` must leave alone: scales, coordinates, quantization parameters.
using ExactInputs = uint32_t;
constexpr ExactInputs kAllInputs = ~ExactInputs{0};

struct Operator {
  std::string_view op_type;
  Results (*lower)(Node&);
  ExactInputs exact_inputs = 0;
};

// One per file, at namespace scope:  const Family kFamily("", {{"Relu", relu}, {"Clip", clip}});
struct Family {
  Family(std::string_view domain, std::initializer_list<Operator> operators);
};

const Operator* find_operator(std::string_view domain, std::string_view op_type);
std::vector<std::pair<std::string, std::string>> registered_operators();  // (domain, op_type)

}  // namespace sardonyx::ops
