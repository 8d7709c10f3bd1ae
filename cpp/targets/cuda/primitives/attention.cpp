// Attention: along the keys for a few queries, else in tiles, which cuDNN computes first if there are many.
#include "ir/fused/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ir/epilogue.h"
#include "targets/cuda/primitives/map.h"
#include "targets/cuda/primitives/reduce.h"

namespace sardonyx::cuda {
namespace {

using Input = ir::Attention::Input;

// So few queries would leave most of a tile idle.
constexpr int64_t kFewQueries = 4;
// Multiplications. Fewer take our tiles some microseconds, and cuDNN first compiles for a second.
constexpr double kWorthFusedAttention = 1 << 26;
// It compiles again for every shape, so lengths that vary between runs are given to it only in these steps.
constexpr int64_t kLibraryLengthStep = 128;

// The tiles of float64 would not fit in shared memory.
bool suits_tiles(const ir::Primitive&, const ir::Values& inputs) {
  return compute_type(inputs[0].dtype()) == DType::Float32;
}

bool is_given(const Argument& argument) { return argument.dtype != DType::Undefined; }

// Whether an instruction's value is rounded to `dtype` before anything but a choice is made of it.
bool is_rounded(const ir::Program& program, int value, DType dtype) {
  const int reader = value < 0 ? -1 : ir::only_reader(program, value);
  if (reader < 0) return false;
  const ir::Instruction& step = program[reader];
  return step.op == ScalarOp::Select ? is_rounded(program, reader, dtype)
                                     : step.op == ScalarOp::Cast && step.dtype == dtype;
}

void add_heads(Part& part, const Argument& given) {
  const Argument tensor = is_given(given) ? given : Argument{DType::Bool, {}, {0, 0, 0, 0}};
  part.argument(tensor.dtype).pointer(tensor.data);
  for (const int64_t stride : tensor.strides) part.word(stride);
}

class AttentionKernel final : public Kernel {
 public:
  explicit AttentionKernel(const ir::Node& node)
      : how_(*node.as<ir::Attention>()),
        epilogue_(epilogue_of(node.program, node.outputs[0].dtype())),
        rounds_(size_of(node.inputs[0].dtype()) == 2 &&
                is_rounded(node.program, ir::find_accumulator(node.program), node.inputs[0].dtype())),
        only_rounds_(rounds_ && node.program.size() == 2),
        has_fixed_lengths_(node.inputs[Input::kQuery].shape()[2].is_static() &&
                           node.inputs[Input::kKey].shape()[2].is_static()),
        scale_(ir::uniform_constant(node.inputs[Input::kScale])) {}

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    const Argument &query = launch.inputs[Input::kQuery], &key = launch.inputs[Input::kKey],
                   &value = launch.inputs[Input::kValue];
    const int64_t heads = query.shape[1], queries = query.shape[2], features = value.shape[3];
    if (queries <= kFewQueries) return enqueue_along_keys(launch, dispatch);

    const std::byte* draft = enqueue_library(launch, dispatch);
    const int slabs = features > kProductTile ? 2 : 1;
    const int64_t query_tiles = divide_up(queries, kProductTile),
                  feature_blocks = divide_up(features, slabs * kProductTile);
    const Walk out = epilogue_walk(launch);
    Part kernel("Attend");
    for (const Argument* tensor : {&query, &key, &value}) add_heads(kernel, *tensor);
    kernel.argument(slabs)
        .field(scoring_part(launch))
        .field(out.bound(epilogue_, dispatch.index_type(), out.lanes(features, kSquare)))
        .pointer(draft)
        .word(draft == launch.outputs[0].data)
        .words({queries, key.shape[2], query.shape[3], features});
    for (const int64_t size : {heads, heads / key.shape[1], query_tiles, feature_blocks}) kernel.extent(size);
    dispatch.launch("attention.cu", kernel, query.shape[0] * heads * query_tiles * feature_blocks);
  }

 private:
  // `keys` or more if it is not causal.
  static int64_t causal_offset(const Launch& launch) {
    const int64_t queries = launch.inputs[Input::kQuery].shape[2], keys = launch.inputs[Input::kKey].shape[2];
    return launch.sizes.empty() ? keys : std::clamp(launch.sizes[0], -queries, keys);
  }

  Part scoring_part(const Launch& launch) const {
    const Argument& sinks = launch.inputs[Input::kSinks];
    Part part("Scoring");
    add_heads(part, launch.inputs[Input::kBias]);
    add_heads(part, launch.inputs[Input::kMask]);
    return part.pointer(launch.inputs[Input::kScale].data)
        .pointer(sinks.data)
        .words({is_given(sinks) ? sinks.strides[0] : 0, std::bit_cast<int64_t>(how_.softcap),
                causal_offset(launch), how_.zero_nan_rows});
  }

