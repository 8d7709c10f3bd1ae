// Gradient, by reverse-mode differentiation of the primitives that its part of the graph lowers to. No
// operator needs a rule of its own.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "ir/builder.h"
#include "ir/layout.h"
#include "ir/primitives.h"
#include "ops/derivatives.h"
#include "ops/node.h"

namespace sardonyx::ops {
namespace {

Axes last_axes(int count) {
  Axes axes(count);
  std::iota(axes.begin(), axes.end(), -count);
  return axes;
}

// `view`, moved from its own storage to a dense tensor of the same size.
Value rebased(Value view, Value dense) {
  return strided(dense, view.shape(), view.strides(), dense.offset() + view.offset());
}

// What Conv or Pool reads of its channels-last input: [N, positions..., C, kernel...].
Value patches(const ir::Node& node, const Dims& kernel, const Shape& strides, const Shape& dilations,
              double fill) {
  Value x = node.inputs[0];
  const Value y = node.outputs[0];
  const int spatial = x.rank() - 2;
  Dims before(x.rank(), 0), after(x.rank(), 0);
  for (int i = 0; i < spatial; ++i) {
    before[i + 1] = node.sizes[i];
    after[i + 1] =
        (y.dim(i + 1) - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1 - x.dim(i + 1) - before[i + 1];
  }
  x = pad(x, before, after, fill);
  for (int i = 0; i < spatial; ++i) {
    x = move_axis(windows(x, i + 1, y.dim(i + 1), kernel[i], strides[i], dilations[i]), i + 2, -1);
  }
  return x;
}

Value conv_as_matmul(const ir::Node& node, const Conv& conv) {
  const Value weights = move_axis(node.inputs[1], -1, 1), y = node.outputs[0];
  const Dims kernel(weights.shape().begin() + 2, weights.shape().end());
  const Dim rows = product(std::span(y.shape()).first(y.rank() - 1)),
            depth = weights.dim(1) * product(kernel);
  const Value columns =
      reshape(patches(node, kernel, conv.strides, conv.dilations, 0), {rows, conv.groups, depth});
  const Value filters = reshape(weights, {conv.groups, weights.dim(0) / conv.groups, depth});
  return reshape(swap_axes(matmul(swap_axes(columns, 0, 1), swap_axes(filters, 1, 2)), 0, 1), y.shape());
}

Value pool_as_reduce(const ir::Node& node, const Pool& pool) {
  const double fill = pool.op == Reduction::Max ? -HUGE_VAL : 0;
  const Value read = patches(node, to_dims(pool.kernel), pool.strides, pool.dilations, fill);
  return reduce(pool.op, read, last_axes(static_cast<int>(pool.kernel.size())));
}

// Gradients are kept per storage, flat and in compute_type, so views of any kind need only one rule.
class Tape {
 public:
  void watch(Value x) { sums_[&x.storage()]; }

  // Passes the gradient of `y` back through the nodes from `first` on.
  void backpropagate(size_t first, Value y, Value gradient) {
    const auto& all = Builder::current().graph().nodes();
    const std::vector<const ir::Node*> nodes(all.begin() + first, all.end());
    for (const ir::Node* node : nodes) {
      bool depends = false;
      node->for_each_read([&](Value x) { depends = depends || is_watched(x); });
      if (depends && is_float(node->outputs[0].dtype())) watch(node->outputs[0]);
    }
    add(y, gradient);
    for (size_t i = nodes.size(); i-- > 0;) {
      const Value output = nodes[i]->outputs[0];
      if (is_watched(output) && sums_[&output.storage()]) pass_back(*nodes[i]);
    }
  }

  Value gradient_of(Value x) {
    Value& sum = sums_[&x.storage()];
    sum = contiguous(sum_or_zeros(x));
    return rebased(x, sum);
  }

 private:
  bool is_watched(Value x) const { return x.dtype() == x.storage().dtype && sums_.contains(&x.storage()); }

  Value sum_or_zeros(Value x) {
    const Value sum = sums_[&x.storage()];
    return sum ? sum : full({product(x.storage().shape)}, 0, compute_type(x.dtype()));
  }

  void add(Value x, Value gradient) {
    if (!gradient || !is_watched(x)) return;
    Axes repeated, order(x.rank());
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (is_broadcast(x, axis) && !x.dim(axis).is(1)) repeated.push_back(axis);
    }
    gradient = cast(reduce(Reduction::Sum, broadcast_to(gradient, x.shape()), repeated, true),
                    compute_type(x.dtype()));
    if (x.size() == 0) return;
    x = unbroadcast(x);
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(),
              [&](int a, int b) { return x.strides()[a].hint() > x.strides()[b].hint(); });
    const Dim size = product(x.storage().shape);
    Value& sum = sums_[&x.storage()];
    if (is_whole(transpose(x, order))) {
      const Value flat = reshape(transpose(gradient, order), {size});
      sum = sum ? sum + flat : flat;
    } else {
      sum = scatter(sum_or_zeros(x), std::identity(), {rebased(x, arange(size))}, gradient, Reduction::Sum);
    }
  }

  // For y = gather(data, indices).
  void add_at(Value data, const Values& indices, Value gradient) {
    if (!is_watched(data)) return;
    const auto address = [&](Value sum) { return rebased(data, sum); };
    sums_[&data.storage()] = scatter(sum_or_zeros(data), address, indices, gradient, Reduction::Sum);
  }

