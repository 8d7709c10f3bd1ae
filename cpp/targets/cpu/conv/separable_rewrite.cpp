// Finds the chains of Conv nodes that a SeparableConv can replace.
#include <algorithm>

#include "core/error.h"
#include "targets/cpu/conv/separable.h"
#include "targets/cpu/conv/window_rows.h"
#include "targets/cpu/matmul/panels.h"

namespace sardonyx::cpu {
namespace {

// Fewer channels leave no whole vectors for the depthwise loops.
constexpr int64_t kFewestChannels = 16;

const ir::Conv* candidate(const ir::Node& node) {
  const auto* conv = node.as<ir::Conv>();
  if (!conv || node.inputs[0].rank() != 4 || compute_type(node.inputs[0].dtype()) != DType::Float32)
    return nullptr;
  const std::optional<Argument> weights = static_view(node.inputs[1]);
  return weights && element_count(weights->shape) > 0 ? conv : nullptr;
}

bool is_pointwise(const ir::Node& node) {
  const ir::Conv* conv = candidate(node);
  if (!conv || conv->groups != 1) return false;
  return std::ranges::all_of(std::array{0, 1}, [&](int axis) {
    return node.inputs[1].dim(1 + axis).is(1) && conv->strides[axis] == 1 && node.sizes[axis].is(0) &&
           same(node.inputs[0].dim(1 + axis), node.outputs[0].dim(1 + axis));
  });
}

bool is_stem(const ir::Node& node) {
  const ir::Conv* conv = candidate(node);
  if (!conv || conv->groups != 1 || conv->dilations != Shape{1, 1}) return false;
  const Shape kernel = hints(node.inputs[1].shape());
  return kernel[3] < kFewChannels && std::max(kernel[1], kernel[2]) <= SeparableConv::kMostStemTaps &&
         kernel[2] > 1 && conv->strides[1] <= kernel[2];
}

bool is_depthwise(const ir::Node& node) {
  const ir::Conv* conv = candidate(node);
  const ir::Value weights = node.inputs[1];
  return conv && conv->groups >= kFewestChannels && weights.dim(0).is(conv->groups) && weights.dim(3).is(1) &&
         conv->dilations == Shape{1, 1} && conv->strides[0] <= weights.dim(1).hint();
}

// False if the node's epilogue reads more than a bias.
bool to_inner(const ir::Node& node, SeparableConv::Inner& inner, ir::Value& bias) {
  ProgramSplit split(node.program, node.operands, DType::Float32);
  const auto loads = [](const ir::Instruction& step) { return step.op == ScalarOp::Load; };
  if (split.finish.addend_count > 1 || std::ranges::any_of(split.rest, loads)) return false;
  if (split.finish.addend_count == 1) {
    const ir::Value addend = node.operands[split.addends[0]];
    for (int axis = 0; axis < 3; ++axis) {
      if (!addend.strides()[axis].is(0) && !addend.dim(axis).is(1)) return false;
    }
    bias = addend;
  }

  inner = {split.finish, std::move(split.rest)};
  return true;
}

void fuse_separable(ir::Graph& graph, const Machine&) {
  const std::vector<int> reads = graph.count_reads();
  const auto private_producer = [&](const ir::Node& reader) -> ir::Node* {
    const ir::Value input = reader.inputs[0];
    ir::Node* producer = input.storage().producer;
    return producer && reads[input.storage().id] == 1 && same(input, producer->outputs[0]) ? producer
                                                                                           : nullptr;
  };
  std::vector<const ir::Node*> absorbed;
  const auto absorb = [&](ir::Node& node, const ir::Node& first, SeparableConv block, ir::Values inputs) {
    node.primitive = std::make_shared<SeparableConv>(std::move(block));
    node.inputs = std::move(inputs);
    node.origins.insert(node.origins.begin(), first.origins.begin(), first.origins.end());
    absorbed.push_back(&first);
  };

  // Expansions go first: a pointwise convolution between two depthwise ones saves more as the earlier stage.
  for (ir::Node* node : graph.nodes) {
    const ir::Node* first = node->as<ir::Conv>() && is_depthwise(*node) ? private_producer(*node) : nullptr;
    if (!first || !(is_pointwise(*first) || is_stem(*first))) continue;
    SeparableConv block;
    block.strides = node->as<ir::Conv>()->strides;
    ir::Values inputs{first->inputs[0], first->inputs[1], node->inputs[1]};
    inputs.resize(SeparableConv::Count);
    if (!to_inner(*first, block.expand, inputs[SeparableConv::ExpandBias])) continue;
    if (is_stem(*first)) {
      block.stem_strides = first->as<ir::Conv>()->strides;
      const ir::Value result = first->outputs[0];
      node->sizes.insert(node->sizes.end(), {first->sizes[0], first->sizes[1], result.dim(1), result.dim(2)});
    }
    absorb(*node, *first, block, inputs);
  }
  for (ir::Node* node : graph.nodes) {
    const ir::Node* first = is_pointwise(*node) ? private_producer(*node) : nullptr;
    if (!first || !first->as<SeparableConv>() || first->inputs[SeparableConv::ProjectWeights]) continue;
    SeparableConv block = *first->as<SeparableConv>();
    ir::Values inputs = first->inputs;
    inputs[SeparableConv::ProjectWeights] = node->inputs[1];
    if (!to_inner(*first, block.depthwise, inputs[SeparableConv::DepthwiseBias])) continue;
    node->sizes = first->sizes;
    absorb(*node, *first, block, inputs);
  }
  std::ranges::sort(absorbed);
  std::erase_if(graph.nodes,
                [&](const ir::Node* node) { return std::ranges::binary_search(absorbed, node); });
}

const RewriteRegistration registration(50, fuse_separable);

}  // namespace

std::string SeparableConv::attributes() const {
  const auto text = [](const Inner& inner) {
    return cat(inner.finish.clamps ? cat("[", inner.finish.low, ", ", inner.finish.high, "] ") : "",
               to_text(inner.rest));
  };
  return cat("strides=", strides, " stem=", stem_strides, " expand=", text(expand),
             " depthwise=", text(depthwise));
}

}  // namespace sardonyx::cpu
