// Operators on sequences and optionals.
#include <algorithm>

#include "ops/tensors.h"

namespace sardonyx::ops {
namespace {

using Objects = std::vector<Object>;
using Inputs = std::span<const Object>;

// A step with one result. `function` sees `count` inputs, of which some may be absent.
Results step(const Node& node, Values inputs, size_t count, std::function<Object(Inputs, Run&)> function) {
  inputs.resize(count);
  return node.step(
      std::string(node.op_type()), inputs,
      [function = std::move(function)](Inputs objects, Run& run) { return Objects{function(objects, run)}; });
}

// A position that may count from the end, and is `last` at most; `last` too if it is absent.
int64_t position_in(const Sequence& sequence, const Object& given, int64_t last, Run& run) {
  const auto size = static_cast<int64_t>(sequence.size());
  const int64_t position = given.kind() == ObjectKind::None ? last : integer_of(run, given, "position");
  if (position < -size || position > last) {
    fail(ErrorKind::Input, "position ", position, " is out of range for a sequence of ", size);
  }
  return position < 0 ? position + size : position;
}

Results sequence_empty(Node& node) {
  const DType dtype = node.working_type(node.dtype("dtype", DType::Float32));
  return step(node, {}, 0, [dtype](Inputs, Run&) { return Sequence(dtype, {}); });
}

Results sequence_construct(Node& node) {
  const DType dtype = node.input(0).dtype();
  return step(node, node.inputs(), node.inputs().size(), [dtype](Inputs inputs, Run&) {
    return Sequence(dtype, {inputs.begin(), inputs.end()});
  });
}

Results sequence_length(Node& node) {
  return step(node, node.inputs(), 1, [](Inputs inputs, Run&) {
    return Tensor::of<uint64_t>(DType::Int64, {}, {inputs[0].sequence().size()});
  });
}

Results sequence_at(Node& node) {
  return step(node, {node.input(0), node.input(1)}, 2, [](Inputs inputs, Run& run) {
    const Sequence& sequence = inputs[0].sequence();
    return sequence.items()[position_in(sequence, inputs[1], std::ssize(sequence) - 1, run)];
  });
}

Results sequence_insert(Node& node) {
  const DType held = node.input(0).dtype();
  Value item = node.input(1);
  if (held != DType::Undefined) {
    require(node.working_type(held) == node.working_type(item.dtype()), "the sequence holds ", held, ", got ",
            item);
    item = cast(item, held);
  }
  return step(node, {node.input(0), item, node.optional_input(2)}, 3, [](Inputs inputs, Run& run) {
    const Sequence& sequence = inputs[0].sequence();
    const int64_t position = position_in(sequence, inputs[2], std::ssize(sequence), run);
    if (position == std::ssize(sequence)) return sequence.appended(inputs[1]);
    Objects items(sequence.items().begin(), sequence.items().end());
    items.insert(items.begin() + position, inputs[1]);
    return Sequence(sequence.dtype(), std::move(items));
  });
}

Results sequence_erase(Node& node) {
  return step(node, node.inputs(), 2, [](Inputs inputs, Run& run) {
    const Sequence& sequence = inputs[0].sequence();
    const int64_t position = position_in(sequence, inputs[1], std::ssize(sequence) - 1, run);
    Objects items(sequence.items().begin(), sequence.items().end());
    items.erase(items.begin() + position);
    return Sequence(sequence.dtype(), std::move(items));
  });
}

Results concat_from_sequence(Node& node) {
  const int64_t axis = node.integer("axis");
  const bool new_axis = node.flag("new_axis");
  return step(node, node.inputs(), 1, [=](Inputs inputs, Run& run) {
    if (inputs[0].sequence().size() == 0) fail(ErrorKind::Input, "the sequence must not be empty");
    return joined(run, inputs[0].sequence().items(), axis, new_axis);
  });
}

Shape part_lengths(const Object& split, int64_t extent, Run& run) {
  if (split.kind() == ObjectKind::None) return Shape(extent, 1);
  require(split.tensor().rank() <= 1, "split must be a scalar or a list, got ", split);
  Shape lengths = integers_of(run, split);
  if (split.tensor().rank() == 1) {
    int64_t left = extent;
    for (const int64_t length : lengths) left = length < 0 || length > left ? -1 : left - length;
    require(left == 0, "split must be lengths that add up to ", extent, ", got ", lengths);
    return lengths;
  }
  const int64_t longest = lengths[0];
  require(longest > 0, "a scalar split must be positive, got ", longest);
  lengths.assign(extent / longest, longest);
  if (extent % longest != 0) lengths.push_back(extent % longest);
  return lengths;
}

Results split_to_sequence(Node& node) {
  const int axis = node.input(0).axis(node.integer("axis", 0));
  const bool keepdims = node.flag("keepdims", true);
  return step(node, node.inputs(), 2, [=](Inputs inputs, Run& run) {
    const Tensor& x = inputs[0].tensor();
    const Object& split = inputs[1];
    const Shape lengths = part_lengths(split, x.shape[axis], run);
    // The spec ignores keepdims beside any split, but PyTorch's unbind spells out the default, a scalar 1.
    const bool is_default = split.kind() == ObjectKind::None ||
                            (split.tensor().rank() == 0 && integer_of(run, split, "split") == 1);
    const bool keeps_axis = keepdims || !is_default;
    Objects parts;
    int64_t start = 0;
    for (const int64_t length : lengths) {
      parts.emplace_back(keeps_axis ? x.narrowed(axis, start, length) : element_along(x, axis, start));
      start += length;
    }
    return Sequence(x.dtype, std::move(parts));
  });
}

bool has_element(const Node& node) {
  return node.optional_input(0) && node.optional_input(0).kind() != ObjectKind::None;
}

Results optional(Node& node) {
  if (node.has("type")) node.type("type");
  return has_element(node) ? node.input(0) : none();
}

Results optional_has_element(Node& node) { return scalar(has_element(node), DType::Bool); }

Results optional_get_element(Node& node) {
  if (!has_element(node)) fail(ErrorKind::Input, "the optional must hold an element, but is empty");
  return node.input(0);
}

const Family kContainersFamily("", {
                                       {"ConcatFromSequence", concat_from_sequence},
                                       {"Optional", optional},
                                       {"OptionalGetElement", optional_get_element},
                                       {"OptionalHasElement", optional_has_element},
                                       {"SequenceAt", sequence_at},
                                       {"SequenceConstruct", sequence_construct},
                                       {"SequenceEmpty", sequence_empty},
                                       {"SequenceErase", sequence_erase},
                                       {"SequenceInsert", sequence_insert},
                                       {"SequenceLength", sequence_length},
                                       {"SplitToSequence", split_to_sequence},
                                   });

}  // namespace
}  // namespace sardonyx::ops
