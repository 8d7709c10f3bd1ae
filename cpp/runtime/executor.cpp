// The walk from plan to plan. One plan's launches are in executor_launch.cpp.
#include "runtime/executor.h"

#include <algorithm>
#include <random>
#include <utility>

#include "ir/formula.h"
#include "runtime/appending.h"
#include "runtime/tracer.h"

namespace sardonyx::runtime {
namespace {

Number fresh_entropy(std::optional<uint64_t> seed, int64_t draw) {
  if (seed) {
    const Number key_and_counter[] = {{DType::UInt64, static_cast<int64_t>(*seed)}, {DType::UInt64, draw}};
    return evaluate(ScalarOp::Random, key_and_counter);
  }
  // Not a generator of our own, whose state a forked worker would share with its siblings.
  thread_local std::random_device source;
  return {DType::UInt64, static_cast<int64_t>(uint64_t{source()} << 32 | source())};
}

bool has_type(const Slot& slot, const Import& import) {
  if (slot.constant || import.constant) {
    return slot.constant == import.constant ||
           (slot.constant && import.constant && *slot.constant == *import.constant);
  }
  return slot.object.kind() == import.kind && slot.object.dtype() == import.dtype &&
         import.is_formula.value_or(slot.is_formula) == slot.is_formula &&
         (import.kind != ObjectKind::Tensor || slot.object.tensor().shape.size() == import.shape.size());
}

bool has_shape(const Slot& slot, const Import& import, std::span<const Number> symbols) {
  for (size_t axis = 0; axis < import.shape.size(); ++axis) {
    const ir::Dim extent = import.shape[axis];
    const int64_t expected = extent.is_static() ? extent.hint() : symbols[extent.formula()->symbol].bits;
    if (slot.object.tensor().shape[axis] != expected) return false;
  }
  return true;
}

// Puts a sequence that is an output back into its declared dtype. Plans do that for tensors.
void restore_sequence(Object& result, const ir::OperatorGraph& graph, int value, DType precision,
                      ops::Run& run) {
  if (result.kind() != ObjectKind::Sequence || !is_float(precision) || result.dtype() != precision) return;
  const auto found = std::find(graph.outputs.begin(), graph.outputs.end(), value);
  if (found == graph.outputs.end()) return;
  const DType declared = graph.output_types[found - graph.outputs.begin()].dtype;
  const DType dtype = is_float(declared) ? declared : DType::Float32;
  if (dtype == precision) return;
  std::vector<Object> items;
  for (const Object& item : result.sequence().items()) {
    const Tensor from = run.to_host(item.tensor()), to = Tensor::empty(dtype, from.shape);
    for (int64_t i = 0, count = from.size(); i < count; ++i) {
      const Number element = load_number(from.dtype, from.data + i * size_of(from.dtype));
      store_number(convert(element, dtype), to.data + i * size_of(dtype));
    }
    items.emplace_back(to);
  }
  result = Sequence(dtype, std::move(items));
}

}  // namespace

Executor::Executor(Session& session, Workspace& workspace, const RunOptions& options)
    : session_(session),
      target_(*session.target_),
      device_(target_.device()),
      workspace_(workspace),
      stream_(*workspace.stream),
      options_(options),
      string_meter_(session.options_.memory_limit < 0 ? std::function<void()>()
                                                      : [this] { check_limit(arena_in_use_, 0); }) {
  if (session.options_.memory_limit >= 0) counted_bytes_ = std::make_shared<std::atomic<int64_t>>(0);
  stream_.enter();
}

Executor::~Executor() { stream_.leave(); }

std::vector<Object> Executor::run(Routine& routine, std::span<const Feed> feeds) {
  Frame frame;
  frame.slots.reserve(routine.first_slot_count());
  for (const Feed& feed : feeds) frame.slots.push_back({.object = feed.object, .tags = feed.tags});
  std::vector<Object> results = run_routine(routine, frame);
  frame = {};
  for (size_t i = 0; i < results.size(); ++i) {
    restore_sequence(results[i], routine.graph(), routine.wanted()[i], session_.options_.precision, *this);
    results[i] = deliver(std::move(results[i]));
  }
  stream_.synchronize();
  return results;
}

std::vector<Object> Executor::call(const ir::OperatorGraph& graph, std::span<const Object> inputs) {
  require(inputs.size() == graph.inputs.size(), "the subgraph takes ", graph.inputs.size(), " inputs, got ",
          inputs.size());
  notice_interrupt();
  Routine& routine = session_.routine_for(graph);
  Frame frame;
  frame.slots.reserve(routine.first_slot_count());
  for (const Object& input : inputs) frame.slots.push_back({.object = input});
  for (const int capture : graph.captures) {
    frame.slots.push_back(caller_.captures[caller_.node->find_capture(graph.names[capture])]);
  }
  return run_routine(routine, frame);
}

std::vector<Object> Executor::run_routine(Routine& routine, Frame& frame) {
  frame.slots.resize(routine.first_slot_count());
  for (Position position; position.node < std::ssize(routine.nodes());) {
    auto [plan, binding] = find_plan(routine, position, frame);
    if (options_.plan_only) {
      plan->return_binding(std::move(binding));
      return {};
    }
    if (std::ssize(frame.slots) < plan->slot_count) frame.slots.resize(plan->slot_count);
    if (!device_.is_host()) launched_.insert(plan);
    set_addresses(*plan, *binding, frame);
    std::vector<Slot> step_inputs;
    {
      StringPool strings;  // those that the plan makes; its exports hold what they need of them
      launch_kernels(*plan, *binding, strings);
      for (size_t i = 0; i < plan->exports.size(); ++i) {
        Slot slot = exported(*plan, *binding, frame, i);
        (plan->step ? step_inputs.emplace_back() : frame.slots[plan->exports[i].slot]) = std::move(slot);
      }
    }
    for (std::shared_ptr<Buffer>& buffer : binding->held) buffer.reset();
    plan->return_binding(std::move(binding));

    if (plan->step) {
      frame.step_results.push_back(take_step(*plan, *routine.nodes()[position.node], step_inputs));
      ++position.steps_done;
    } else {
      for (const int slot : plan->dead_slots) frame.slots[slot] = {};
      frame.step_results.clear();
      position = {plan->end, 0};
    }
  }

  std::vector<Object> results;
  results.reserve(routine.wanted().size());
  for (size_t i = 0; i < routine.wanted().size(); ++i) {
    const int slot = routine.wanted_slots()[i];
    results.push_back(slot < 0 ? routine.graph().initializers[routine.wanted()[i]]->tensor()
                               : frame.slots[slot].contents());
  }
  return results;
}

Executor::BoundPlan Executor::find_plan(Routine& routine, Position position, const Frame& frame) {
  const auto search = [&]() -> BoundPlan {
    for (size_t i = 0;; ++i) {
      std::shared_ptr<const Plan> plan = routine.plan(position.node, i);
      if (!plan) return {};
      if (std::unique_ptr<Binding> binding = bind(*plan, position, frame)) {
        // The stages of a node that takes steps share a list, and would only swap places.
        if (i > static_cast<size_t>(position.steps_done) + 1) routine.put_first(plan);
        return {std::move(plan), std::move(binding)};
      }
    }
  };
  if (BoundPlan found = search(); found.plan) return found;

  const std::lock_guard lock(session_.lowering_mutex_);
  if (BoundPlan found = search(); found.plan) return found;  // another thread has just built it
  // A plan's constants are not working memory.
  const StringMeter uncounted;
  const TraceOptions options{.optimize = session_.options_.optimize,
                             .precision = session_.options_.precision,
                             .appends_in_place = options_.leave_on_target,
                             .restores_outputs = &routine.graph() == &session_.graph(),
                             .warnings = options_.warnings};
  std::shared_ptr<const Plan> plan =
      trace(routine, position, frame, options, *this, target_, stream_, session_.folder_);
  ++session_.lowerings_;
  routine.put_first(plan);
  std::unique_ptr<Binding> binding = bind(*plan, position, frame);
  ensure(binding != nullptr, "a new plan does not fit the run that made it");
  return {std::move(plan), std::move(binding)};
}

std::unique_ptr<Binding> Executor::bind(const Plan& plan, Position position, const Frame& frame) {
  if (plan.start.steps_done != position.steps_done) return nullptr;
  if (plan.appends_in_place.value_or(options_.leave_on_target) != options_.leave_on_target) return nullptr;
  for (const Import& import : plan.imports) {
    if (!has_type(frame.at(import.source), import)) return nullptr;
  }
  std::unique_ptr<Binding> binding = plan.take_binding(workspace_.stream);
  std::vector<Number>& symbols = binding->next_symbols;
  symbols.clear();
  Tensor on_host;
  int on_host_import = -1;
  const int64_t earlier_draws = draws_;
  for (const Symbol& symbol : plan.symbols) {
    if (symbol.kind == Symbol::Kind::Entropy) {
      symbols.push_back(fresh_entropy(options_.seed, draws_++));
      continue;
    }
    const Tensor& tensor = frame.at(plan.imports[symbol.import].source).object.tensor();
    if (symbol.kind == Symbol::Kind::Extent) {
      symbols.push_back(Number::of(tensor.shape[symbol.position]));
    } else {
      if (std::exchange(on_host_import, symbol.import) != symbol.import) on_host = to_host(tensor);
      symbols.push_back(symbol.value_in(on_host));
    }
  }
  bool fits = true;
  for (const Import& import : plan.imports)
    fits = fits && has_shape(frame.at(import.source), import, symbols);
  if (fits && binding->resize(plan, /*tight=*/counted_bytes_ != nullptr)) return binding;
  draws_ = earlier_draws;
  plan.return_binding(std::move(binding));
  return nullptr;
}

std::vector<Slot> Executor::take_step(const Plan& plan, const ir::OperatorNode& node,
                                      const std::vector<Slot>& exports) {
  const size_t input_count = exports.size() - node.captures.size();
  std::vector<Object> inputs;
  for (size_t i = 0; i < input_count; ++i) inputs.push_back(exports[i].contents());

  const auto start = options_.profile ? Profile::Clock::now() : Profile::Clock::time_point();
  const Caller outer = std::exchange(caller_, {&node, std::span(exports).subspan(input_count)});
  std::vector<Object> objects;
  try {
    objects = plan.step(inputs, *this);
  } catch (Error& error) {
    error.locate(to_text(node));
    throw;
  }
  caller_ = outer;
  if (options_.profile) options_.profile->add_step(&plan, plan.step_label, to_text(node), start);

  std::vector<Slot> results;
  for (Object& object : objects) results.push_back({.object = std::move(object)});
  return results;
}

Object Executor::deliver(Object object) {
  switch (object.kind()) {
    case ObjectKind::None: return object;
    case ObjectKind::Map:
      // A map cannot be written to, so it may share its memory, as each of ZipMap's does.
      if (!object.map().keys().buffer->borrowed && !object.map().table->values.buffer->borrowed)
        return object;
      return Dictionary(deliver(to_host(object.map().keys())).tensor(),
                        deliver(to_host(object.map().values())).tensor());
    case ObjectKind::Sequence: {
      std::vector<Object> items;
      items.reserve(object.sequence().size());
      for (const Object& item : object.sequence().items()) items.push_back(deliver(item));
      return Sequence(object.dtype(), std::move(items));
    }
    case ObjectKind::Tensor: break;
  }
  const Tensor& tensor = object.tensor();
  const bool stays = options_.leave_on_target && tensor.dtype != DType::String;
  const Buffer& buffer = *tensor.buffer;
  // A tensor left on the target may be one that the caller fed, as a cache that passes through a decoder.
  const bool is_private = !buffer.borrowed && !buffer.read_only && (stays || tensor.buffer.use_count() == 1);
  const bool has_layout = tensor.is_dense() || (stays && has_spare_room(tensor.buffer));
  if (!is_private || !has_layout || buffer.device != (stays ? device_ : Device())) {
    Tensor fresh = stays ? allocate(tensor.dtype, tensor.shape) : Tensor::empty(tensor.dtype, tensor.shape);
    copy(tensor, fresh);
    return fresh;
  }
  return object;
}

}  // namespace sardonyx::runtime
