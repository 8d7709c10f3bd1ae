// The Scatter kernel. Updates may meet, so they are applied in order, on one thread.
#include <array>
#include <cstring>

#include "core/scalar.h"
#include "ir/primitives.h"
#include "targets/cpu/elementwise/copy.h"
#include "targets/cpu/indexing/indexing.h"
#include "targets/cpu/reduce/reader.h"
#include "targets/cpu/reduce/reduction.h"

namespace sardonyx::cpu {
namespace {

using ir::Reduction;

constexpr int64_t kScatterPiece = 1024;
// From here on, a run of elements under one index is worth a vector loop.
constexpr int64_t kLongRun = 8;

using Update = void (*)(const std::byte* from, int64_t from_stride, std::byte* to, const int64_t* offsets,
                        int64_t count);

template <class T>
void replace(const std::byte* from, int64_t from_stride, std::byte* to, const int64_t* offsets,
             int64_t count) {
  constexpr int64_t kWidth = sizeof(T);
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(to + offsets[i] * kWidth, from + i * from_stride * kWidth, kWidth);
}

template <ScalarOp op, DType D>
void combine(const std::byte* from, int64_t from_stride, std::byte* to, const int64_t* offsets,
             int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (D == DType::Complex64 || D == DType::Complex128) {
      using T = std::conditional_t<D == DType::Complex64, float, double>;
      T* element = reinterpret_cast<T*>(to) + 2 * offsets[i];
      const T* update = reinterpret_cast<const T*>(from) + 2 * i * from_stride;
      const T a = element[0], b = element[1], c = update[0], d = update[1];
      element[0] = op == ScalarOp::Add ? a + c : a * c - b * d;
      element[1] = op == ScalarOp::Add ? b + d : a * d + b * c;
    } else if constexpr (D != DType::Undefined) {
      using Stored = typename Format<D>::Stored;
      Stored& element = reinterpret_cast<Stored*>(to)[offsets[i]];
      const auto update = widen_element<D>(reinterpret_cast<const Stored*>(from)[i * from_stride]);
      element = narrow_element<D>(apply_scalar<op>(widen_element<D>(element), update), {.saturate = false});
    }
  }
}

template <ScalarOp op, int... kCodes>
Update combiner(DType dtype, std::integer_sequence<int, kCodes...>) {
  return std::array{combine<op, static_cast<DType>(kCodes)>...}[static_cast<int>(dtype)];
}

Update find_update(Reduction op, DType dtype) {
  constexpr std::make_integer_sequence<int, kDTypeCount> kCodes;
  switch (op) {
    case Reduction::Sum: return combiner<ScalarOp::Add>(dtype, kCodes);
    case Reduction::Product: return combiner<ScalarOp::Multiply>(dtype, kCodes);
    case Reduction::Max: return combiner<ScalarOp::Maximum>(dtype, kCodes);
    case Reduction::Min: return combiner<ScalarOp::Minimum>(dtype, kCodes);
    default: return with_width(size_of(dtype), []<class T>() -> Update { return replace<T>; });
  }
}

class ScatterKernel final : public Kernel {
 public:
  ScatterKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine),
        op_(node.as<ir::Scatter>()->op),
        dtype_(node.inputs[0].dtype()),
        width_(size_of(dtype_)),
        update_(find_update(op_, dtype_)),
        copy_block_(copy_block_for(width_, machine.isa)),
        combine_(loops<ReduceLoops>(machine.isa).combine(combination_of(op_), compute_type(dtype_))),
        widen_(op_ == Reduction::Replace ? nullptr
                                         : loops<ConvertLoops>(machine.isa).widen[static_cast<int>(dtype_)]),
        narrow_(loops<ConvertLoops>(machine.isa).narrow[static_cast<int>(dtype_)]) {}

