#include "runtime/plan.h"

#include "ir/primitives.h"
#include "runtime/binding.h"

namespace sardonyx::runtime {
namespace {

Place::Kind place_kind(const ir::Storage& storage) {
  switch (storage.kind) {
    case ir::Storage::Kind::Input: return Place::Kind::Import;
    case ir::Storage::Kind::Formula: return Place::Kind::Formula;
    case ir::Storage::Kind::Computed: return Place::Kind::Arena;
    default: return Place::Kind::Constant;
  }
}

Tensor on_target(const ir::Constant& constant, Target& target, Stream& stream) {
  if (target.device().is_host()) return constant.tensor();
  const std::shared_ptr<Buffer> buffer = constant.derived<Buffer>(to_text(target.device()), [&] {
    const Tensor source = constant.tensor();
    std::shared_ptr<Buffer> uploaded = target.allocate(source.bytes());
    stream.copy(source, Tensor::over(uploaded, source.dtype, source.shape));
    stream.synchronize();  // other runs read it from their own streams
    return uploaded;
  });
  return Tensor::over(buffer, constant.dtype(), constant.shape());
}

std::vector<std::unique_ptr<Kernel>> compile_kernels(const ir::Graph& graph, Target& target) {
  std::vector<const ir::Node*> on_device;
  for (const ir::Node* node : graph.nodes()) {
    if (!node->as<ir::Host>()) on_device.push_back(node);
  }
  std::vector<std::unique_ptr<Kernel>> compiled = target.compile(on_device);
  std::vector<std::unique_ptr<Kernel>> kernels;
  size_t next = 0;
  for (const ir::Node* node : graph.nodes())
    kernels.push_back(node->as<ir::Host>() ? nullptr : std::move(compiled.at(next++)));
  return kernels;
}

}  // namespace

Plan::Plan() = default;
Plan::~Plan() = default;

void Plan::compile(Target& target, Stream& stream) {
  // An embedding that is also a MatMul's weight is held here, so that packing does not release it.
  std::vector<Tensor> tables;
  for (const ir::Node* node : graph.nodes()) {
    if (!node->as<ir::Gather>()) continue;
    if (const auto& table = node->inputs[0].storage().constant) tables.push_back(table->tensor());
  }
  kernels = compile_kernels(graph, target);

  place_of.assign(graph.storage_count(), -1);
  const auto place = [&](ir::Value value) -> Place& {
    const ir::Storage& storage = value.storage();
    if (place_of[storage.id] < 0) {
      place_of[storage.id] = static_cast<int>(places.size());
      places.push_back({place_kind(storage), &storage});
    }
    return places[place_of[storage.id]];
  };
  for (const ir::Value output : graph.outputs()) {
    if (Place& exported = place(output); exported.kind == Place::Kind::Arena)
      exported.kind = Place::Kind::Heap;
  }
  for (int i = 0; i < std::ssize(exports); ++i) {
    if (exports[i].extends >= 0) place(graph.outputs()[i]).appending_export = i;
  }
  for (int i = 0; i < std::ssize(graph.nodes()); ++i) {
    const auto use = [&](ir::Value value) {
      Place& used = place(value);
      used.is_used_by_kernel = true;
      if (used.storage->constant && !used.constant.buffer)
        used.constant = on_target(*used.storage->constant, target, stream);
      if (used.kind != Place::Kind::Arena) return;
      if (used.block < 0) {
        used.block = static_cast<int>(blocks.size());
        blocks.push_back({i, i});
      }
      blocks[used.block].last_step = i;
    };
    const ir::Node& node = *graph.nodes()[i];
    for (size_t k = 0; k < node.inputs.size(); ++k) {
      if (!node.inputs[k]) continue;
      place(node.inputs[k]);
      if (!kernels[i] || !kernels[i]->holds_input(k)) use(node.inputs[k]);
    }
    for (const ir::Value operand : node.operands) use(operand);
    for (const ir::Value output : node.outputs) use(output);
  }
}

std::unique_ptr<Binding> Plan::take_binding() const {
  const std::lock_guard lock(mutex_);
  if (idle_bindings_.empty()) return std::make_unique<Binding>();
  std::unique_ptr<Binding> binding = std::move(idle_bindings_.back());
  idle_bindings_.pop_back();
  return binding;
}

void Plan::return_binding(std::unique_ptr<Binding> binding) const {
  const std::lock_guard lock(mutex_);
  idle_bindings_.push_back(std::move(binding));
}

}  // namespace sardonyx::runtime