  void enqueue_along_keys(const Launch& launch, Dispatch& dispatch) const {
    std::vector<Argument> tensors(launch.inputs.begin(), launch.inputs.begin() + Input::kScale);
    const Shape query = tensors[Input::kQuery].shape, value = tensors[Input::kValue].shape;
    const int64_t rows = query[0] * query[1] * query[2], keys = value[2], features = value[3];
    // The lanes decide the order of the sums, so they follow from the strides, and not from addresses.
    int lanes = kMostFoldedLanes;
    for (const Argument& tensor : tensors) lanes = std::min(lanes, kWidestAccess / size_of(tensor.dtype));
    for (const Argument& tensor : tensors) {
      if (tensor.shape[3] % lanes != 0 || !is_packed({tensor.dtype, tensor.shape, tensor.strides}, lanes))
        lanes = 1;
    }
    for (Argument& tensor : tensors) {
      if (lanes > 1 && !is_packed(tensor, lanes)) tensor = densely(dispatch, tensor);
    }
    const int64_t stretches = std::max<int64_t>(divide_up(keys, kKeysPerBlock), 1);
    const Argument partials =
        dispatch.scratch(DType::Float32, {std::min<int64_t>(rows, kTickets), stretches, features + 2});
    for (int64_t first_row = 0; first_row < rows; first_row += kTickets) {
      Part kernel("AttendAlongKeys");
      for (const Argument& tensor : tensors) add_heads(kernel, tensor);
      kernel.argument(lanes)
          .field(scoring_part(launch))
          .field(epilogue_walk(launch).bound(epilogue_, dispatch.index_type()))
          .pointer(partials.data)
          .pointer(dispatch.tickets())
          .words({first_row, keys, query[3], features});
      for (const int64_t size : {stretches, query[1], query[2], query[1] / value[1]}) kernel.extent(size);
      dispatch.launch("decoding.cu", kernel, std::min<int64_t>(rows - first_row, kTickets) * stretches);
    }
  }

  // cuDNN does not say what it gives for a row without a finite score, so its result is a draft: Attend
  // follows, and computes those tiles again in which it finds a row of zero or NaN.
  std::byte* enqueue_library(const Launch& launch, Dispatch& dispatch) const {
    const Argument &query = launch.inputs[Input::kQuery], &result = launch.outputs[0];
    const Argument &bias = launch.inputs[Input::kBias],
                   &mask = is_given(bias) ? bias : launch.inputs[Input::kMask];
    const int64_t keys = launch.inputs[Input::kKey].shape[2], offset = causal_offset(launch);
    const double work = static_cast<double>(element_count(query.shape) + element_count(result.shape)) *
                        static_cast<double>(keys);
    const auto suits = [&](const Argument& tensor) {
      return tensor.dtype == query.dtype && is_packed(tensor, kWidestAccess / 2) &&
             std::ranges::min(tensor.strides) >= 0;
    };
    if (!rounds_ || !scale_ || work < kWorthFusedAttention || how_.softcap > 0 ||
        is_given(launch.inputs[Input::kSinks]) || (is_given(bias) && is_given(launch.inputs[Input::kMask])) ||
        (offset != 0 && offset < keys - 1) ||
        !std::all_of(launch.inputs.begin(), launch.inputs.begin() + Input::kScale, suits) ||
        (is_given(mask) && size_of(mask.dtype) == 2 && mask.dtype != query.dtype)) {
      return nullptr;
    }
    if (!has_fixed_lengths_ && std::gcd(query.shape[2], keys) % kLibraryLengthStep != 0) {
      dispatch.note_refusal(Library::Dnn,
                            cat("takes lengths that vary only in steps of ", kLibraryLengthStep));
      return nullptr;
    }
    // The span of a mask, and not the count of its scores, since it is mostly broadcast.
    if (std::ranges::any_of(launch.inputs, has_wide_span) || has_wide_span(result)) return nullptr;
    Call call{{.library = Library::Dnn,
               .operation = Operation::Attention,
               .scale_bits = std::bit_cast<int32_t>(static_cast<float>(scale_->real())),
               .is_causal = offset == 0}};
    call.set(Problem::kLeft, query);
    call.set(Problem::kRight, launch.inputs[Input::kKey]);
    call.set(Problem::kValues, launch.inputs[Input::kValue]);
    const bool is_taken = dispatch.attempt([&] {
      const bool is_in_place = only_rounds_ && is_aligned_and_dense(result);
      call.set(Problem::kResult,
               permuted(is_in_place ? result : dispatch.scratch(query.dtype, result.shape), {0, 2, 1, 3}));
      if (is_given(mask)) call.set(Problem::kBias, added_mask(dispatch, mask, query.dtype));
      return dispatch.call(call);
    });
    return is_taken ? call.addresses[Problem::kResult] : nullptr;
  }

  // Dense, and of size 1 along the axes other than the keys' where it does not vary.
  static Argument added_mask(Dispatch& dispatch, Argument mask, DType dtype) {
    for (int axis = 0; axis < 3; ++axis) {
      if (mask.strides[axis] == 0) mask.shape[axis] = 1;
    }
    if (mask.dtype != DType::Bool) {
      const Argument dense = densely(dispatch, mask, size_of(mask.dtype) == 1 ? DType::Float32 : mask.dtype);
      return dense_argument(dense.dtype, dense.shape, dense.data);
    }
    const auto constant = [&](double x) {
      return ir::Instruction{ScalarOp::Constant, dtype, {}, convert(Number::of(x), dtype)};
    };
    Argument added = dispatch.scratch(dtype, mask.shape);
    enqueue_map(dispatch,
                expression_of({{ScalarOp::Load, DType::Bool},
                               constant(0),
                               constant(-INFINITY),
                               {ScalarOp::Select, dtype, {0, 1, 2}}}),
                {mask, added});
    return added;
  }

  const ir::Attention& how_;
  const Expression& epilogue_;
  bool rounds_, only_rounds_;  // to the inputs' 16 bits
  bool has_fixed_lengths_;
  std::optional<Number> scale_;
};

const Registration attention_kernel(typeid(ir::Attention), make_kernel<AttentionKernel>, suits_tiles);

}  // namespace
}  // namespace sardonyx::cuda
