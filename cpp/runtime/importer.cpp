#include "runtime/importer.h"

#include <algorithm>
#include <atomic>

#include "ir/formula.h"
#include "ir/layout.h"

namespace sardonyx::runtime {
namespace {

// A few integers are most likely a size, a position or a counter. As formulas, the arithmetic on them
// needs no kernel, and reading its result does not end the plan.
constexpr int64_t kLargestEagerList = 8;

bool joins_formulas(const Slot& slot, ir::Value value) {
  if (!value.size().is_static() || value.size().hint() > ir::kMaxKnownElements) return false;
  const bool is_index_type = value.dtype() == DType::Int64 || value.dtype() == DType::Int32;
  return slot.is_formula || (is_index_type && value.rank() <= 1 && value.size().hint() <= kLargestEagerList &&
                             slot.object.tensor().device().is_host());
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
  if (import.kind != ObjectKind::Tensor || !joins_formulas(slot, value)) return value;
  return ir::from_scalars(value.dtype(), ir::hints(value.shape()), read(value));
}

std::vector<ir::Scalar> Importer::read(ir::Value view) {
  const int import = view.storage().input;
  const Tensor tensor = run_.to_host(frame_.at(plan_.imports[import].source).object.tensor());
  std::vector<ir::Scalar> elements;
  for (const int64_t position : ir::element_offsets(view)) {
    auto found = elements_.find({import, position});
    if (found == elements_.end()) {
      const Number value = load_number(tensor.dtype, tensor.data + position * size_of(tensor.dtype));
      found = elements_
                  .emplace(std::pair(import, position),
                           new_symbol({Symbol::Kind::Element, import, position}, value))
                  .first;
    }
    elements.push_back(found->second);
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
