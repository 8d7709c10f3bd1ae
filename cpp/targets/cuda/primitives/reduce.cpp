#include "targets/cuda/primitives/reduce.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "ir/primitives.h"

namespace sardonyx::cuda {
namespace {

using ir::Reduction;

// A few for each multiprocessor of a large GPU. It is a constant so that every GPU gives the same bits.
constexpr int64_t kEnoughBlocks = 1024;
// A stretch must be long enough to pay for its partial result.
constexpr int64_t kLeastSteps = 8;
// Longer chains of additions lose too much precision.
constexpr int64_t kMostSteps = 1024;
constexpr int kPacksPerThread = 4;
// Columns are read by at least this many neighbouring threads: 128 bytes, when they have full lanes.
constexpr int kLeastColumnSlots = 8;

// The lowest or highest value of a dtype, in its compute type.
Number limit_of(DType dtype, bool highest) {
  const DType computed = compute_type(dtype);
  if (is_float(dtype)) {
    const bool has_infinity =
        std::isinf(convert(Number::of(double{INFINITY}), dtype, {.saturate = false}).real());
    const double magnitude = has_infinity ? INFINITY : info(dtype).largest;
    return convert(Number::of(highest ? magnitude : -magnitude), computed);
  }
  const int bits = dtype == DType::Bool ? 1 : info(dtype).bits - is_signed_integer(dtype);
  const auto largest = static_cast<int64_t>(~uint64_t{0} >> (64 - bits));
  return {computed, highest ? largest : is_signed_integer(dtype) ? ~largest : 0};
}

Part totals(const Part& out, const Rows& rows, const Fold& fold, const std::byte* partials) {
  return Part("Totals").fields_of(out).fields_of(rows.part()).word(fold.identity).pointer(partials);
}

std::byte* enqueue_first_pass(Dispatch& dispatch, std::string_view name, const Fold& fold, const Part& in,
                              const Part& out, const Rows& rows) {
  std::byte* partials =
      rows.stretches > 1 ? dispatch.scratch(rows.count * rows.stretches * fold.state_bytes) : nullptr;
  Part kernel(name);
  kernel.argument(fold.type).field(in).argument(out.type()).fields_of(totals(out, rows, fold, partials));
  dispatch.launch("reduce.cu", kernel, rows.blocks());
  return partials;
}

// The stride along the last of some axes that is longer than 1, or 0.
int64_t inner_stride(const Argument& tensor, int first, int end) {
  while (end > first && tensor.shape[end - 1] == 1) --end;
  return end > first ? std::abs(tensor.strides[end - 1]) : 0;
}

// Whether neighbouring threads should take neighbouring rows. A tensor that varies both ways decides.
bool is_dense_across_rows(const std::vector<Argument>& tensors, int kept) {
  return std::any_of(tensors.begin(), tensors.end(), [&](const Argument& tensor) {
    return inner_stride(tensor, 0, kept) == 1 &&
           inner_stride(tensor, kept, static_cast<int>(tensor.shape.size())) > 1;
  });
}

class ReduceKernel final : public Kernel {
 public:
  explicit ReduceKernel(const ir::Node& node)
      : reduce_(*node.as<ir::Reduce>()),
        fold_(reduce_.op, node.inputs[0].dtype(), reduce_.last_of_ties),
        epilogue_(epilogue_of(node.program, node.outputs[0].dtype())) {}

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    enqueue_reduce(dispatch, fold_, widening(launch.inputs[0].dtype), launch.inputs, reduce_.axes,
                   epilogue_walk(launch).bound(epilogue_, dispatch.index_type()));
  }

 private:
  const ir::Reduce& reduce_;
  Fold fold_;
  const Expression& epilogue_;
};

const Registration reduce_kernel(typeid(ir::Reduce), make_kernel<ReduceKernel>);

}  // namespace

