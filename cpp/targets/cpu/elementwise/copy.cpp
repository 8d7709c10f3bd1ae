// The Copy kernel, and copies between host tensors.
#include "targets/cpu/elementwise/copy.h"

#include "core/error.h"
#include "ir/primitives.h"

namespace sardonyx::cpu {
namespace {

// Both sides of a tile fit in L1.
constexpr int64_t kTileBytes = 8 << 10;
// Plain rows are not read twice, so their tiles only need to be small enough to share out.
constexpr int64_t kCopyGrainBytes = 64 << 10;

class CopyKernel final : public Kernel {
 public:
  CopyKernel(const ir::Node&, const Machine& machine) : Kernel(machine) {}

 private:
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    std::vector<StridedCopy> copies;
    copies.reserve(launch.inputs.size());
    for (size_t i = 0; i < launch.inputs.size(); ++i) {
      const Argument& to = launch.outputs[i];
      copies.emplace_back(machine_, to.shape, size_of(to.dtype), launch.inputs[i].strides.data(),
                          to.strides.data());
    }
    return make_command({}, [&launch, copies = std::move(copies)](const ScratchMemory&) {
      for (size_t i = 0; i < copies.size(); ++i) copies[i](launch.inputs[i].data, launch.outputs[i].data);
    });
  }
};

const KernelRegistration copy_kernel(typeid(ir::Copy), make_kernel<CopyKernel>);

}  // namespace

StridedCopy::StridedCopy(const Machine& machine, std::span<const int64_t> shape, int width,
                         const int64_t* from_strides, const int64_t* to_strides)
    : pool_(machine.pool.get()), width_(width), copy_block_(copy_block_for(width, machine.isa)) {
  if (std::ranges::count(shape, 0) > 0) return;
  Nest<2> nest;
  nest.push_in_memory_order(static_cast<int>(shape.size()), [&](int i) {
    return Nest<2>::Axis{shape[i], {to_strides[i], from_strides[i]}};
  });
  const bool plain_rows = nest.rank > 0 && nest.unit_axis(1) == nest.rank - 1;
  tiling_.emplace(nest, (plain_rows ? kCopyGrainBytes : kTileBytes) >> shift_of(width));
}

void StridedCopy::operator()(const void* from, void* to) const {
  if (!tiling_) return;
  const BlockStrides to_block{tiling_->rows.strides[0], tiling_->columns.strides[0]};
  const BlockStrides from_block{tiling_->rows.strides[1], tiling_->columns.strides[1]};
  tiling_->run(*pool_, kCopyGrainBytes >> shift_of(width_),
               [&](const int64_t* offsets, int64_t rows, int64_t columns) {
                 copy_block_(static_cast<const std::byte*>(from) + offsets[1] * width_, from_block,
                             static_cast<std::byte*>(to) + offsets[0] * width_, to_block, rows, columns);
               });
}

void copy_tensor(const Tensor& from, const Tensor& to, const Machine& machine) {
  ensure(from.dtype == to.dtype && from.shape == to.shape, "cannot copy ", from, " to ", to);
  StridedCopy(machine, to.shape, size_of(to.dtype), from.strides.data(), to.strides.data())(from.data,
                                                                                            to.data);
}

}  // namespace sardonyx::cpu
