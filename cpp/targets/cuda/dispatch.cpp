#include "targets/cuda/dispatch.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/error.h"
#include "targets/cuda/placeholder.h"

namespace sardonyx::cuda {
namespace {

// Leaves room for padding to whole tiles, and for the sum of two offsets.
constexpr double kNarrowIndexLimit = 1 << 29;

bool is_set_to(const char* variable, std::string_view value) {
  const char* text = std::getenv(variable);
  return text && text == value;
}

std::string label_of(const Problem& problem) {
  std::string label = name_of(problem.library);
  if (problem.tensors[Problem::kBias])
    label += problem.operation == Operation::Attention ? " + mask" : " + bias";
  if (problem.tensors[Problem::kResidual]) label += " + residual";
  if (problem.activation != Activation::None)
    label += problem.activation == Activation::Relu ? " + ReLU" : " + GELU";
  const DType factors = problem.tensors[Problem::kLeft].dtype;
  if (size_of(factors) == 1) label += cat(" in ", factors);
  return problem.in_tf32 ? label + " with TF32" : label;
}

}  // namespace

Settings Settings::from_environment() {
  return {!is_set_to("SARDONYX_CUDA_LIBRARIES", "0"), !is_set_to("SARDONYX_CUDA_GRAPHS", "0"),
          is_set_to("SARDONYX_CUDA_INDEX_BITS", "64")};
}

bool has_wide_span(const Argument& argument) {
  double span = 0;
  for (size_t axis = 0; axis < argument.shape.size(); ++axis)
    span += static_cast<double>((argument.shape[axis] - 1) * std::abs(argument.strides[axis]));
  return span >= kNarrowIndexLimit;
}

void Call::set(Problem::Role role, const Argument& argument) {
  const int64_t bits = misalignment_of(argument.data) | kWidestAccess;
  problem.tensors[role] = {argument.dtype, argument.shape, argument.strides, static_cast<int>(bits & -bits)};
  addresses[role] = argument.data;
}

std::string Recipe::describe() const {
  std::string text;
  for (size_t first = 0, end = 0; first < steps.size(); first = end) {
    while (end < steps.size() && steps[end].label == steps[first].label) ++end;
    text += cat(first ? ", " : "", steps[first].label, end - first > 1 ? cat(" x", end - first) : "");
  }
  for (const std::string& refusal : refusals) text += "; " + refusal;
  return text;
}

void Recipe::load_kernels(Functions& functions) {
  std::vector<Instance> instances;
  for (const Step& step : steps) {
    if (step.missing) instances.push_back(*step.missing);
  }
  if (instances.empty()) return;
  functions.load(std::move(instances));
  for (Step& step : steps) {
    if (const auto missing = std::exchange(step.missing, {}))
      step.work.function = functions.find(missing->type);
  }
}

Dispatch::Dispatch(Gpu& gpu, Settings settings, const Launch& launch)
    : settings(settings), gpu_(gpu), wide_(settings.wide_indices) {
  for (const Argument& input : launch.inputs) allow(input, false);
  for (const Argument& operand : launch.operands) allow(operand, false);
  for (const Argument& output : launch.outputs) allow(output, true);
}

void Dispatch::expect(double count) { wide_ = wide_ || count >= kNarrowIndexLimit; }

void Dispatch::allow(const Argument& argument, bool writable) {
  int64_t lowest = 0, highest = 0;
  double count = 1;
  bool empty = false;
  for (size_t axis = 0; axis < argument.shape.size(); ++axis) {
    const int64_t size = std::max<int64_t>(argument.shape[axis], 1);
    (argument.strides[axis] < 0 ? lowest : highest) += (size - 1) * argument.strides[axis];
    count *= static_cast<double>(size);
    empty = empty || argument.shape[axis] == 0;
  }
  expect(count);
  expect(static_cast<double>(highest - lowest));
  const int width = size_of(argument.dtype);
  if (argument.data && !empty)
    recipe.regions.push_back(
        {argument.data + lowest * width, argument.data + (highest + 1) * width, writable});
}

std::byte* Dispatch::scratch(size_t bytes) {
  std::byte* data = placeholder(kScratchSlot) + recipe.scratch_bytes;
  recipe.scratch_bytes += divide_up(bytes, kAlignment) * kAlignment;
  if (bytes > 0) recipe.regions.push_back({data, data + bytes, true});
  return data;
}

Argument Dispatch::scratch(DType dtype, const Shape& shape) {
  expect(static_cast<double>(element_count(shape)));
  return dense_argument(dtype, shape, scratch(element_count(shape) * size_of(dtype)));
}

std::byte* Dispatch::state() {
  std::byte* data = placeholder(kStateSlot);
  recipe.regions.push_back({data, data + sizeof(StreamState), true});
  return data;
}

std::byte* Dispatch::tickets() { return state() + offsetof(StreamState, tickets); }

void Dispatch::add_fault_site(Part& part, const std::shared_ptr<const std::string>& origin) {
  recipe.origin = origin;
  part.pointer(state() + offsetof(StreamState, fault)).word(reinterpret_cast<intptr_t>(origin.get()));
}

void Dispatch::launch(std::string_view file, const Part& kernel, int64_t blocks) {
  if (blocks == 0) return;
  const std::string type = kernel.type();
  Step& step = recipe.steps.emplace_back(
      Step{type.substr(0, type.find('<')),
           {.function = gpu_.functions.find(type), .blocks = blocks, .words = kernel.words()},
           kernel.pointers()});
  if (!step.work.function) step.missing = Instance{file, type, kernel.definitions(), kernel.words().size()};
}

void Dispatch::note_refusal(Library library, std::string_view reason) {
  const std::string refusal = cat(name_of(library), " ", reason);
  if (std::ranges::count(recipe.refusals, refusal) == 0) recipe.refusals.push_back(refusal);
}

bool Dispatch::call(const Call& call) {
  const Planned planned =
      settings.use_libraries ? gpu_.driver.plan(call.problem) : Planned{.refusal = "is switched off"};
  if (!planned.plan) {
    note_refusal(call.problem.library, planned.refusal);
    return false;
  }
  Part addresses("");
  for (const std::byte* address : call.addresses) addresses.pointer(address);
  addresses.pointer(planned.plan->workspace_bytes ? scratch(planned.plan->workspace_bytes) : nullptr);
  recipe.steps.push_back(
      {label_of(call.problem), {.plan = planned.plan, .words = addresses.words()}, addresses.pointers()});
  return true;
}

bool Dispatch::attempt(const std::function<bool()>& steps) {
  const size_t step_count = recipe.steps.size(), region_count = recipe.regions.size(),
               bytes = recipe.scratch_bytes;
  if (steps()) return true;
  recipe.steps.resize(step_count);
  recipe.regions.resize(region_count);
  recipe.scratch_bytes = bytes;
  return false;
}

}  // namespace sardonyx::cuda
