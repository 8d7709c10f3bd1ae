// Operators that run subgraphs.
#include <algorithm>

#include "ir/operator_graph.h"
#include "ops/elements.h"
#include "ops/tensors.h"

namespace sardonyx::ops {
namespace {

using Objects = std::vector<Object>;

const OperatorGraph& subgraph(const Node& node, std::string_view name, size_t inputs, size_t outputs) {
  const OperatorGraph& graph = node.graph(name);
  require(graph.inputs.size() == inputs, name, " must have ", inputs, " inputs, got ", graph.inputs.size());
  require(graph.outputs.size() >= outputs, name, " must have ", outputs, " outputs, got ",
          graph.outputs.size());
  return graph;
}

Results if_op(Node& node) {
  const OperatorGraph& then_branch = subgraph(node, "then_branch", 0, node.output_count());
  const OperatorGraph& else_branch = subgraph(node, "else_branch", 0, node.output_count());
  const bool taken = holds(node.read(only_element(node.input(0), "the condition"))[0]);
  return node.call(taken ? then_branch : else_branch, {});
}

// What a body declares of its scan outputs, which is all that is known of them if it never runs.
std::vector<DeclaredType> scan_output_types(const Node& node, const OperatorGraph& body, size_t first) {
  std::vector<DeclaredType> types(body.output_types.begin() + first, body.output_types.end());
  for (DeclaredType& type : types) type.dtype = node.working_type(type.dtype);
  return types;
}

// Learns from a trial trip what the declarations leave open.
void complete(std::vector<DeclaredType>& types, const Objects& trial) {
  for (size_t i = 0; i < types.size(); ++i) {
    const Tensor& element = trial[trial.size() - types.size() + i].tensor();
    types[i] = {ObjectKind::Tensor, element.dtype, true, element.shape};
  }
}

Tensor stacked(Run& run, const Objects& elements, int64_t axis, const DeclaredType& declared) {
  if (!elements.empty()) return joined(run, elements, axis, /*new_axis=*/true);
  Shape shape = declared.shape;
  for (int64_t& extent : shape) extent = std::max<int64_t>(extent, 0);
  shape.insert(shape.begin() + normalize_axis(axis, std::ssize(shape) + 1), 0);
  return run.allocate(declared.dtype, shape);
}

// `precision` leaves small constants alone, but a carried value must have one dtype on every trip.
Values in_working_types(const Node& node) {
  Values inputs = node.inputs();
  for (Value& x : inputs) {
    if (x && x.kind() == ObjectKind::Tensor) x = cast(x, node.working_type(x.dtype()));
  }
  return inputs;
}

struct Loop {
  const OperatorGraph* body;
  std::vector<DeclaredType> scan_types;

  Objects operator()(std::span<const Object> inputs, Run& run) const {
    const bool counted = inputs[0].kind() != ObjectKind::None;
    const bool conditional = inputs[1].kind() != ObjectKind::None;
    const int64_t limit = counted ? integer_of(run, inputs[0], "the trip count") : INT64_MAX;
    Objects state(inputs.begin(), inputs.end());
    if (!conditional) state[1] = Tensor::of<uint8_t>(DType::Bool, {}, {1});
    const auto trip = [&](int64_t number) {
      state[0] = Tensor::of<int64_t>(DType::Int64, {}, {number});
      return run.call(*body, state);
    };
    // A for loop ignores the body's condition. With no trip count either, nothing else could end the loop.
    const auto goes_on = [&] {
      return (counted && !conditional) || integer_of(run, state[1], "the condition");
    };

    std::vector<Objects> collected(scan_types.size());
    int64_t trips = 0;
    for (; trips < limit && goes_on(); ++trips) {
      Objects results = trip(trips);
      auto result = results.begin();
      for (size_t i = 1; i < state.size(); ++i) state[i] = std::move(*result++);
      for (Objects& elements : collected) elements.push_back(std::move(*result++));
    }
    std::vector<DeclaredType> types = scan_types;
    const auto untyped = [](const DeclaredType& type) { return type.dtype == DType::Undefined; };
    if (trips == 0 && std::any_of(types.begin(), types.end(), untyped)) complete(types, trip(0));
    Objects outputs(state.begin() + 2, state.end());
    for (size_t i = 0; i < types.size(); ++i) outputs.emplace_back(stacked(run, collected[i], 0, types[i]));
    return outputs;
  }
};

Results loop(Node& node) {
  Values inputs = in_working_types(node);
  if (inputs.size() < 2) inputs.resize(2);
  const size_t carried = inputs.size() - 2;
  const OperatorGraph& body =
      subgraph(node, "body", 2 + carried, 1 + std::max<size_t>(carried, node.output_count()));
  return node.step("Loop", inputs, Loop{&body, scan_output_types(node, body, 1 + carried)});
}

struct Scan {
  const OperatorGraph* body;
  size_t states;
  Axes input_axes, input_directions, output_axes, output_directions;
  std::vector<DeclaredType> scan_types;

