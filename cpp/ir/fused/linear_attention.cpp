#include "ir/fused/linear_attention.h"

#include "ir/build.h"
#include "ir/builder.h"

namespace sardonyx::ir {
namespace {

// x[B, heads, ...] with each head repeated so that there are `count`.
Value repeat_heads(Value x, Dim count) {
  const Value apart = unsqueeze(x, 2);
  Dims shape = apart.shape();
  shape[2] = count / x.dim(1);
  return flatten(broadcast_to(apart, shape), 1, 2);
}

// Gives [B, T, heads, V], and the states as the primitive does.
std::array<Value, 3> unroll(const LinearAttentionInputs& inputs, Dim output_heads, bool keep_states) {
  const Dim heads = inputs.state.dim(1);
  const Value queries = unflatten(repeat_heads(inputs.query, output_heads), 1, {heads, output_heads / heads});
  const Value keys = repeat_heads(inputs.key, heads);
  Value state = inputs.state;
  Values outputs, states;
  for (int64_t time = 0; time < keys.dim(2).pin(); ++time) {
    const auto row = [&](Value x) { return slice(x, 2, time, 1); };
    if (inputs.retention) state = state * swap_axes(row(inputs.retention), 2, 3);
    Value written = row(inputs.value);
    if (inputs.rate) written = (written - matmul(row(keys), state)) * unsqueeze(row(inputs.rate), 3);
    state = state + swap_axes(row(keys), 2, 3) * written;
    outputs.push_back(flatten(matmul(select(queries, 3, time), state), 1, 2));
    states.push_back(state);
  }
  return {stack(outputs, 1), state, keep_states ? stack(states, 1) : Value()};
}

}  // namespace

std::array<Value, 3> linear_attention(LinearAttentionInputs inputs, bool keep_states) {
  const DType dtype = compute_type(inputs.query.dtype());
  for (Value* value :
       {&inputs.query, &inputs.key, &inputs.value, &inputs.state, &inputs.retention, &inputs.rate}) {
    if (*value) *value = cast(*value, dtype);
  }
  const Dims& state = inputs.state.shape();
  const Dim length = inputs.query.dim(2);
  if (inputs.retention)
    inputs.retention = broadcast_to(inputs.retention, {state[0], state[1], length, state[2]});
  if (inputs.rate) inputs.rate = broadcast_to(inputs.rate, {state[0], state[1], length});
  const Dims output = {state[0], length, max(inputs.query.dim(1), state[1]), state[3]};
  const Dims trajectory = {state[0], length, state[1], state[2], state[3]};

  const Values operands = {inputs.query, inputs.key,       inputs.value,
                           inputs.state, inputs.retention, inputs.rate};
  auto primitive = std::make_shared<LinearAttention>();
  primitive->keep_states = keep_states;
  Builder& builder = Builder::current();
  std::array<Value, 3> results;
  if (builder.accepts(*primitive, operands)) {
    results = {builder.result(dtype, output), builder.result(dtype, state),
               keep_states ? builder.result(dtype, trajectory) : Value()};
    builder.emit({.primitive = std::move(primitive),
                  .inputs = operands,
                  .outputs = {results.begin(), results.end() - !keep_states}});
  } else if (length == 0 || inputs.state.size() == 0) {
    results = {full(output, 0, dtype), inputs.state, keep_states ? full(trajectory, 0, dtype) : Value()};
  } else {
    results = unroll(inputs, output[2], keep_states);
  }
  results[0] = swap_axes(results[0], 1, 2);
  return results;
}

}  // namespace sardonyx::ir
