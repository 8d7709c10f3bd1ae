// The Gather kernel.
#include <cstring>

#include "ir/primitives.h"
#include "targets/cpu/elementwise/tiling.h"
#include "targets/cpu/indexing/indexing.h"
#include "targets/cpu/reduce/reader.h"

namespace sardonyx::cpu {
namespace {

constexpr int64_t kGatherTile = 2048;
constexpr int64_t kGatherGrain = 8 << 10;
// Up to here, a run of elements under one index is quicker to move singly than by a call.
constexpr int64_t kShortRun = 4;
// Rows lie at random in a table, so the first lines of one are fetched this many rows early.
constexpr int64_t kRowsAhead = 8, kBytesAhead = 256;

template <class T>
void pick(const std::byte* from, const int64_t* offsets, std::byte* to, int64_t to_stride, int64_t count) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride * sizeof(T), from + offsets[i] * static_cast<int64_t>(sizeof(T)),
                sizeof(T));
  }
}

// One pass for the usual case: a line of adjacent int64 indices into one axis. It stops at a bad index, and
// returns how many it did.
template <class T>
int64_t look_up(const std::byte* from, int64_t step, int64_t stride, int64_t extent, const int64_t* indices,
                std::byte* to, int64_t count) {
  constexpr int64_t kWidth = sizeof(T);
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i, from += step * kWidth) {
    int64_t position = indices[i];
    if (static_cast<uint64_t>(position) >= static_cast<uint64_t>(extent)) [[unlikely]] {
      if (position >= 0 || (position += extent) < 0) return i;
    }
    std::memcpy(to + i * kWidth, from + position * stride * kWidth, kWidth);
  }
  return count;
}

class GatherKernel final : public Kernel {
 public:
  GatherKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine),
        width_(size_of(node.inputs[0].dtype())),
        copy_block_(copy_block_for(width_, machine.isa)),
        pick_(with_width(width_, []<class T>() { return pick<T>; })),
        look_up_(with_width(width_, []<class T>() { return look_up<T>; })) {}

 private:
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    return launch.inputs.size() == 2 ? command_for<kOneIndexArrays>(launch)
                                     : command_for<kManyIndexArrays>(launch);
  }

  template <int kArrays>
  std::unique_ptr<runtime::Command> command_for(const Launch& launch) const {
    const Indexing indexing(launch.outputs[0], launch.inputs[0], std::span(launch.inputs).subspan(1));
    return make_command({}, [this, &launch, indexing, tiling = Tiling(indexing.nest<kArrays>(), kGatherTile)](
                                const ScratchMemory&) { gather(launch, indexing, tiling); });
  }

  template <int kArrays>
  void gather(const Launch& launch, const Indexing& indexing, const Tiling<kArrays>& tiling) const {
    const int64_t* down = tiling.rows.strides;
    const int64_t* along = tiling.columns.strides;
    const bool moves_runs = indexing.is_constant(along);
    const std::byte* data = launch.inputs[0].data;

    tiling.run(*machine_.pool, kGatherGrain, [&](const int64_t* start, int64_t rows, int64_t columns) {
      int64_t offsets[kGatherTile];
      std::byte* to = launch.outputs[0].data + start[0] * width_;
      if (moves_runs && columns > kShortRun) {
        indexing.resolve(start, down, rows, offsets);
        const int64_t fetched = along[1] == 1 ? std::min(columns * width_, kBytesAhead) : 0;
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t i = 0; i < fetched && row + kRowsAhead < rows; i += kAlignment)
            __builtin_prefetch(data + offsets[row + kRowsAhead] * width_ + i);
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
      const bool is_usual = kArrays == kOneIndexArrays && launch.inputs[1].dtype == DType::Int64 &&
                            (rows == 1 || !shares_offsets) && line[0] == 1 && line[2] == 1;
      int64_t position[kArrays];
      for (int64_t row = 0; row < rows; ++row) {
        if (is_usual &&
            look_up_(data + (start[1] + row * next[1]) * width_, line[1], launch.inputs[0].strides.back(),
                     launch.inputs[0].shape.back(),
                     reinterpret_cast<const int64_t*>(launch.inputs[1].data) + start[2] + row * next[2],
                     to + row * next[0] * width_, columns) == columns) {
          continue;
        }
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
  decltype(&look_up<uint8_t>) look_up_;
};

const KernelRegistration gather_kernel(typeid(ir::Gather), make_kernel<GatherKernel>);

}  // namespace
}  // namespace sardonyx::cpu
