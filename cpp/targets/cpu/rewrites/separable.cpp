// Finds the chains of Conv nodes that a SeparableConv can replace.
#include <algorithm>

#include "core/error.h"
#include "targets/cpu/conv/separable.h"
#include "targets/cpu/conv/window_rows.h"
#include "targets/cpu/gemm/packing.h"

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
  return kernel[3] < ir::Conv::kFewChannels &&
         std::max(kernel[1], kernel[2]) <= SeparableConv::kMostStemTaps && kernel[2] > 1 &&
         conv->strides[1] <= kernel[2];
}

bool is_depthwise(const ir::Node& node) {
  const ir::Conv* conv = candidate(node);
  if (!conv) return false;
  const ir::Value weights = node.inputs[1];
  return conv->groups >= kFewestChannels && weights.dim(0).is(conv->groups) && weights.dim(3).is(1) &&
         conv->dilations == Shape{1, 1} && conv->strides[0] <= weights.dim(1).hint();
}

// False if the node's epilogue reads more than a bias.
bool to_inner(const ir::Node& node, ProgramSplit& inner, ir::Value& bias) {
  ProgramSplit split(node.program, node.operands, DType::Float32);
  const auto loads = [](const ir::Instruction& step) { return step.op == ScalarOp::Load; };
  if (split.epilogue.addend_count > 1 || std::ranges::any_of(split.rest, loads)) return false;
  if (split.epilogue.addend_count == 1) {
    const ir::Value addend = node.operands[split.addends[0]];
    for (int axis = 0; axis < 3; ++axis) {
      if (!addend.strides()[axis].is(0) && !addend.dim(axis).is(1)) return false;
    }
    bias = addend;
  }

  inner = std::move(split);
  return true;
}

// The node whose result is `reader`'s first input, if nothing else reads that.
const ir::Node* private_producer(const ir::Node& reader) {
  const ir::Value input = reader.inputs[0];
  const ir::Node* producer = input.storage().producer;
  return producer && input.storage().reads.size() == 1 && same(input, producer->outputs[0]) ? producer
                                                                                            : nullptr;
}

void absorb(ir::Graph& graph, const ir::Node& node, const ir::Node& first, SeparableConv block,
            ir::Values inputs, ir::Dims sizes) {
  ir::Node merged = node;
  merged.primitive = std::make_shared<SeparableConv>(std::move(block));
  merged.inputs = std::move(inputs);
  merged.sizes = std::move(sizes);
  merged.origins.insert(merged.origins.begin(), first.origins.begin(), first.origins.end());
  graph.absorb(node, first, std::move(merged));
}

void absorb_expansion(ir::Graph& graph, const ir::Node& node) {
  const ir::Node* first = is_depthwise(node) ? private_producer(node) : nullptr;
  if (!first || !(is_pointwise(*first) || is_stem(*first))) return;
  SeparableConv block;
  block.strides = node.as<ir::Conv>()->strides;
  ir::Values inputs{first->inputs[0], first->inputs[1], node.inputs[1]};
  inputs.resize(SeparableConv::Count);
  if (!to_inner(*first, block.expand, inputs[SeparableConv::ExpandBias])) return;
  ir::Dims sizes = node.sizes;
  if (is_stem(*first)) {
    block.stem_strides = first->as<ir::Conv>()->strides;
    const ir::Value result = first->outputs[0];
    sizes.insert(sizes.end(), {first->sizes[0], first->sizes[1], result.dim(1), result.dim(2)});
  }
  absorb(graph, node, *first, block, inputs, sizes);
}

void absorb_block(ir::Graph& graph, const ir::Node& projection) {
  const ir::Node* first = is_pointwise(projection) ? private_producer(projection) : nullptr;
  if (!first || !first->as<SeparableConv>() || first->inputs[SeparableConv::ProjectWeights]) return;
  SeparableConv block = *first->as<SeparableConv>();
  ir::Values inputs = first->inputs;
  inputs[SeparableConv::ProjectWeights] = projection.inputs[1];
  if (!to_inner(*first, block.depthwise, inputs[SeparableConv::DepthwiseBias])) return;
  absorb(graph, projection, *first, block, inputs, first->sizes);
}

// Expansions go first: a pointwise convolution between two depthwise ones saves more as the earlier stage.
void fuse_separable(ir::Graph& graph, const Machine&) {
  graph.sweep([&](const ir::Node& node) { absorb_expansion(graph, node); });
  graph.sweep([&](const ir::Node& node) { absorb_block(graph, node); });
}

const RewriteRegistration separable_rewrite(50, fuse_separable);

}  // namespace

std::string SeparableConv::attributes() const {
  const auto text = [](const ProgramSplit& inner) {
    return cat(inner.epilogue.clamps ? cat("[", inner.epilogue.low, ", ", inner.epilogue.high, "] ") : "",
               to_text(inner.rest));
  };
  return cat("strides=", strides, " stem=", stem_strides, " expand=", text(expand),
             " depthwise=", text(depthwise));
}

}  // namespace sardonyx::cpu
