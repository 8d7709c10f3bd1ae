#include "ir/finite.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

#include "ir/build.h"
#include "ir/builder.h"
#include "ir/layout.h"

namespace sardonyx::ir {
namespace {

// A weight is a few nodes away from its constants, and anything else is not worth following.
constexpr int kMostNodes = 64;

bool can_be_computed(Value x, int& nodes) {
  const Storage& storage = x.storage();
  if (!is_static(x) || !product(storage.shape).is_static() || x.dtype() == DType::String) return false;
  if (storage.constant || storage.kind == Storage::Kind::Index) return true;
  const Node* node = storage.producer;
  if (!node || !node->primitive->is_pure() || ++nodes > kMostNodes) return false;
  const auto is_its_own = [&](Value output) { return &output.storage() == &storage && is_static(output); };
  bool all =
      std::ranges::all_of(node->outputs, is_its_own) && std::ranges::all_of(node->sizes, &Dim::is_static);
  node->for_each_read([&](Value read) { all = all && can_be_computed(read, nodes); });
  return all;
}

// What the node writes. Nothing is kept in the graph, so that a quantized weight stays quantized.
Tensor compute(Node node) {
  std::deque<Storage> storages;
  std::deque<View> views;
  for (Values* reads : {&node.inputs, &node.operands}) {
    for (Value& read : *reads) {
      if (!read || read.storage().kind != Storage::Kind::Computed) continue;
      Storage& known = storages.emplace_back(read.storage());
      known.kind = Storage::Kind::Constant;
      known.constant = std::make_shared<Constant>(compute(*known.producer));
      read =
          Value(&views.emplace_back(View{&known, read.dtype(), read.shape(), read.strides(), read.offset()}));
    }
  }
  return Builder::current().evaluator()(node).at(0);
}

}  // namespace

bool is_known_finite(Value x) {
  int nodes = 0;
  if (!Builder::current().evaluator() || !can_be_computed(x, nodes)) return false;
  // A sum is finite only if all its terms are. One that overflows merely leaves the question open.
  Axes axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  const Tensor sum = compute(*reduce(Reduction::Sum, x, axes).storage().producer);
  return std::isfinite(load_number(sum.dtype, sum.data).real());
}

bool is_known_within(Value x, double least, double most) {
  const Storage& storage = x.storage();
  if (storage.kind == Storage::Kind::Formula) {
    return std::ranges::all_of(storage.elements, [&](Scalar element) {
      const Scalar size = apply(ScalarOp::Abs, {cast(element, DType::Float64)});
      const auto is_ordered = [](Scalar a, Scalar b) {
        return apply(ScalarOp::LessEqual, {a, b}).pin().bits != 0;
      };
      return is_ordered(Number::of(least), size) ? is_ordered(size, Number::of(most))
                                                 : is_ordered(size, Number::of(0.0));
    });
  }
  int nodes = 0;
  if (!storage.constant && !(storage.producer && Builder::current().evaluator() && can_be_computed(x, nodes)))
    return false;
  const Tensor tensor = storage.constant ? storage.constant->tensor() : compute(*storage.producer);
  const DType dtype = x.dtype();
  for (int64_t i = 0, count = tensor.size(); i < count; ++i) {
    const double size =
        std::abs(dtype == DType::Float32 ? reinterpret_cast<const float*>(tensor.data)[i]
                                         : load_number(dtype, tensor.data + i * size_of(dtype)).real());
    if (!(size >= least && size <= most) && size != 0) return false;
  }
  return true;
}

}  // namespace sardonyx::ir
