// Scalar functions of broadcast tensors: one Map each, until the fusion pass joins them.
#include <algorithm>

#include "ir/builder.h"
#include "ir/layout.h"
#include "ir/primitives.h"

namespace sardonyx::ir {
namespace {

// The function as formulas; absent unless every argument is known.
Value map_on_host(const Instruction& function, const Values& arguments) {
  std::vector<std::vector<Scalar>> columns;
  for (const Value argument : arguments) {
    auto elements = known_elements(argument);
    if (!elements || !is_real(function.dtype)) return {};
    columns.push_back(std::move(*elements));
  }
  std::vector<Scalar> results;
  for (size_t i = 0; i < columns[0].size(); ++i) {
    std::vector<Scalar> row;
    for (const auto& column : columns) row.push_back(column[i]);
    results.push_back(function.op == ScalarOp::Cast ? cast(row[0], function.dtype, function.mode)
                                                    : ir::apply(function.op, row));
  }
  return from_scalars(function.dtype, hints(arguments[0].shape()), std::move(results));
}

Value map_on_target(Instruction function, const Values& arguments) {
  const Axes order = memory_order(arguments);
  Node node{.primitive = std::make_shared<Map>()};
  for (const Value argument : arguments) {
    function.arguments[node.program.size()] = static_cast<int>(node.program.size());
    if (const auto number = uniform_constant(argument)) {
      node.program.push_back({.op = ScalarOp::Constant, .dtype = argument.dtype(), .constant = *number});
    } else {
      node.program.push_back({ScalarOp::Load, argument.dtype(), {static_cast<int>(node.operands.size())}});
      node.operands.push_back(transpose(argument, order));
    }
  }
  node.program.push_back(function);
  Builder& builder = Builder::current();
  node.outputs = {builder.result(function.dtype, transpose(arguments[0], order).shape())};
  return transpose(builder.emit(std::move(node)), inverse(order));
}

Value map_values(const Instruction& function, Values arguments) {
  Dims shape;
  for (const Value argument : arguments) shape = broadcast_shapes(shape, argument.shape());
  for (Value& argument : arguments) argument = broadcast_to(argument, shape);

  // Along an axis on which no argument varies, one position is computed and the result is broadcast.
  Dims computed = shape;
  for (int axis = 0; axis < static_cast<int>(shape.size()); ++axis) {
    const auto is_constant = [&](Value argument) { return is_broadcast(argument, axis); };
    if (!shape[axis].is(1) && std::all_of(arguments.begin(), arguments.end(), is_constant) &&
        product(shape) != 0) {
      computed[axis] = 1;
    }
  }
  for (Value& argument : arguments)
    argument = strided(argument, computed, argument.strides(), argument.offset());

  const Value known = map_on_host(function, arguments);
  return broadcast_to(known ? known : map_on_target(function, arguments), shape);
}

// Programs hold real numbers only, so complex ones are chosen as pairs.
Value select_complex(Value condition, Value a, Value b) {
  Graph& graph = Builder::current().graph();
  const Value pairs = copy(where(unsqueeze(condition, -1), components(a), components(b)));
  const Dims shape(pairs.shape().begin(), pairs.shape().end() - 1);
  return graph.add_view({&pairs.storage(), a.dtype(), shape, row_major_strides(shape), 0});
}

Value as_value(const Term& term, DType dtype) {
  if (term.value()) return term.value();
  if (!is_real(dtype)) return scalar(term.number().pin().real(), dtype);
  return scalar(cast(term.number(), dtype, {.saturate = false}));
}

bool is_always(Value x, double number) {
  const auto known = uniform_constant(x);
  return known && known->real() == number;
}

}  // namespace

Value map(ScalarOp op, std::initializer_list<Term> arguments) {
  ensure(std::cmp_equal(arguments.size(), arity(op)) && op != ScalarOp::Cast, "bad call of ", name_of(op));
  const Term* const first = arguments.begin() + (op == ScalarOp::Select ? 1 : 0);
  const Term* const leader =
      std::find_if(first, arguments.end(), [](const Term& term) { return term.value(); });
  const DType dtype = leader == arguments.end() ? first->number().dtype() : leader->value().dtype();

  Values values;
  for (const Term& term : arguments) {
    const DType expected = &term < first ? DType::Bool : dtype;
    values.push_back(as_value(term, expected));
    require(values.back().dtype() == expected, name_of(op), " expected ", expected, ", got ", values.back());
  }
  if (op == ScalarOp::Select && is_complex(dtype)) return select_complex(values[0], values[1], values[2]);
  require(is_defined_on(op, dtype), name_of(op), " is not defined on ", dtype);

  const auto unchanged = [&](Value x) {
    for (const Value other : values) x = broadcast_to(x, broadcast_shapes(x.shape(), other.shape()));
    return x;
  };
  if (op == ScalarOp::Select && uniform_constant(values[0]))
    return unchanged(values[is_always(values[0], 1) ? 1 : 2]);
  if ((op == ScalarOp::Multiply || op == ScalarOp::Divide) && is_always(values[1], 1))
    return unchanged(values[0]);

  const bool compares = op == ScalarOp::Equal || op == ScalarOp::Less || op == ScalarOp::LessEqual;
  return map_values({op, compares ? DType::Bool : dtype}, std::move(values));
}

Value cast(Value x, DType dtype, CastMode mode) {
  if (x.dtype() == dtype) return x;
  require(is_real(x.dtype()) && is_real(dtype), "cannot cast ", x, " to ", dtype);
  const Node* source = x.storage().producer;
  const std::vector<std::string>& origins = Builder::current().origins;
  const bool is_own = x.dtype() == DType::Float32 && is_float(dtype) && size_of(dtype) == 2 && source &&
                      !origins.empty() && !source->origins.empty() && source->origins[0] == origins[0];
  return map_values({.op = ScalarOp::Cast, .dtype = dtype, .mode = mode, .is_own_rounding = is_own}, {x});
}

Value widen(Value x) { return is_real(x.dtype()) ? cast(x, compute_type(x.dtype())) : x; }

Value operator+(Term a, Term b) { return map(ScalarOp::Add, {a, b}); }
Value operator-(Term a, Term b) { return map(ScalarOp::Subtract, {a, b}); }
Value operator*(Term a, Term b) { return map(ScalarOp::Multiply, {a, b}); }
Value operator/(Term a, Term b) { return map(ScalarOp::Divide, {a, b}); }
Value operator&(Value a, Term b) { return map(ScalarOp::And, {a, b}); }
Value operator|(Value a, Term b) { return map(ScalarOp::Or, {a, b}); }
Value operator-(Value x) { return map(ScalarOp::Negate, {x}); }
Value operator~(Value x) { return map(ScalarOp::Not, {x}); }
Value minimum(Term a, Term b) { return map(ScalarOp::Minimum, {a, b}); }
Value maximum(Term a, Term b) { return map(ScalarOp::Maximum, {a, b}); }
Value clamp(Value x, Term low, Term high) { return minimum(maximum(x, low), high); }
Value power(Term a, Term b) { return map(ScalarOp::Power, {a, b}); }
Value modulo(Term a, Term b) { return map(ScalarOp::Modulo, {a, b}); }
Value equal(Term a, Term b) { return map(ScalarOp::Equal, {a, b}); }
Value less(Term a, Term b) { return map(ScalarOp::Less, {a, b}); }
Value less_equal(Term a, Term b) { return map(ScalarOp::LessEqual, {a, b}); }
Value greater(Term a, Term b) { return less(b, a); }
Value greater_equal(Term a, Term b) { return less_equal(b, a); }
Value where(Value condition, Term a, Term b) { return map(ScalarOp::Select, {condition, a, b}); }
Value is_nan(Value x) { return ~equal(x, x); }
Value abs(Value x) { return map(ScalarOp::Abs, {x}); }
Value floor(Value x) { return map(ScalarOp::Floor, {x}); }
Value ceil(Value x) { return map(ScalarOp::Ceil, {x}); }
Value round(Value x) { return map(ScalarOp::Round, {x}); }
Value sqrt(Value x) { return map(ScalarOp::Sqrt, {x}); }
Value exp(Value x) { return map(ScalarOp::Exp, {x}); }
Value log(Value x) { return map(ScalarOp::Log, {x}); }
Value tanh(Value x) { return map(ScalarOp::Tanh, {x}); }
Value sigmoid(Value x) { return map(ScalarOp::Sigmoid, {x}); }

}  // namespace sardonyx::ir