 private:
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    return launch.inputs.size() == 3 ? command_for<kOneIndexArrays>(launch)
                                     : command_for<kManyIndexArrays>(launch);
  }

  template <int kArrays>
  std::unique_ptr<runtime::Command> command_for(const Launch& launch) const {
    const Argument &initial = launch.inputs[0], &result = launch.outputs[0];
    const StridedCopy copy(machine_, result.shape, width_, initial.strides.data(), result.strides.data());
    const Indexing indexing(launch.inputs[1], launch.outputs[1], std::span(launch.inputs).subspan(2));
    Nest<kArrays> nest = indexing.nest<kArrays>();
    auto line = nest.take_last();
    typename Nest<kArrays>::Axis run;
    if (line.extent >= kLongRun && indexing.is_constant(line.strides) && line.strides[1] != 0 &&
        (op_ == Reduction::Replace || (is_real(dtype_) && line.strides[0] == 1 && line.strides[1] == 1))) {
      run = line;
      line = nest.take_last();
    } else if (line.extent < kLongRun && line.strides[1] != 0 && nest.rank > 0 &&
               nest.axes[nest.rank - 1].extent > line.extent) {
      // Updates at different places of one of the result's own axes never meet, so it can move outward. In a
      // gradient's overlapping view they may, which changes only the rounding of a sum.
      std::swap(line, nest.axes[nest.rank - 1]);
    }
    return make_command({}, [=, this, &launch](const ScratchMemory&) {
      copy(launch.inputs[0].data, launch.outputs[0].data);
      if (element_count(launch.inputs[1].shape) > 0) scatter(launch, indexing, nest, line, run);
    });
  }

  // A line has an index for each of its runs.
  template <int kArrays, class Axis>
  void scatter(const Launch& launch, const Indexing& indexing, const Nest<kArrays>& nest, const Axis& line,
               const Axis& run) const {
    std::byte* to = launch.outputs[1].data;
    typename Nest<kArrays>::Cursor cursor(nest, 0);
    for (int64_t left = nest.size(); left > 0; --left, cursor.advance()) {
      for (int64_t first = 0; first < line.extent; first += kScatterPiece) {
        const int64_t count = std::min(kScatterPiece, line.extent - first);
        int64_t start[kArrays], offsets[kScatterPiece];
        for (int i = 0; i < std::ssize(launch.inputs); ++i) start[i] = cursor[i] + first * line.strides[i];
        indexing.resolve(start, line.strides, count, offsets);
        const std::byte* from = launch.inputs[1].data + start[0] * width_;
        if (run.extent == 1) {
          update_(from, line.strides[0], to, offsets, count);
          continue;
        }
        for (int64_t i = 0; i < count; ++i) {
          update_run(from + i * line.strides[0] * width_, to + offsets[i] * width_, run.strides, run.extent);
        }
      }
    }
  }

  void update_run(const std::byte* from, std::byte* to, const int64_t* strides, int64_t length) const {
    if (op_ == Reduction::Replace) return copy_block_(from, {0, strides[0]}, to, {0, strides[1]}, 1, length);
    if (!widen_) return combine_.across({from, 0, 1, length}, 1, 0, to, true);
    for (int64_t first = 0; first < length; first += kScatterPiece) {
      const int64_t count = std::min(kScatterPiece, length - first);
      alignas(kAlignment) std::byte updates[kScatterPiece * sizeof(float)],
          totals[kScatterPiece * sizeof(float)];
      widen_(from + first * width_, updates, count, {});
      widen_(to + first * width_, totals, count, {});
      combine_.across({updates, 0, 1, count}, 1, 0, totals, true);
      narrow_(totals, to + first * width_, count, {.saturate = false});
    }
  }

  Reduction op_;
  DType dtype_;
  int width_;
  Update update_;
  CopyBlock copy_block_;
  CombineLoops combine_;
  ConvertLoop widen_;  // null unless narrow elements are combined
  ConvertLoop narrow_;
};

const KernelRegistration scatter_kernel(typeid(ir::Scatter), make_kernel<ScatterKernel>);

}  // namespace
}  // namespace sardonyx::cpu
