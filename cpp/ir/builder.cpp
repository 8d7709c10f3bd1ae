#include "ir/builder.h"

#include <utility>

#include "ir/build.h"
#include "ir/layout.h"

namespace sardonyx::ir {
namespace {

thread_local Builder* current_builder = nullptr;

}  // namespace

Builder::Builder(Graph& graph, Options options)
    : graph_(graph), options_(std::move(options)), outer_(std::exchange(current_builder, this)) {}

Builder::~Builder() { current_builder = outer_; }

Builder& Builder::current() {
  ensure(current_builder != nullptr, "no graph is being built");
  return *current_builder;
}

bool Builder::accepts(const Primitive& primitive, const Values& inputs) const {
  return options_.accepts && options_.accepts(primitive, inputs);
}

Value Builder::result(DType dtype, Dims shape) {
  return graph_.add_storage({.kind = Storage::Kind::Computed, .dtype = dtype, .shape = std::move(shape)});
}

Value Builder::emit(Node node) {
  for (Value& input : node.inputs) {
    if (input) input = in_memory(input);
  }
  node.for_each_read(
      [](Value value) { require(value.kind() == ObjectKind::Tensor, "expected a tensor, got ", value); });
  if (node.origins.empty()) node.origins = origins;
  return graph_.append(std::move(node)).outputs.at(0);
}

Value Builder::emit(std::shared_ptr<const Primitive> primitive, Values inputs, DType dtype, Dims shape,
                    Dims sizes) {
  return emit({.primitive = std::move(primitive),
               .inputs = std::move(inputs),
               .outputs = {result(dtype, std::move(shape))},
               .sizes = std::move(sizes)});
}

}  // namespace sardonyx::ir
