// The Copy kernel, and copies between host tensors.
#include "targets/cpu/copy.h"

#include <cstdlib>

#include "core/error.h"
#include "ir/primitives.h"
#include "targets/cpu/tiling.h"

namespace sardonyx::cpu {
namespace {

// Both sides of a tile fit in L1.
constexpr int64_t kTileBytes = 8 << 10;
// Plain rows are not read twice, so their tiles only need to be small enough to share out.
constexpr int64_t kGrainBytes = 64 << 10;

class CopyKernel final : public Kernel {
 public:
  CopyKernel(const ir::Node&, const Machine&) {}

 private:
  void execute(const Launch& launch, Stream& stream) const override {
    for (size_t i = 0; i < launch.inputs.size(); ++i) {
      const Argument& from = launch.inputs[i];
      const Argument& to = launch.outputs[i];
      copy_strided(stream.machine(), to.shape, size_of(to.dtype), from.data, from.strides.data(), to.data,
                   to.strides.data());
    }
  }
};

const KernelRegistration registration(typeid(ir::Copy), make_kernel<CopyKernel>);

}  // namespace

void copy_strided(const Machine& machine, std::span<const int64_t> shape, int width, const std::byte* from,
                  const int64_t* from_strides, std::byte* to, const int64_t* to_strides) {
  // In the order of the destination's memory.
  int order[kMaxRank];
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 0) return;
    int place = axis;
    for (; place > 0 && std::abs(to_strides[order[place - 1]]) < std::abs(to_strides[axis]); --place) {
      order[place] = order[place - 1];
    }
    order[place] = axis;
  }
  Nest<2> nest;
  for (int i = 0; i < std::ssize(shape); ++i) {
    nest.push({shape[order[i]], {to_strides[order[i]], from_strides[order[i]]}});
  }

  const int shift = shift_of(width);
  const CopyBlock copy_block = copy_block_for(width, machine.isa);
  const bool plain_rows = nest.rank > 0 && nest.unit_axis(1) == nest.rank - 1;
  const Tiling<2> tiling(nest, (plain_rows ? kGrainBytes : kTileBytes) >> shift);
  const BlockStrides to_block{tiling.rows.strides[0], tiling.columns.strides[0]};
  const BlockStrides from_block{tiling.rows.strides[1], tiling.columns.strides[1]};
  tiling.run(*machine.pool, kGrainBytes >> shift, [&](const int64_t* offsets, int64_t rows, int64_t columns) {
    copy_block(from + offsets[1] * width, from_block, to + offsets[0] * width, to_block, rows, columns);
  });
}

void copy_tensor(const Tensor& from, const Tensor& to, const Machine& machine) {
  ensure(from.dtype == to.dtype && from.shape == to.shape, "cannot copy ", from, " to ", to);
  copy_strided(machine, to.shape, size_of(to.dtype), from.data, from.strides.data(), to.data,
               to.strides.data());
}

void Stream::copy(const Tensor& from, const Tensor& to) { copy_tensor(from, to, machine_); }

}  // namespace sardonyx::cpu
