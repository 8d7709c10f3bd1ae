// The Gather kernel.
#include <cstring>

#include "ir/primitives.h"
#include "targets/cpu/indexing.h"
#include "targets/cpu/reader.h"
#include "targets/cpu/tiling.h"

namespace sardonyx::cpu {
namespace {

constexpr int64_t kTile = 2048;
constexpr int64_t kGrain = 8 << 10;
// Up to here, a run of elements under one index is quicker to move singly than by a call.
constexpr int64_t kShortRun = 4;

template <class T>
void pick(const std::byte* from, const int64_t* offsets, std::byte* to, int64_t to_stride, int64_t count) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride * sizeof(T), from + offsets[i] * static_cast<int64_t>(sizeof(T)),
                sizeof(T));
  }
}

class GatherKernel final : public Kernel {
 public:
  GatherKernel(const ir::Node& node, const Machine& machine)
      : width_(size_of(node.inputs[0].dtype())),
        copy_block_(copy_block_for(width_, machine.isa)),
        pick_(with_width(width_, []<class T>() { return pick<T>; })) {}

 private:
  void execute(const Launch& launch, Stream& stream) const override {
    if (launch.inputs.size() == 2) return gather<kOneIndexArrays>(launch, stream);
    gather<kManyIndexArrays>(launch, stream);
  }

  template <int kArrays>
  void gather(const Launch& launch, Stream& stream) const {
    const Indexing indexing(launch.outputs[0], launch.inputs[0], std::span(launch.inputs).subspan(1));
    Nest<kArrays> nest;
    indexing.fill(nest);
    const Tiling tiling(nest, kTile);
    const int64_t* down = tiling.rows.strides;
    const int64_t* along = tiling.columns.strides;
    const bool moves_runs = indexing.is_constant(along);
    const std::byte* data = launch.inputs[0].data;

    tiling.run(stream.pool(), kGrain, [&](const int64_t* start, int64_t rows, int64_t columns) {
      int64_t offsets[kTile];
      std::byte* to = launch.outputs[0].data + start[0] * width_;
      if (moves_runs && columns > kShortRun) {
        indexing.resolve(start, down, rows, offsets);
        for (int64_t row = 0; row < rows; ++row) {
          copy_block_(data + offsets[row] * width_, {0, along[1]}, to + row * down[0] * width_, {0, along[0]},
                      1, columns);
        }
        return;
      }
      // Lines of single elements, the long way through the tile.
      const bool turned = columns <= kShortRun && rows > columns;
      const int64_t* line = turned ? down : along;
      const int64_t* next = turned ? along : down;
      if (turned) std::swap(rows, columns);
      const bool shares_offsets = indexing.is_constant(next);
      int64_t position[kArrays];
      for (int64_t row = 0; row < rows; ++row) {
        if (row == 0 || !shares_offsets) {
          for (size_t i = 0; i <= launch.inputs.size(); ++i) position[i] = start[i] + row * next[i];
          indexing.resolve(position, line, columns, offsets);
        }
        pick_(data + (shares_offsets ? row * next[1] * width_ : 0), offsets, to + row * next[0] * width_,
              line[0], columns);
      }
    });
  }

  int width_;
  CopyBlock copy_block_;
  void (*pick_)(const std::byte*, const int64_t*, std::byte*, int64_t, int64_t);
};

const KernelRegistration registration(typeid(ir::Gather), make_kernel<GatherKernel>);

}  // namespace
}  // namespace sardonyx::cpu
