#include "targets/cuda/primitives/library_epilogue.h"

#include <algorithm>

#include "ir/epilogue.h"
#include "ir/layout.h"
#include "ir/primitives.h"
#include "targets/cuda/primitives/constants.h"
#include "targets/cuda/primitives/map.h"

namespace sardonyx::cuda {
namespace {

// Whether every use of an instruction is a cast to `dtype`.
bool is_only_rounded(const ir::Program& program, int value, DType dtype) {
  return value + 1 < std::ssize(program) && std::ranges::all_of(program, [&](const ir::Instruction& step) {
           const bool reads_it =
               std::count(step.arguments.begin(), step.arguments.begin() + arity(step.op), value) > 0;
           return !reads_it || (step.op == ScalarOp::Cast && step.dtype == dtype);
         });
}

bool is_widening(const ir::Program& program, const ir::Instruction& step) {
  const DType from = program[step.arguments[0]].dtype;
  return step.op == ScalarOp::Cast && step.dtype == DType::Float32 && is_float(from) && size_of(from) == 2;
}

bool is_along_last_axis(ir::Value operand) {
  for (int axis = 0; axis + 1 < operand.rank(); ++axis) {
    if (!ir::is_broadcast(operand, axis)) return false;
  }
  return true;
}

// Whether all of a float32 vector's elements are numbers of the narrow dtype.
bool was_widened(ir::Value bias, DType narrow) {
  if (bias.dtype() != DType::Float32) return false;
  if (const auto view = ConstantView::of(bias, 1)) {
    const Tensor vector = view->on_host();
    for (int64_t i = 0; i < vector.shape[0]; ++i) {
      const Number element = load_number(vector.dtype, vector.data + i * vector.strides[0] * sizeof(float));
      if (convert(element, narrow).real() != element.real()) return false;
    }
    return true;
  }
  const ir::Node* map = bias.storage().producer;
  return map && map->as<ir::Map>() && is_widening(map->program, map->program.back()) &&
         map->program[map->program.back().arguments[0]].dtype == narrow;
}

// The program after `value`, which it loads from one more operand.
ir::Program reading_back(const ir::Program& source, int value, int operand, DType stored) {
  ir::Program program{{ScalarOp::Load, stored, {operand}}};
  if (source[value].dtype != stored) program.push_back({ScalarOp::Cast, source[value].dtype, {0}});
  const int loaded = static_cast<int>(program.size()) - 1;
  std::vector<int> moved;
  for (ir::Instruction step : ir::program_after(source, value)) {
    if (step.op == ScalarOp::Accumulator) {
      moved.push_back(loaded);
      continue;
    }
    for (int i = 0; i < arity(step.op); ++i) step.arguments[i] = moved[step.arguments[i]];
    moved.push_back(static_cast<int>(program.size()));
    program.push_back(step);
  }
  return program;
}

}  // namespace

LibraryEpilogue::LibraryEpilogue(const ir::Node& node, DType factors)
    : node_(node),
      factors_(factors),
      program_(node.program.empty() ? ir::Program{{ScalarOp::Accumulator, node.outputs[0].dtype()}}
                                    : node.program) {
  Cut cut;
  int value = ir::find_accumulator(program_);
  ensure(value >= 0, "an epilogue has no accumulator of its own");
  do {
    add_cut(cut, value);
  } while (size_of(factors) > 1 && take_step(cut, value));
  has_narrow_bias_ = cuts_.back().bias >= 0 && size_of(factors) == 2 &&
                     was_widened(node.operands[cuts_.back().bias], factors);
}

void LibraryEpilogue::add_cut(Cut cut, int value) {
  const bool rounds = size_of(factors_) == 2 && is_only_rounded(program_, value, factors_);
  cut.dtype = rounds ? factors_ : program_[value].dtype;
  if (std::ssize(program_) > value + (rounds ? 2 : 1))
    cut.rest =
        &expression_of(reading_back(program_, value, static_cast<int>(node_.operands.size()), cut.dtype));
  cuts_.push_back(cut);
}

// An operator's own rounding may be left out on the way, but not a Cast that the model asks for.
bool LibraryEpilogue::take_step(Cut& cut, int& value) const {
  int from = value, reader = ir::only_reader(program_, from);
  while (reader >= 0 && ((program_[reader].is_own_rounding && program_[reader].dtype == factors_) ||
                         is_widening(program_, program_[reader]))) {
    from = reader;
    reader = ir::only_reader(program_, from);
  }
  if (reader < 0 || cut.activation != Activation::None) return false;
  const ir::Instruction& step = program_[reader];
  value = reader;
  if (step.op == ScalarOp::Gelu) {
    cut.activation = Activation::Gelu;
    return true;
  }
  if (step.op != ScalarOp::Add && step.op != ScalarOp::Maximum) return false;
  const ir::Instruction& other = ir::other_argument(program_, step, from);
  if (step.op == ScalarOp::Maximum) {
    cut.activation = Activation::Relu;
    return other.op == ScalarOp::Constant && other.constant.real() == 0;
  }
  const ir::Instruction& load = is_widening(program_, other) ? program_[other.arguments[0]] : other;
  if (load.op != ScalarOp::Load) return false;
  int& taken =
      cut.bias < 0 && is_along_last_axis(node_.operands[load.arguments[0]]) ? cut.bias : cut.residual;
  return std::exchange(taken, load.arguments[0]) < 0;
}

void LibraryEpilogue::upload(Stream& stream) {
  const auto view = has_narrow_bias_ ? ConstantView::of(node_.operands[cuts_.back().bias], 1) : std::nullopt;
  if (!view) return;
  narrow_bias_ = view->upload(stream, to_text(factors_), [&](const Tensor& wide) {
    Tensor narrow = Tensor::empty(factors_, wide.shape);
    for (int64_t i = 0; i < wide.shape[0]; ++i) {
      const Number element = load_number(wide.dtype, wide.data + i * wide.strides[0] * sizeof(float));
      store_number(convert(element, factors_), narrow.data + i * size_of(factors_));
    }
    return narrow;
  });
}

Argument LibraryEpilogue::bias_for(const Launch& launch, Dispatch& dispatch, const Cut& cut) const {
  const Argument& operand = launch.operands[cut.bias];
  const Argument bias = permuted(operand, {static_cast<int>(operand.shape.size()) - 1});
  const bool narrows = has_narrow_bias_ && cut.dtype == factors_;
  if (narrows && narrow_bias_) return held_argument(dispatch, *narrow_bias_, factors_, bias.shape);
  return densely(dispatch, bias,
                 narrows || size_of(bias.dtype) < size_of(cut.dtype) ? cut.dtype : bias.dtype);
}

bool LibraryEpilogue::enqueue_cut(const Launch& launch, Dispatch& dispatch, const Cut& cut,
                                  const std::function<bool(const Argument&)>& calls) const {
  const Argument& result = launch.outputs[0];
  return dispatch.attempt([&] {
    if (!cut.rest && is_aligned_and_dense(result)) return calls(result);
    const Argument stored = dispatch.scratch(cut.dtype, result.shape);
    if (!calls(stored)) return false;
    std::vector<Argument> tensors = cut.rest ? launch.operands : std::vector<Argument>();
    tensors.insert(tensors.end(), {stored, result});
    enqueue_map(dispatch, cut.rest ? *cut.rest : moving(cut.dtype), std::move(tensors));
    return true;
  });
}

bool LibraryEpilogue::enqueue_bare(const Launch& launch, Dispatch& dispatch,
                                   const std::function<bool(const Argument&)>& calls) const {
  return enqueue_cut(launch, dispatch, cuts_[0], calls);
}

bool LibraryEpilogue::enqueue(const Launch& launch, Dispatch& dispatch, const Call& bare,
                              const Shape& shape) const {
  const bool is_product = bare.problem.operation == Operation::Product;
  const bool has_tensor_cores = size_of(factors_) == 2 || bare.problem.in_tf32;
  const auto suits = [&](const Cut& cut) {
    // cuDNN has kernels ready for a convolution with a bias. Without one, or for GELU, it takes a second to
    // compile one for each shape.
    if (!is_product && (cut.activation == Activation::Gelu || (cut.bias < 0 && &cut != &cuts_.front())))
      return false;
    // cuBLASLt's GELU is the approximation by tanh, and cuDNN's products all use tensor cores.
    if (cut.activation == Activation::Gelu && !has_tensor_cores) return false;
    if (cut.residual < 0) return true;
    const Argument& residual = launch.operands[cut.residual];
    return residual.dtype == cut.dtype && is_aligned_and_dense(residual);
  };
  return std::any_of(cuts_.rbegin(), cuts_.rend(), [&](const Cut& cut) {
    return suits(cut) && enqueue_cut(launch, dispatch, cut, [&](const Argument& stored) {
             Call call = bare;
             call.problem.activation = cut.activation;
             if (cut.activation == Activation::Gelu) call.problem.library = Library::Dnn;
             call.set(Problem::kResult, dense_argument(stored.dtype, shape, stored.data));
             if (cut.residual >= 0)
               call.set(Problem::kResidual,
                        dense_argument(stored.dtype, shape, launch.operands[cut.residual].data));
             if (cut.bias >= 0) {
               const Argument bias = bias_for(launch, dispatch, cut);
               if (call.problem.library == Library::Blas && bias.dtype != stored.dtype) return false;
               call.set(Problem::kBias, bias);
             }
             return dispatch.call(call);
           });
  });
}

}  // namespace sardonyx::cuda