  Objects operator()(std::span<const Object> inputs, Run& run) const {
    const std::span<const Object> scanned = inputs.subspan(states);
    const int64_t length = scanned[0].tensor().shape[input_axes[0]];
    Objects arguments(inputs.begin(), inputs.end());
    std::vector<Objects> collected(scan_types.size());
    for (int64_t step = 0; step < length; ++step) {
      for (size_t i = 0; i < scanned.size(); ++i) {
        const int64_t position = input_directions[i] ? length - 1 - step : step;
        arguments[states + i] = element_along(scanned[i].tensor(), input_axes[i], position);
      }
      Objects results = run.call(*body, arguments);
      auto result = results.begin();
      for (size_t i = 0; i < states; ++i) arguments[i] = std::move(*result++);
      for (Objects& elements : collected) elements.push_back(std::move(*result++));
    }
    const std::vector<DeclaredType> types = length == 0 ? types_without_a_trip(arguments, run) : scan_types;
    arguments.resize(states);
    for (size_t i = 0; i < types.size(); ++i) {
      if (output_directions[i]) std::reverse(collected[i].begin(), collected[i].end());
      arguments.emplace_back(stacked(run, collected[i], output_axes[i], types[i]));
    }
    return arguments;
  }

  std::vector<DeclaredType> types_without_a_trip(Objects arguments, Run& run) const {
    std::vector<DeclaredType> types = scan_types;
    const auto open = [](const DeclaredType& type) {
      return type.dtype == DType::Undefined || !type.has_shape ||
             std::count(type.shape.begin(), type.shape.end(), -1);
    };
    if (std::none_of(types.begin(), types.end(), open)) return types;
    for (size_t i = 0; i < input_axes.size(); ++i) {
      const Tensor scanned = arguments[states + i].tensor();
      Shape shape = scanned.shape;
      shape.erase(shape.begin() + input_axes[i]);
      arguments[states + i] = zeroed(run, scanned.dtype, shape);
    }
    complete(types, run.call(*body, arguments));
    return types;
  }
};

// Scan at opset 8: every input has a batch axis, and each row is scanned to its own length.
struct BatchedScan {
  Scan scan;

  Objects operator()(std::span<const Object> lengths_and_inputs, Run& run) const {
    const std::span<const Object> inputs = lengths_and_inputs.subspan(1);
    const Shape& extents = inputs[scan.states].tensor().shape;
    const int64_t batch = extents[0], longest = extents[1];
    const bool ragged = lengths_and_inputs[0].kind() != ObjectKind::None;
    const Shape lengths = ragged ? integers_of(run, lengths_and_inputs[0]) : Shape(batch, longest);
    require(std::ssize(lengths) == batch, "sequence_lens must have ", batch, " entries, got ",
            lengths.size());
    std::vector<Objects> rows(scan.states + scan.scan_types.size());
    // An empty batch scans one row of no length, which gives the outputs' types.
    for (int64_t row = 0; row < std::max<int64_t>(batch, 1); ++row) {
      const int64_t length = batch == 0 ? 0 : lengths[row];
      if (length < 0 || length > longest) {
        fail(ErrorKind::Input, "sequence_lens must be in [0, ", longest, "], got ", length);
      }
      Objects arguments;
      for (const Object& input : inputs) {
        const Tensor& all = input.tensor();
        const Tensor one = batch == 0 ? zeroed(run, all.dtype, Shape(all.shape.begin() + 1, all.shape.end()))
                                      : element_along(all, 0, row);
        arguments.emplace_back(arguments.size() < scan.states ? one : one.narrowed(0, 0, length));
      }
      Objects results = scan(arguments, run);
      for (size_t i = 0; i < rows.size(); ++i) {
        rows[i].push_back(i < scan.states ? results[i] : Object(padded(run, results[i].tensor(), longest)));
      }
    }
    Objects outputs;
    for (const Objects& parts : rows) outputs.emplace_back(joined(run, parts, 0, true).narrowed(0, 0, batch));
    return outputs;
  }

