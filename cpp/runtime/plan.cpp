#include "runtime/plan.h"

#include <algorithm>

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

Number Symbol::value_in(const Tensor& tensor) const {
  const auto element = [&](int64_t i) {
    return load_number(tensor.dtype, tensor.data + i * size_of(tensor.dtype));
  };
  if (kind == Kind::Element) return position < tensor.size() ? element(position) : Number{tensor.dtype};
  const int64_t length = tensor.shape.back(), end = std::min(tensor.size(), (position + 1) * length);
  uint64_t sum = 0;
  for (int64_t i = position * length; i < end; ++i) sum += element(i).bits;
  return convert(Number::of(static_cast<int64_t>(sum)), compute_type(tensor.dtype));
}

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

std::unique_ptr<Binding> Plan::take_binding(const std::shared_ptr<Stream>& stream) const {
  const std::lock_guard lock(mutex_);
  auto found = std::ranges::find_if(idle_bindings_, [&](const auto& idle) {
    return !idle->stream.owner_before(stream) && !stream.owner_before(idle->stream);
  });
  if (found == idle_bindings_.end()) {
    found = std::ranges::find_if(idle_bindings_, [](const auto& idle) { return idle->stream.expired(); });
    if (found == idle_bindings_.end()) found = idle_bindings_.insert(found, std::make_unique<Binding>());
    (*found)->stream = stream;
  }
  std::unique_ptr<Binding> binding = std::move(*found);
  idle_bindings_.erase(found);
  return binding;
}

void Plan::return_binding(std::unique_ptr<Binding> binding) const {
  const std::lock_guard lock(mutex_);
  idle_bindings_.push_back(std::move(binding));
}

}  // namespace sardonyx::runtime
