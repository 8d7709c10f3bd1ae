#include "runtime/importer.h"

#include <algorithm>
#include <atomic>

#include "ir/formula.h"
#include "ir/layout.h"
#include "ir/primitives.h"

namespace sardonyx::runtime {
namespace {

// A few integers are most likely a size, a position or a counter. As formulas, the arithmetic on them
// needs no kernel, and reading its result does not end the plan.
constexpr int64_t kLargestEagerList = 8;

bool has_at_most(ir::Value value, int64_t elements) {
  return value.size().is_static() && value.size().hint() <= elements;
}

bool is_eager_list(const Slot& slot, ir::Value value) {
  return (value.dtype() == DType::Int64 || value.dtype() == DType::Int32) && value.rank() <= 1 &&
         has_at_most(value, kLargestEagerList) && slot.object.tensor().device().is_host();
}

constexpr int kMostDerivedNodes = 16;

// The input whose rows it sums, or null. A sum of int32 casts is the cast of the sum, since both wrap.
const ir::Storage* summed_input(const ir::Node& node) {
  const ir::Reduce* reduce = node.as<ir::Reduce>();
  if (!reduce || reduce->op != ir::Reduction::Sum || reduce->axes != 1) return nullptr;
  ir::Value terms = node.inputs[0];
  const ir::Dim length = terms.dim(-1);
  const auto is_plain = [](ir::Value x) { return ir::is_whole(x) && x.dtype() == x.storage().dtype; };
  if (const ir::Node* map = terms.storage().producer;
      map && is_plain(terms) && terms.dtype() == DType::Int32 && map->as<ir::Map>() &&
      map->program.size() == 2 && map->program[1].op == ScalarOp::Cast && map->operands.size() == 1 &&
      map->operands[0].dtype() == DType::Int64) {
    terms = map->operands[0];
  }
  const ir::Storage& input = terms.storage();
  const bool fits = input.kind == ir::Storage::Kind::Input && is_plain(terms) && is_integer(input.dtype) &&
                    !input.shape.empty() && same(length, input.shape.back());
  return fits ? &input : nullptr;
}

// It records no guard.
bool follows_from_row_sums(ir::Value view, int& budget) {
  const ir::Storage& storage = view.storage();
  if (--budget < 0 || view.dtype() != storage.dtype || view.size().hint() > ir::kMaxKnownElements)
    return false;
  if (storage.kind != ir::Storage::Kind::Computed) {
    const auto is_static = [](ir::Dim dim) { return dim.is_static(); };
    return ir::known_elements(ir::unbroadcast(view)) && std::ranges::all_of(view.strides(), is_static);
  }
  const ir::Node& node = *storage.producer;
  if (!ir::is_whole(node.outputs[0])) return false;
  return summed_input(node) ||
         (node.as<ir::Map>() && std::ranges::all_of(node.operands, [&](ir::Value operand) {
            return follows_from_row_sums(operand, budget);
          }));
}

}  // namespace

ir::Scalar Importer::new_symbol(Symbol symbol, Number value) {
  plan_.symbols.push_back(symbol);
  return plan_.graph.formulas().symbol(value, /*nonnegative=*/symbol.kind == Symbol::Kind::Extent);
}

ir::Dim Importer::extent(int import, int axis, int64_t value, int64_t tag) {
  if (tag == kFixedAxis) return value;
  if (const auto shared = extents_.find({tag, value}); shared != extents_.end()) return shared->second;
  const ir::Dim dim = new_symbol({Symbol::Kind::Extent, import, axis}, Number::of(value)).dim();
  if (tag != kFreeAxis) {
    extents_.emplace(std::pair(tag, value), dim);
    tags_.emplace(dim.formula(), tag);
  }
  return dim;
}

ir::Value Importer::import(Source source) {
  const Slot& slot = frame_.at(source);
  const int index = static_cast<int>(plan_.imports.size());
  Import& import =
      plan_.imports.emplace_back(Import{source, slot.object.kind(), slot.object.dtype(), {}, slot.constant});
  if (const ConstantView* view = slot.constant.get()) {
    return plan_.graph.add_view({&ir::constant(view->source).storage(), view->dtype, ir::to_dims(view->shape),
                                 ir::to_dims(view->strides), view->offset});
  }
  if (import.kind == ObjectKind::Tensor) {
    const Shape& shape = slot.object.tensor().shape;
    const bool is_tagged = slot.tags && slot.tags->size() == shape.size();
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      import.shape.push_back(extent(index, axis, shape[axis], is_tagged ? (*slot.tags)[axis] : kFreeAxis));
    }
  }
  const ir::Value value = plan_.graph.add_storage({.kind = ir::Storage::Kind::Input,
                                                   .dtype = import.dtype,
                                                   .shape = import.shape,
                                                   .object = import.kind,
                                                   .input = index});
  if (import.kind != ObjectKind::Tensor) return value;
  if (!is_eager_list(slot, value)) {
    import.is_formula = slot.is_formula;
    if (!slot.is_formula || !has_at_most(value, ir::kMaxKnownElements)) return value;
  }
  return ir::from_scalars(value.dtype(), ir::hints(value.shape()), read(value));
}