  static Tensor padded(Run& run, const Tensor& steps, int64_t length) {
    if (steps.shape[0] == length) return steps;
    Shape shape = steps.shape;
    shape[0] = length;
    Tensor result = zeroed(run, steps.dtype, shape);
    run.copy(steps, result.narrowed(0, 0, steps.shape[0]));
    return result;
  }
};

Results scan(Node& node) {
  const bool batched = node.version() < 9;
  const int64_t count = std::ssize(node.inputs()) - batched, scanned = node.integer("num_scan_inputs");
  require(scanned >= 1 && scanned <= count, "num_scan_inputs must be in [1, ", count, "], got ", scanned);
  const size_t states = count - scanned;
  const OperatorGraph& body = subgraph(node, "body", count, std::max<size_t>(states, node.output_count()));
  const auto list = [&](std::string_view name, size_t size) {
    const Axes& given = node.integers(name);
    require(given.empty() || given.size() == size, name, " must have ", size, " entries, got ", given);
    return given.empty() ? Axes(size, 0) : given;
  };
  const size_t stacks = body.outputs.size() - states;
  Scan step{&body,
            states,
            list("scan_input_axes", scanned),
            list(batched ? "directions" : "scan_input_directions", scanned),
            list("scan_output_axes", stacks),
            list("scan_output_directions", stacks),
            scan_output_types(node, body, states)};
  const Value first = node.input(batched + states);
  for (int i = 0; i < scanned; ++i) {
    const Value x = node.input(batched + states + i);
    int64_t& axis = step.input_axes[i];
    axis = x.axis(axis + batched) - batched;
    require(x.dim(axis + batched) == first.dim(step.input_axes[0] + batched),
            "the scan inputs must be equally long, got ", first, " and ", x);
  }
  if (!batched) return node.step("Scan", in_working_types(node), std::move(step));
  for (int i = 1; i <= count; ++i) {
    require(node.input(i).dim(0) == first.dim(0), "the batch axes differ: ", first, " and ", node.input(i));
  }
  return node.step("Scan", in_working_types(node), BatchedScan{std::move(step)});
}

Results sequence_map(Node& node) {
  const OperatorGraph& body = subgraph(node, "body", node.inputs().size(), node.output_count());
  const std::vector<DeclaredType> types = scan_output_types(node, body, 0);
  return node.step("SequenceMap", node.inputs(), [&body, types](std::span<const Object> inputs, Run& run) {
    const size_t length = inputs[0].sequence().size();
    for (const Object& input : inputs) {
      if (input.kind() == ObjectKind::Sequence && input.sequence().size() != length) {
        fail(ErrorKind::Input, "the sequences must be equally long, got ", length, " and ",
             input.sequence().size());
      }
    }
    std::vector<Objects> collected(types.size());
    Objects arguments(inputs.begin(), inputs.end());
    for (size_t item = 0; item < length; ++item) {
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (inputs[i].kind() == ObjectKind::Sequence) arguments[i] = inputs[i].sequence().items()[item];
      }
      Objects results = run.call(body, arguments);
      for (size_t i = 0; i < types.size(); ++i) collected[i].push_back(std::move(results[i]));
    }
    Objects outputs;
    for (size_t i = 0; i < types.size(); ++i) {
      const DType dtype = length == 0 ? types[i].dtype : collected[i][0].dtype();
      outputs.emplace_back(Sequence(dtype, std::move(collected[i])));
    }
    return outputs;
  });
}

const Family kControlFlowFamily("", {
                                        {"If", if_op},
                                        {"Loop", loop},
                                        {"Scan", scan},
                                        {"SequenceMap", sequence_map},
                                    });

}  // namespace
}  // namespace sardonyx::ops