  void pass_back(const ir::Node& node) {
    const Values& x = node.inputs;
    const Value gradient = gradient_of(node.outputs[0]);
    const size_t next = Builder::current().graph().nodes().size();
    const auto* scan = node.as<Prefix>();
    const auto* scattering = node.as<Scatter>();
    if (node.as<Map>()) {
      pass_back_map(node, gradient);
    } else if (node.as<Copy>()) {
      for (size_t i = 0; i < x.size(); ++i) add(x[i], gradient_of(node.outputs[i]));
    } else if (const auto* reduction = node.as<Reduce>()) {
      add(x[0], reduce_gradient(*reduction, widen(x[0]), node.outputs[0], gradient));
    } else if (scan && scan->op == Reduction::Sum) {
      add(x[0], flip(prefix(Reduction::Sum, flip(gradient, -1), -1, scan->exclusive), -1));
    } else if (node.as<Gather>()) {
      add_at(x[0], {x.begin() + 1, x.end()}, gradient);
    } else if (scattering && scattering->op <= Reduction::Sum) {
      const Values indices(x.begin() + 2, x.end());
      const auto address = [&](Value whole) { return rebased(node.outputs[1], whole); };
      add(x[1], gather(address(gradient), indices));
      const Value zero = scalar(0, gradient.dtype());
      add(x[0], scattering->op == Reduction::Sum ? gradient : scatter(gradient, address, indices, zero));
    } else if (node.as<TopK>()) {
      add_at(unsqueeze(x[0], -2), {node.outputs[1]}, gradient);
    } else if (node.as<MatMul>()) {
      add(x[0], matmul(gradient, swap_axes(x[1], -1, -2)));
      add(x[1], matmul(swap_axes(x[0], -1, -2), gradient));
    } else if (const auto* conv = node.as<Conv>()) {
      backpropagate(next, conv_as_matmul(node, *conv), gradient);
    } else if (const auto* pool = node.as<Pool>()) {
      backpropagate(next, pool_as_reduce(node, *pool), gradient);
    } else {
      fail(ErrorKind::Unsupported, "cannot differentiate ", node.primitive->name(), " ",
           node.primitive->attributes(), ", which comes from ", node.origins);
    }
  }

  // Before fusion, a program is one function of loads and constants, or a lone load.
  void pass_back_map(const ir::Node& node, Value gradient) {
    const Instruction& function = node.program.back();
    if (function.op == ScalarOp::Load) return add(node.operands[0], gradient);
    Values arguments, widened;
    for (int i = 0; i < arity(function.op); ++i) {
      const Instruction& leaf = node.program[function.arguments[i]];
      arguments.push_back(leaf.op == ScalarOp::Load ? node.operands[leaf.arguments[0]]
                                                    : scalar(leaf.constant));
      widened.push_back(is_float(leaf.dtype) ? cast(arguments[i], gradient.dtype()) : arguments[i]);
    }
    const Values gradients = chain_rule(function.op, widened, widen(node.outputs[0]), gradient);
    for (size_t i = 0; i < gradients.size(); ++i) add(arguments[i], gradients[i]);
  }

  static Value reduce_gradient(const Reduce& reduction, Value x, Value y, Value gradient) {
    const Value rows = flatten(x, x.rank() - reduction.axes, -1);
    Value spread = unsqueeze(gradient, -1);
    if (reduction.op == Reduction::Mean) {
      spread = spread / rows.dim(-1);
    } else if (reduction.op == Reduction::Product) {
      const auto before = [](Value factors) {
        return prefix(Reduction::Product, factors, -1, /*exclusive=*/true);
      };
      spread = spread * before(rows) * flip(before(flip(rows, -1)), -1);
    } else if (reduction.op != Reduction::Sum) {
      // Equal extremes share it.
      const Value chosen = equal(rows, unsqueeze(y, -1)) | is_nan(rows);
      spread = where(chosen, spread / reduce(Reduction::Sum, cast(chosen, y.dtype()), {-1}, true), 0);
    }
    return reshape(broadcast_to(spread, rows.shape()), x.shape());
  }

  // The storages that depend on a watched value; absent until something has flowed back to one.
  std::unordered_map<const Storage*, Value> sums_;
};

// The reader cuts out `body`, which takes xs and zs and gives y. A y with several elements stands for their
// sum.
Results gradient(Node& node) {
  const size_t count = node.texts("xs").size(), given = node.inputs().size();
  require(count + node.texts("zs").size() == given, "expected an input for each of xs and zs, got ", given);
  Builder& outer = Builder::current();
  // One that accepts no fused primitive, so that their decompositions are differentiated.
  Builder builder(outer.graph(), {.follow_layout = outer.follows_layout()});
  builder.origins = outer.origins;

  Tape tape;
  Values arguments = node.inputs();
  for (size_t i = 0; i < count; ++i) {
    require(is_float(node.input(i).dtype()), "xs must be floats, got ", node.input(i));
    // A storage of its own keeps it apart from other uses of the same tensor, and from being folded.
    arguments[i] = copy(node.input(i));
    tape.watch(arguments[i]);
  }
  const size_t first = builder.graph().nodes().size();
  const Value y = node.call(node.graph("body"), arguments).at(0);
  require(y.kind() == ObjectKind::Tensor && is_float(y.dtype()), "y, '", node.text("y"),
          "', must be a float, got ", y);
  const auto is_y = [&](Value argument) { return argument && &argument.storage() == &y.storage(); };
  if (y.storage().kind == Storage::Kind::Input && std::none_of(arguments.begin(), arguments.end(), is_y)) {
    fail(ErrorKind::Unsupported,
         "cannot differentiate loops, sequences, or shapes and branches that depend on data");
  }
  tape.backpropagate(first, y, scalar(1, compute_type(y.dtype())));
  Values gradients;
  for (size_t i = 0; i < count; ++i)
    gradients.push_back(cast(tape.gradient_of(arguments[i]), arguments[i].dtype()));
  return gradients;
}

const Family kGradientFamily("ai.onnx.preview.training", {{"Gradient", gradient}});

}  // namespace
}  // namespace sardonyx::ops