std::vector<ir::Scalar> Importer::symbols_in(int import, Symbol::Kind kind,
                                             const std::vector<int64_t>& positions) {
  const Tensor tensor = run_.to_host(frame_.at(plan_.imports[import].source).object.tensor());
  std::vector<ir::Scalar> scalars;
  for (const int64_t position : positions) {
    const Symbol symbol{kind, import, position};
    auto found = elements_.find({import, kind, position});
    if (found == elements_.end())
      found =
          elements_.emplace(std::tuple(import, kind, position), new_symbol(symbol, symbol.value_in(tensor)))
              .first;
    scalars.push_back(found->second);
  }
  return scalars;
}

std::vector<ir::Scalar> Importer::read(ir::Value view) {
  return symbols_in(view.storage().input, Symbol::Kind::Element, ir::element_offsets(view));
}

std::optional<std::vector<ir::Scalar>> Importer::derive(ir::Value view) {
  int budget = kMostDerivedNodes;
  if (!follows_from_row_sums(view, budget)) return {};
  return derived(view);
}

std::vector<ir::Scalar> Importer::derived(ir::Value view) {
  if (auto known = ir::known_elements(
          ir::strided(view, ir::to_dims(ir::pin(view.shape())), view.strides(), view.offset())))
    return std::move(*known);
  const std::vector<int64_t> offsets = ir::element_offsets(view);
  const ir::Node& node = *view.storage().producer;
  if (const ir::Storage* input = summed_input(node)) {
    std::vector<ir::Scalar> sums = symbols_in(input->input, Symbol::Kind::RowSum, offsets);
    for (ir::Scalar& sum : sums) sum = ir::cast(sum, view.dtype());
    return sums;
  }
  std::vector<std::vector<ir::Scalar>> operands;
  for (const ir::Value operand : node.operands) operands.push_back(derived(operand));
  std::vector<ir::Scalar> elements;
  for (const int64_t offset : offsets) {
    std::vector<ir::Scalar> values;
    for (const ir::Instruction& step : node.program) {
      std::vector<ir::Scalar> arguments;
      for (int i = 0; i < arity(step.op); ++i) arguments.push_back(values[step.arguments[i]]);
      values.push_back(step.op == ScalarOp::Load       ? operands[step.arguments[0]].at(offset)
                       : step.op == ScalarOp::Constant ? step.constant
                       : step.op == ScalarOp::Cast     ? ir::cast(arguments[0], step.dtype, step.mode)
                                                       : ir::apply(step.op, arguments));
    }
    elements.push_back(values.back());
  }
  return elements;
}

ir::Value Importer::entropy() {
  // Each caller gets a symbol of its own, so that two random nodes never draw the same numbers.
  return ir::scalar(new_symbol({Symbol::Kind::Entropy}, {DType::UInt64}));
}

void Importer::add_export(ir::Value value, int slot) {
  const bool is_constant = value.storage().kind == ir::Storage::Kind::Constant && ir::is_static(value);
  if (value.kind() == ObjectKind::Tensor && !is_constant && !ir::is_whole(value)) {
    auto elements = ir::known_elements(value);
    value = elements ? ir::from_scalars(value.dtype(), ir::hints(value.shape()), std::move(*elements))
                     : ir::copy(value);
  }
  // A constant in a shape that varies is no longer one.
  if (value.storage().constant && !ir::is_static(value)) value = ir::copy(value);
  plan_.graph.add_output(value);
  plan_.exports.push_back({slot});
}

int64_t Importer::tag_of(ir::Dim extent) {
  // Above the tags that a model's dimension names take.
  static std::atomic<int64_t> next_tag = int64_t{1} << 32;
  if (extent.is_static()) return kFixedAxis;
  const auto [entry, is_new] = tags_.try_emplace(extent.formula());
  if (is_new) entry->second = next_tag++;
  return entry->second;
}

void Importer::finish_exports() {
  for (size_t i = 0; i < plan_.exports.size(); ++i) {
    const ir::Value value = plan_.graph.outputs()[i];
    if (value.storage().constant && ir::is_static(value)) {
      plan_.exports[i].constant = std::make_shared<ConstantView>(
          ConstantView{value.storage().constant, value.dtype(), ir::hints(value.shape()),
                       ir::hints(value.strides()), value.offset().hint()});
      continue;
    }
    // Folding made it constant, but this view of it has sizes that vary.
    if (value.storage().constant) plan_.graph.redirect({nullptr, static_cast<int>(i)}, ir::copy(value));
    auto tags = std::make_shared<AxisTags>();
    for (const ir::Dim extent : value.shape()) tags->push_back(tag_of(extent));
    plan_.exports[i].tags = std::move(tags);
  }
}

}  // namespace sardonyx::runtime
