#include "runtime/tracer.h"

#include <algorithm>
#include <unordered_map>

#include "ir/builder.h"
#include "ir/layout.h"
#include "ops/signature.h"
#include "passes/passes.h"
#include "runtime/appending.h"
#include "runtime/importer.h"
#include "runtime/precision.h"

namespace sardonyx::runtime {
namespace {

using ir::Value;
using ir::Values;

// Each element that a lowering reads is a symbol. No list of sizes comes near this.
constexpr int64_t kLargestRead = int64_t{1} << 20;

// Unwinds a lowering that cannot go on in this plan.
struct PlanEnds {};

// The values of one graph: the routine's own, or a subgraph's that is being inlined.
struct Scope {
  const ir::OperatorGraph& graph;
  std::unordered_map<int, Value> values;
  const ir::OperatorNode* node = nullptr;  // being lowered
};

class PlanTracer final : public ops::Tracer {
 public:
  PlanTracer(Plan& plan, Routine& routine, const Frame& frame, const TraceOptions& options, ops::Run& run)
      : plan_(plan),
        routine_(routine),
        frame_(frame),
        options_(options),
        importer_(plan, frame, run),
        top_{routine.graph()} {}

  Importer& importer() { return importer_; }

  void lower_nodes() {
    const auto& nodes = routine_.nodes();
    try {
      for (plan_.end = plan_.start.node; plan_.end < std::ssize(nodes); ++plan_.end) lower(*nodes[plan_.end]);
    } catch (const PlanEnds&) {
      scope_ = &top_;
    }
    if (!plan_.step) export_live_values();
    plan_.slot_count = routine_.slot_count();
  }

  std::vector<ir::Scalar> read(Value value) override {
    require(value.kind() == ObjectKind::Tensor && is_real(value.dtype()), "expected numbers, got ", value);
    if (value.size().hint() > kLargestRead) {
      fail(ErrorKind::Unsupported, "a list of parameters may have at most 2^20 elements, got ", value);
    }
    if (auto known = ir::known_elements(value)) return std::move(*known);
    const ir::Storage& storage = value.storage();
    // A place that moves, as with a loop's counter, would become a guard, and each place would take a plan.
    const bool moves = !value.offset().is_static() && storage.kind != ir::Storage::Kind::Formula;
    if (moves || storage.kind == ir::Storage::Kind::Computed || value.dtype() != storage.dtype) {
      if (auto derived = moves ? std::nullopt : importer_.derive(value)) return std::move(*derived);
      const auto identity = [](std::span<const Object> inputs, ops::Run&) { return std::vector{inputs[0]}; };
      return read(step("read", {value}, identity)[0]);
    }
    if (storage.kind == ir::Storage::Kind::Input) return importer_.read(value);

    const Tensor tensor = storage.constant ? storage.constant->tensor() : Tensor();
    std::vector<ir::Scalar> elements;
    for (const int64_t offset : ir::element_offsets(value)) {
      elements.push_back(storage.constant
                             ? load_number(tensor.dtype, tensor.data + offset * size_of(tensor.dtype))
                         : storage.kind == ir::Storage::Kind::Index ? Number::of(offset)
                                                                    : storage.elements.at(offset));
    }
    return elements;
  }

  Values step(std::string label, const Values& inputs, ops::Step function) override {
    if (!can_step()) throw PlanEnds();
    if (steps_taken_ < plan_.start.steps_done) {
      Values results;
      const int count = static_cast<int>(frame_.step_results.at(steps_taken_).size());
      for (int i = 0; i < count; ++i) results.push_back(importer_.import({steps_taken_, i}));
      ++steps_taken_;
      return results;
    }
    for (const Value input : inputs) importer_.add_export(input ? input : ir::none(), -1);
    for (const auto& capture : top_.node->captures) importer_.add_export(lookup(capture.second), -1);
    plan_.step = std::move(function);
    plan_.step_label = std::move(label);
    throw PlanEnds();
  }

  Values call(const ir::OperatorGraph& graph, const Values& inputs) override {
    require(inputs.size() == graph.inputs.size(), "the subgraph takes ", graph.inputs.size(), " inputs, got ",
            inputs.size());
    Scope* const outer = scope_;
    const std::vector<std::string> origins = ir::Builder::current().origins;
    Values results;
    bool is_inlined = true;
    try {
      results = lower_inline(graph, inputs);
    } catch (const PlanEnds&) {
      is_inlined = false;
    }
    scope_ = outer;
    ir::Builder::current().origins = origins;
    if (is_inlined) return results;
    return step("subgraph", inputs, [&graph](std::span<const Object> arguments, ops::Run& run) {
      return run.call(graph, arguments);
    });
  }

  Value entropy() override { return importer_.entropy(); }
  DType working_type(DType dtype) const override { return runtime::working_type(dtype, options_.precision); }

 private:
  bool can_step() const { return scope_ == &top_ && plan_.end == plan_.start.node; }

  Value lookup(int value) {
    Value& known = scope_->values[value];
    if (known) return known;
    if (scope_ != &top_ || routine_.is_initializer(value)) {
      ensure(scope_->graph.initializers[value] != nullptr, "'", scope_->graph.names[value], "' has no value");
      return known = ir::constant(scope_->graph.initializers[value]);
    }
    imported_.push_back(value);
    return known = importer_.import({-1, routine_.slot_for(value)});
  }

