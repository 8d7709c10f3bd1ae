#include "runtime/binding.h"

#include <algorithm>
#include <utility>

#include "core/poison.h"
#include "ir/formula.h"

namespace sardonyx::runtime {
namespace {

// Between neighbours in the arena, so that the sanitizer sees one kernel run from one into the next.
constexpr int64_t kRedZone = kPoisons ? kAlignment : 0;

void evaluate_dims(const ir::Dims& dims, std::span<const Number> values, Shape& result) {
  result.resize(dims.size());
  for (size_t i = 0; i < dims.size(); ++i) result[i] = ir::value_of(dims[i], values);
}

int64_t bytes_of(const ir::Storage& storage, std::span<const Number> values, Shape& scratch) {
  evaluate_dims(storage.shape, values, scratch);
  return element_count(scratch) * size_of(storage.dtype);
}

// Lowerings and guards keep every view inside its storage. This check makes a slip an error, not an overrun.
void check_bounds(const Argument& argument, int64_t storage_bytes) {
  if (element_count(argument.shape) == 0 || argument.is_index) return;
  __int128 lowest = argument.first;
  __int128 highest = argument.first;
  for (size_t axis = 0; axis < argument.shape.size(); ++axis) {
    const __int128 reach = static_cast<__int128>(argument.shape[axis] - 1) * argument.strides[axis];
    (reach < 0 ? lowest : highest) += reach;
  }
  ensure(lowest >= 0 && (highest + 1) * size_of(argument.dtype) <= storage_bytes, "a view of shape ",
         argument.shape, " leaves its storage");
}

// Fills in all but the addresses, and calls visit(argument, storage) with the view's offset in `first`.
template <class Visit>
void fill_launch(const ir::Node& node, std::span<const Number> values, Launch& launch, Visit visit) {
  const auto fill = [&](const ir::Values& views, std::vector<Argument>& arguments) {
    arguments.resize(views.size());
    for (size_t i = 0; i < views.size(); ++i) {
      if (!views[i]) continue;
      Argument& argument = arguments[i];
      argument.dtype = views[i].dtype();
      evaluate_dims(views[i].shape(), values, argument.shape);
      evaluate_dims(views[i].strides(), values, argument.strides);
      argument.is_index = views[i].storage().kind == ir::Storage::Kind::Index;
      argument.first = element_count(argument.shape) == 0 ? 0 : ir::value_of(views[i].offset(), values);
      visit(argument, views[i].storage());
    }
  };
  try {
    fill(node.inputs, launch.inputs);
    fill(node.outputs, launch.outputs);
    fill(node.operands, launch.operands);
  } catch (Error& error) {
    if (!node.origins.empty()) error.locate(node.origins[0]);
    throw;
  }
  evaluate_dims(node.sizes, values, launch.sizes);
}

std::unique_ptr<Command> prepare(const Plan& plan, size_t index, const Launch& launch) {
  try {
    return plan.kernels[index] ? plan.kernels[index]->prepare(launch) : nullptr;
  } catch (Error& error) {
    if (const auto& origins = plan.graph.nodes()[index]->origins; !origins.empty()) error.locate(origins[0]);
    throw;
  }
}

void note_formulas(std::span<const ir::Dim> dims, std::vector<int>& ids) {
  for (const ir::Dim dim : dims) {
    if (!dim.is_static() && std::find(ids.begin(), ids.end(), dim.formula()->id) == ids.end())
      ids.push_back(dim.formula()->id);
  }
}

void find_dependences(const Plan& plan, Binding& binding) {
  binding.place_formulas.assign(plan.places.size(), {});
  for (size_t i = 0; i < plan.places.size(); ++i)
    note_formulas(plan.places[i].storage->shape, binding.place_formulas[i]);
  binding.launch_formulas.assign(plan.graph.nodes().size(), {});
  for (size_t i = 0; i < plan.graph.nodes().size(); ++i) {
    const ir::Node& node = *plan.graph.nodes()[i];
    std::vector<int>& ids = binding.launch_formulas[i];
    note_formulas(node.sizes, ids);
    for (const ir::Values* views : {&node.inputs, &node.outputs, &node.operands}) {
      for (const ir::Value view : *views) {
        if (!view) continue;
        const ir::Dim offset = view.offset();
        note_formulas({&offset, 1}, ids);
        note_formulas(view.shape(), ids);
        note_formulas(view.strides(), ids);
        note_formulas(view.storage().shape, ids);
      }
    }
  }
}

// During a resize, `next_values` holds the old values.
bool has_changed(const Binding& binding, const std::vector<int>& formulas) {
  return std::any_of(formulas.begin(), formulas.end(),
                     [&](int id) { return binding.values[id].bits != binding.next_values[id].bits; });
}

void lay_out(const Plan& plan, Binding& binding, bool afresh, bool tight) {
  binding.bytes.resize(plan.places.size());
  binding.offsets.resize(plan.places.size());
  std::vector<passes::Block>& blocks = binding.blocks;
  if (afresh) blocks = plan.blocks;
  bool moves = afresh;
  int64_t formula_bytes = 0;
  Shape scratch;
  for (size_t i = 0; i < plan.places.size(); ++i) {
    const Place& place = plan.places[i];
    if (afresh || has_changed(binding, binding.place_formulas[i]))
      binding.bytes[i] = bytes_of(*place.storage, binding.values, scratch);
    if (place.kind == Place::Kind::Arena)
      moves |= blocks[place.block].resize(binding.bytes[i] + kRedZone, tight);
    if (place.kind != Place::Kind::Formula) continue;
    constexpr int64_t kFormulaAlignment = 16;  // the widest load on a GPU
    binding.offsets[i] = formula_bytes;
    formula_bytes += (binding.bytes[i] + kFormulaAlignment - 1) / kFormulaAlignment * kFormulaAlignment;
  }
  if (moves) binding.scratch_offset = passes::plan_memory(blocks);
  if (!binding.formulas.buffer) binding.formulas = Tensor::empty(DType::UInt8, {formula_bytes});
  binding.formulas_on_target = {};

  for (size_t i = 0; i < plan.places.size(); ++i) {
    const Place& place = plan.places[i];
    if (place.kind == Place::Kind::Arena) binding.offsets[i] = blocks[place.block].offset;
    if (place.kind != Place::Kind::Formula) continue;
    std::byte* element = binding.formulas.data + binding.offsets[i];
    for (const ir::Scalar scalar : place.storage->elements) {
      store_number(ir::value_of(scalar, binding.values), element);
      element += size_of(scalar.dtype());
    }
  }
}

void reserve_scratch(Binding& binding, bool tight) {
  constexpr size_t kLargestCachedSlab = 2 << 20;
  binding.slab_pitch = 0;
  for (const std::unique_ptr<Command>& command : binding.commands) {
    const size_t slab = command && !tight ? command->scratch_size().slab : 0;
    if (slab <= kLargestCachedSlab) binding.slab_pitch = std::max(binding.slab_pitch, slab);
  }
  size_t bytes = 0;
  for (const std::unique_ptr<Command>& command : binding.commands) {
    if (command) bytes = std::max(bytes, command->scratch_size().bytes(binding.slab_pitch));
  }
  binding.arena_bytes = binding.scratch_offset + static_cast<int64_t>(bytes);
}

}  // namespace

bool Binding::resize(const Plan& plan, bool tight) {
  if (is_complete && next_symbols == symbols) return true;
  if (!plan.graph.formulas().evaluate(next_symbols, next_values)) return false;
  const bool afresh = !std::exchange(is_complete, false);
  if (!afresh && place_formulas.empty()) find_dependences(plan, *this);
  symbols = next_symbols;
  values.swap(next_values);
  lay_out(plan, *this, afresh, tight);

  if (afresh) patches.clear();
  first_patch.resize(plan.graph.nodes().size());
  launches.resize(plan.graph.nodes().size());
  is_empty.resize(launches.size());
  commands.resize(launches.size());
  for (size_t i = 0; i < launches.size(); ++i) {
    if (!afresh && !has_changed(*this, launch_formulas[i])) continue;
    if (afresh) first_patch[i] = patches.size();
    size_t patch = first_patch[i];
    fill_launch(*plan.graph.nodes()[i], values, launches[i],
                [&](Argument& argument, const ir::Storage& storage) {
                  const int place = plan.place_of[storage.id];
                  check_bounds(argument, bytes[place]);
                  if (argument.is_index) return;
                  if (afresh) patches.emplace_back();
                  patches[patch++] = {&argument, place, argument.first * size_of(argument.dtype)};
                });
    is_empty[i] = std::all_of(launches[i].outputs.begin(), launches[i].outputs.end(),
                              [](const Argument& output) { return element_count(output.shape) == 0; });
    commands[i] = is_empty[i] ? nullptr : prepare(plan, i, launches[i]);
  }
  reserve_scratch(*this, tight);
  export_shapes.resize(plan.graph.outputs().size());
  for (size_t i = 0; i < export_shapes.size(); ++i)
    evaluate_dims(plan.graph.outputs()[i].shape(), values, export_shapes[i]);
  addresses.resize(plan.places.size());
  held.resize(plan.places.size());
  is_complete = true;
  return true;
}

Launch static_launch(const ir::Node& node, const std::function<std::byte*(const ir::Storage&)>& address) {
  Launch launch;
  fill_launch(node, {}, launch, [&](Argument& argument, const ir::Storage& storage) {
    if (argument.is_index) return;
    check_bounds(argument, element_count(ir::hints(storage.shape)) * size_of(storage.dtype));
    argument.data = address(storage) + argument.first * size_of(argument.dtype);
  });
  return launch;
}

}  // namespace sardonyx::runtime
