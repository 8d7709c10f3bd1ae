#include "runtime/profile.h"

#include "ir/fused/attention.h"
#include "ir/fused/quantized_matmul.h"
#include "ir/primitives.h"

namespace sardonyx::runtime {
namespace {

double flops_of(const ir::Node& node, const Launch& launch) {
  const auto results = static_cast<double>(element_count(launch.outputs[0].shape));
  if (node.as<ir::MatMul>() || node.as<ir::QuantizedMatMul>())
    return 2 * results * launch.inputs[0].shape.back();
  if (node.as<ir::Conv>()) return 2 * results * element_count(std::span(launch.inputs[1].shape).subspan(1));
  if (!node.as<ir::Attention>()) return 0;
  return 2 * (results + element_count(launch.inputs[0].shape)) * launch.inputs[1].shape[2];
}

std::string types_of(std::span<const Argument> arguments) {
  std::string text;
  for (const Argument& argument : arguments) {
    if (argument.dtype != DType::Undefined)
      text += cat(text.empty() ? "" : ", ", argument.dtype, argument.shape);
  }
  return text;
}

}  // namespace

Event Profile::timed(const void* identity, Clock::time_point start) const {
  using Seconds = std::chrono::duration<double>;
  return {.identity = reinterpret_cast<intptr_t>(identity),
          .start = Seconds(start - began_).count(),
          .duration = Seconds(Clock::now() - start).count(),
          .flops = 0};
}

void Profile::add_kernel(const ir::Node& node, const Kernel* kernel, const Command* command,
                         const Launch& launch, Device device, Clock::time_point start) {
  Event event = timed(&node, start);
  event.kernel = node.primitive->name();
  event.detail = command ? command->describe() : "";
  event.device = kernel ? to_text(device) : "host";
  event.inputs = types_of(node.as<ir::Map>() ? launch.operands : launch.inputs);
  event.outputs = types_of(launch.outputs);
  for (const ir::Instruction& step : node.program) {
    if (arity(step.op) > 0) event.functions.emplace_back(name_of(step.op));
  }
  event.origins = node.origins;
  event.flops = (kernel ? kernel->flops(launch) : std::nullopt).value_or(flops_of(node, launch));
  events.push_back(std::move(event));
}

void Profile::add_step(const void* identity, const std::string& label, std::string origin,
                       Clock::time_point start) {
  Event event = timed(identity, start);
  event.kernel = "Step";
  event.detail = label;
  event.device = "host";
  event.origins = {std::move(origin)};
  // A subgraph's kernels have events of their own; what is left is the step's.
  for (size_t i = events.size(); i-- > 0 && events[i].start >= event.start;)
    event.duration -= events[i].duration;
  events.push_back(std::move(event));
}

}  // namespace sardonyx::runtime
