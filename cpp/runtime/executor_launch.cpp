// The executor's work inside one plan: memory, launches and results.
#include <utility>

#include "core/poison.h"
#include "ir/primitives.h"
#include "runtime/appending.h"
#include "runtime/executor.h"

namespace sardonyx::runtime {
namespace {

// The arena is kept poisoned, but for the storages and the scratch of the node that is running.
void mark_storages(const Plan& plan, const Binding& binding, size_t index, std::byte* scratch,
                   void (*mark)(const void*, size_t)) {
  const ir::Node& node = *plan.graph.nodes()[index];
  if (const auto& command = binding.commands[index])
    mark(scratch, command->scratch_size().bytes(binding.slab_pitch));
  for (const ir::Values* views : {&node.inputs, &node.outputs, &node.operands}) {
    for (const ir::Value view : *views) {
      if (!view) continue;
      const int place = plan.place_of[view.storage().id];
      if (place >= 0 && plan.places[place].kind == Place::Kind::Arena)
        mark(binding.addresses[place], binding.bytes[place]);
    }
  }
}

std::vector<Tensor> rows_between(std::vector<Tensor> tensors, int64_t begin, int64_t end) {
  for (Tensor& tensor : tensors) {
    tensor.data += begin * tensor.strides[0] * size_of(tensor.dtype);
    tensor.shape[0] = end - begin;
  }
  return tensors;
}

}  // namespace

Tensor Executor::to_host(const Tensor& tensor) {
  if (tensor.device().is_host() && tensor.is_dense()) return tensor;
  Tensor dense = Tensor::empty(tensor.dtype, tensor.shape);
  copy(tensor, dense);
  stream_.synchronize();  // raises a kernel's error before its result is trusted
  return dense;
}

Tensor Executor::to_target(const Tensor& tensor) {
  if (tensor.device() == device_ && tensor.is_dense()) return tensor;
  Tensor dense = allocate(tensor.dtype, tensor.shape);
  copy(tensor, dense);
  return dense;
}

void Executor::copy(const Tensor& from, const Tensor& to) {
  ensure(from.dtype == to.dtype && from.shape == to.shape, "cannot copy ", from, " to ", to);
  if (from.size() > 0) stream_.copy(from, to);
  hold_strings(to);
}

// Outside a plan's arena, each buffer keeps alive the strings that were written to it, and no others.
void Executor::hold_strings(const Tensor& tensor) {
  if (tensor.dtype != DType::String || tensor.size() == 0) return;
  Tensor handles = tensor;
  handles.dtype = DType::UInt64;
  std::shared_ptr<StringPool>& pool = tensor.buffer->strings;
  if (!pool) pool = std::make_shared<StringPool>();
  pool->hold(to_host(handles).elements<const StringHandle>());
}

Tensor Executor::allocate(DType dtype, Shape shape) {
  std::shared_ptr<Buffer> buffer = allocate_counted(element_count(shape) * size_of(dtype));
  return Tensor::over(std::move(buffer), dtype, std::move(shape));
}

void Executor::check_limit(int64_t arena_bytes, int64_t more_bytes) const {
  if (!counted_bytes_) return;
  const int64_t needed = arena_bytes + *counted_bytes_ + string_meter_.bytes() + more_bytes;
  if (needed > session_.options_.memory_limit) {
    fail(ErrorKind::OutOfMemory, "the run needs ", needed, " bytes of working memory, and memory_limit is ",
         session_.options_.memory_limit);
  }
}

std::shared_ptr<Buffer> Executor::allocate_counted(size_t bytes) {
  if (!counted_bytes_) return target_.allocate(bytes);
  const auto size = static_cast<int64_t>(bytes);
  check_limit(arena_in_use_, size);
  std::shared_ptr<Buffer> buffer = target_.allocate(bytes);
  *counted_bytes_ += size;
  Buffer* const pointer = buffer.get();
  return {pointer, [buffer = std::move(buffer), counted = counted_bytes_, size](Buffer*) mutable {
            *counted -= size;
            buffer.reset();
          }};
}

// A buffer of at least `bytes` that starts with `old`, stored with `axis` outermost.
std::shared_ptr<Buffer> Executor::extend(const Tensor& old, int axis, size_t bytes) {
  if (old.device() == device_ && claim_growth(old, axis, bytes)) return old.buffer;
  // Growing by half keeps the copying linear in all. A run under a memory limit takes only what it needs.
  std::shared_ptr<Buffer> buffer =
      with_spare_room(allocate_counted(counted_bytes_ ? bytes : bytes + bytes / 2), bytes);
  copy(old, grown_view(buffer, old.dtype, old.shape, axis));
  return buffer;
}

void Executor::set_addresses(const Plan& plan, Binding& binding, const Frame& frame) {
  arena_in_use_ = binding.arena_bytes;
  check_limit(arena_in_use_, 0);
  std::shared_ptr<Buffer>& arena = workspace_.arena;
  if (!arena || std::cmp_less(arena->bytes, binding.arena_bytes)) {
    arena.reset();
    arena = target_.allocate(binding.arena_bytes);
    if (device_.is_host()) poison(arena->data, arena->bytes);
  }
  for (size_t i = 0; i < plan.places.size(); ++i) {
    const Place& place = plan.places[i];
    std::byte*& address = binding.addresses[i];
    address = nullptr;
    if (!place.is_used_by_kernel) continue;
    switch (place.kind) {
      case Place::Kind::Arena: address = arena->data + binding.offsets[i]; break;
      case Place::Kind::Constant: address = place.constant.data; break;
      case Place::Kind::Formula:
        if (!binding.formulas_on_target.buffer) binding.formulas_on_target = to_target(binding.formulas);
        address = binding.formulas_on_target.data + binding.offsets[i];
        break;
      case Place::Kind::Heap:
        if (place.appending_export < 0) {
          binding.held[i] = allocate_counted(binding.bytes[i]);
        } else {
          const Export& how = plan.exports[place.appending_export];
          binding.held[i] = extend(frame.at(plan.imports[how.extends].source).object.tensor(), how.grown_axis,
                                   binding.bytes[i]);
        }
        address = binding.held[i]->data;
        break;
      case Place::Kind::Import: {
        const Tensor& given = frame.at(plan.imports[place.storage->input].source).object.tensor();
        address = given.data;
        if (given.device() == device_ && given.is_dense()) break;
        binding.held[i] = to_target(given).buffer;
        address = binding.held[i]->data;
      }
    }
  }
  for (const Binding::Patch& patch : binding.patches) {
    std::byte* const address = binding.addresses[patch.place];
    patch.argument->data = address ? address + patch.bytes : nullptr;
  }
}

void Executor::launch_kernels(const Plan& plan, Binding& binding, StringPool& strings) {
  // Reading the clock costs as much as a tiny kernel, and a tiny model ends soon anyway.
  constexpr size_t kLaunchesPerCheck = 8;
  std::byte* const scratch = workspace_.arena->data + binding.scratch_offset;
  size_t stretch = 0;
  for (size_t i = 0; i < plan.kernels.size(); ++i) {
    if (binding.is_empty[i]) continue;
    if (options_.is_watched || i % kLaunchesPerCheck == kLaunchesPerCheck - 1) notice_interrupt();
    const ir::Node& node = *plan.graph.nodes()[i];
    Command* const command = binding.commands[i].get();
    if (!command) end_stretch(binding, stretch++);
    const auto start = options_.profile ? Profile::Clock::now() : Profile::Clock::time_point();
    if (kPoisons && device_.is_host()) mark_storages(plan, binding, i, scratch, unpoison);
    try {
      command ? command->run(stream_, scratch, binding.slab_pitch)
              : run_on_host(node, binding.launches[i], strings);
    } catch (Error& error) {
      if (!node.origins.empty()) error.locate(node.origins[0]);
      throw;
    }
    if (kPoisons && device_.is_host()) mark_storages(plan, binding, i, scratch, poison);
    if (options_.profile) {
      stream_.synchronize();
      options_.profile->add_kernel(node, plan.kernels[i].get(), command, binding.launches[i], device_, start);
    }
  }
  end_stretch(binding, stretch);
}

void Executor::end_stretch(Binding& binding, size_t stretch) {
  if (device_.is_host()) return;
  if (binding.recordings.size() <= stretch) binding.recordings.resize(stretch + 1);
  std::string warning = stream_.flush(binding.recordings[stretch]);
  if (!warning.empty() && options_.warnings) options_.warnings->push_back(std::move(warning));
}

void Executor::run_on_host(const ir::Node& node, const Launch& launch, StringPool& strings) {
  const auto memory = std::make_shared<Buffer>(Buffer{.device = device_, .borrowed = true});
  const auto as_tensor = [&](const Argument& argument) {
    return Tensor{argument.dtype, argument.shape, argument.strides, argument.data, memory};
  };
  std::vector<Tensor> inputs;
  for (const Argument& input : launch.inputs) {
    inputs.push_back(input.dtype == DType::Undefined ? Tensor() : to_host(as_tensor(input)));
  }
  std::vector<Tensor> outputs;
  for (const Argument& output : launch.outputs) {
    outputs.push_back(device_.is_host() ? as_tensor(output) : Tensor::empty(output.dtype, output.shape));
  }
  const ir::Host& host = *node.as<ir::Host>();
  if (host.row_grain > 0 && outputs[0].shape[0] > host.row_grain) {
    stream_.split(outputs[0].shape[0], host.row_grain, [&](int64_t begin, int64_t end) {
      host.function(rows_between(inputs, begin, end), rows_between(outputs, begin, end), strings);
    });
  } else {
    host.function(inputs, outputs, strings);
  }
  for (size_t i = 0; !device_.is_host() && i < outputs.size(); ++i)
    copy(outputs[i], as_tensor(launch.outputs[i]));
}

Slot Executor::exported(const Plan& plan, const Binding& binding, const Frame& frame, size_t index) {
  const Export& how = plan.exports[index];
  if (how.constant) return {.constant = how.constant};
  const ir::Value value = plan.graph.outputs()[index];
  const Shape& shape = binding.export_shapes[index];
  const int place = plan.place_of[value.storage().id];
  switch (plan.places[place].kind) {
    case Place::Kind::Heap: {
      Tensor tensor = how.extends < 0 ? Tensor::over(binding.held[place], value.dtype(), shape)
                                      : grown_view(binding.held[place], value.dtype(), shape, how.grown_axis);
      hold_strings(tensor);
      return {.object = std::move(tensor), .tags = how.tags};
    }
    case Place::Kind::Formula: {
      const std::span<const std::byte> bytes(binding.formulas.data + binding.offsets[place],
                                             binding.bytes[place]);
      return {
          .object = Tensor::from_bytes(value.dtype(), shape, bytes), .tags = how.tags, .is_formula = true};
    }
    case Place::Kind::Import: {
      const Object& given = frame.at(plan.imports[value.storage().input].source).object;
      if (given.kind() != ObjectKind::Tensor) return {.object = given};
      Tensor tensor = given.tensor();
      if (tensor.shape != shape || size_of(tensor.dtype) != size_of(value.dtype())) {
        if (!tensor.is_dense()) tensor = to_target(tensor);
        tensor.shape = shape;
        tensor.strides = dense_strides(shape);
      }
      tensor.dtype = value.dtype();
      return {.object = std::move(tensor), .tags = how.tags};
    }
    default: return {};  // an empty optional
  }
}

}  // namespace sardonyx::runtime