Fold::Fold(Reduction op, DType dtype, bool last_of_ties) {
  const DType computed = compute_type(dtype);
  const auto use = [&](std::string_view name, Number start, std::string_view options = "") {
    type = cat(name, "<", stored_type(computed), options, ">");
    identity = bits_of(convert(start, computed));
    state_bytes = options.empty() ? size_of(computed) : 2 * sizeof(Word);
  };
  switch (op) {
    case Reduction::Sum: use("Sum", Number::of(0.0)); break;
    case Reduction::Mean: use("Mean", Number::of(0.0)); break;
    case Reduction::Product: use("Product", Number::of(1.0)); break;
    case Reduction::Max: use("Max", limit_of(dtype, false)); break;
    case Reduction::Min: use("Min", limit_of(dtype, true)); break;
    case Reduction::LogSumExp: use("LogSumExp", Number::of(-double{INFINITY})); break;
    default: use("Extreme", Number(), cat(", ", op == Reduction::ArgMax, ", ", last_of_ties));
  }
}

Rows Rows::whole(int64_t count, int64_t length, int lanes, int packs) {
  // A whole warp is the least that reads a long row well.
  const int64_t in_row = divide_up(length, lanes);
  const int64_t threads =
      std::clamp<int64_t>(divide_up(in_row, packs), std::min<int64_t>(in_row, kWarpSize), kThreads);
  return {count, length, ceil_log2(threads), length};
}

Rows Rows::stretched(int64_t count, int64_t length, int lanes, int packs) {
  Rows rows = whole(count, length, lanes, packs);
  rows.cut(int64_t{lanes} << rows.group_shift);
  return rows;
}

void Rows::cut(int64_t step) {
  if (count == 0 || length == 0) return;
  stretch = step * std::clamp(divide_up(divide_up(length, step), divide_up(kEnoughBlocks, blocks())),
                              kLeastSteps, kMostSteps);
  stretches = divide_up(length, stretch);
}

void enqueue_reduce(Dispatch& dispatch, const Fold& fold, const Expression& terms,
                    std::vector<Argument> tensors, int axes, const Part& out) {
  const Shape shape = tensors[0].shape;
  const int rank = static_cast<int>(shape.size()), kept = rank - axes;
  const int64_t count = element_count(std::span(shape).first(kept)),
                length = element_count(std::span(shape).last(axes));
  const bool by_columns = count >= kLeastColumnSlots && is_dense_across_rows(tensors, kept);
  if (by_columns) {
    std::vector<int> order = axes_between(0, rank);
    std::rotate(order.begin(), order.begin() + kept, order.end());
    for (Argument& tensor : tensors) tensor = permuted(tensor, order);
  }
  const Walk walk(std::move(tensors));
  const int lanes = walk.lanes(by_columns ? count : length, kMostFoldedLanes);
  Rows rows{count, length, 0, length};
  if (by_columns) {
    rows.rows_per_group = lanes;
    const int64_t wanted =
        std::min(divide_up(length, kPacksPerThread), divide_up(kEnoughBlocks * kThreads, count / lanes));
    rows.group_shift = ceil_log2(std::min<int64_t>(wanted, kThreads / kLeastColumnSlots));
    rows.cut(1 << rows.group_shift);
  } else {
    rows = Rows::stretched(count, length, lanes, kPacksPerThread);
  }
  const Part in = walk.bound(terms, dispatch.index_type(), lanes);
  if (const std::byte* partials =
          enqueue_first_pass(dispatch, by_columns ? "ReduceColumns" : "ReduceRows", fold, in, out, rows)) {
    Part merge("MergeStretches");
    merge.argument(fold.type).argument(out.type()).fields_of(totals(out, rows, fold, partials));
    dispatch.launch("reduce.cu", merge, divide_up(count, kWarps));
  }
}

std::byte* enqueue_stretch_totals(Dispatch& dispatch, const Fold& fold, DType dtype, const Part& in,
                                  const Rows& rows) {
  if (rows.stretches == 1) return nullptr;
  const Part unused =
      Walk({dense_argument(dtype, {}, nullptr)}).bound(epilogue_of({}, dtype), dispatch.index_type());
  return enqueue_first_pass(dispatch, "ReduceRows", fold, in, unused, rows);
}

}  // namespace sardonyx::cuda