  Values lower_inline(const ir::OperatorGraph& graph, const Values& inputs) {
    Scope inner{graph};
    for (size_t i = 0; i < inputs.size(); ++i)
      inner.values[graph.inputs[i]] = inputs[i] ? inputs[i] : ir::none();
    const ir::OperatorNode& caller = *scope_->node;
    for (const int capture : graph.captures) {
      inner.values[capture] = lookup(caller.captures[caller.find_capture(graph.names[capture])].second);
    }
    scope_ = &inner;
    const Routine body(graph, {}, graph.outputs);
    for (const ir::OperatorNode* node : body.nodes()) lower(*node);
    Values results;
    for (const int output : graph.outputs) results.push_back(lookup(output));
    return results;
  }

  Values apply(const ir::OperatorNode& node, Values inputs) {
    const bool is_registered = !node.custom && !node.expand;
    const ops::Operator* registered = is_registered ? ops::find_operator(node.domain, node.op_type) : nullptr;
    if (is_registered && !registered) fail(ErrorKind::Unsupported, "there is no such operator");
    if (options_.precision != DType::Undefined) {
      apply_precision(node, registered ? registered->exact_inputs : 0, options_.precision, inputs);
    }
    ops::check_signature(node, inputs, options_.precision);
    if (registered) {
      ops::Node view(node, std::move(inputs), *this);
      return registered->lower(view).values;
    }
    if (node.expand) {
      std::vector<ir::DeclaredType> types;
      for (const Value input : inputs) {
        types.push_back(input ? ir::DeclaredType{input.kind(), input.dtype(), true, Shape(input.rank(), -1)}
                              : ir::DeclaredType{ObjectKind::None});
      }
      return call(*node.expand(types), inputs);  // the node keeps each expansion alive
    }
    return step(node.op_type, inputs, [&node](std::span<const Object> arguments, ops::Run& run) {
      std::vector<Object> on_host;
      for (const Object& argument : arguments) {
        on_host.push_back(argument.kind() == ObjectKind::Tensor ? Object(run.to_host(argument.tensor()))
                                                                : argument);
      }
      return node.custom(on_host);
    });
  }

  void lower(const ir::OperatorNode& node) {
    const std::string origin = to_text(node);
    ir::Builder::current().origins = {origin};
    scope_->node = &node;
    try {
      Values inputs;
      for (const int input : node.inputs) inputs.push_back(input == ir::kAbsent ? Value() : lookup(input));
      const Values results = apply(node, std::move(inputs));
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.outputs[i] == ir::kAbsent) continue;
        require(i < results.size() && results[i], "it has ", node.outputs.size(), " outputs, but output ", i,
                " is not defined for these inputs and attributes");
        scope_->values[node.outputs[i]] = results[i];
      }
    } catch (Error& error) {
      error.locate(origin);
      throw;
    }
  }

  // An output of the model in its declared dtype, whatever the precision inside.
  Value restored(int index, Value value) const {
    if (options_.precision == DType::Undefined || !options_.restores_outputs) return value;
    if (value.kind() != ObjectKind::Tensor || value.dtype() != options_.precision) return value;
    const ir::OperatorGraph& graph = top_.graph;
    const auto found = std::find(graph.outputs.begin(), graph.outputs.end(), index);
    if (found == graph.outputs.end()) return value;
    const DType declared = graph.output_types[found - graph.outputs.begin()].dtype;
    return ir::cast(value, is_float(declared) ? declared : DType::Float32);
  }

  void export_live_values() {
    for (int i = plan_.start.node; i < plan_.end; ++i) {
      const ir::OperatorNode& node = *routine_.nodes()[i];
      for (const int output : node.outputs) {
        if (output == ir::kAbsent || routine_.last_use(output) < plan_.end) continue;
        ir::Builder::current().origins = {to_text(node)};
        importer_.add_export(restored(output, top_.values.at(output)), routine_.slot_for(output));
      }
    }
    for (const int value : imported_) {
      if (routine_.last_use(value) < plan_.end) plan_.dead_slots.push_back(routine_.slot_for(value));
    }
  }

  Plan& plan_;
  Routine& routine_;
  const Frame& frame_;
  const TraceOptions& options_;
  Importer importer_;
  Scope top_;
  Scope* scope_ = &top_;
  std::vector<int> imported_;
  int steps_taken_ = 0;
};

}  // namespace

std::shared_ptr<Plan> trace(Routine& routine, Position start, const Frame& frame, const TraceOptions& options,
                            ops::Run& run, Target& target, Stream& stream, passes::Folder& folder) {
  const auto accepts = [&](const ir::Primitive& primitive, const Values& inputs) {
    return target.accepts(primitive, inputs);
  };
  passes::Pipeline pipeline{folder, options.optimize, [&](ir::Graph& graph) { target.rewrite(graph); }};
  while (true) {
    auto plan = std::make_shared<Plan>();
    plan->start = start;
    ir::Builder builder(plan->graph, {.follow_layout = options.optimize,
                                      .accepts = accepts,
                                      .evaluator = folder.evaluate,
                                      .preferred_bytes = target.preferred_bytes()});
    PlanTracer tracer(*plan, routine, frame, options, run);
    tracer.lower_nodes();
    if (!pipeline.run(plan->graph)) continue;
    tracer.importer().finish_exports();
    if (options.optimize && !plan->step && plan_appending(*plan, options.appends_in_place)) {
      plan->appends_in_place = options.appends_in_place;
    }
    plan->graph.compact();
    plan->compile(target, stream);
    for (const auto& [name, message] : pipeline.failed) {
      if (!options.warnings) break;
      options.warnings->push_back(cat("the pass '", name,
                                      "' failed, so the model runs without it, perhaps more ",
                                      "slowly. This is a fault in Sardonyx: ", message));
    }
    return plan;
  }
}

}  // namespace sardonyx::runtime
