// Elementwise programs and strided copies.
#include "targets/cuda/kernels/walk.cuh"

namespace sardonyx::cuda::kernels {

template <class Out>
struct Map {
  using Index = typename Out::Index;
  Out out;
  Word count;

  void run() const {
    const Index position = global_thread<Index>() * Out::kLanes;
    if (position < Index(count)) out.write(position, 0);
  }
};

// A Map over [..., rows, columns] with one operand that is dense along the rows. That one passes through a
// tile of shared memory, so that both its reads and the writes are coalesced.
template <class In, class Out>
struct Transpose {
  using Index = typename Out::Index;
  static constexpr int kLinesAtOnce = kThreads / kTransposeTile;
  struct Shared {
    Pack<typename In::Result, 1> tile[kTransposeTile][kTransposeTile + 1];  // padded to spread over the banks
  };

  In in;
  Out out;
  Word rows, columns;
  Extent row_tiles, column_tiles;

  void run(Shared& shared) const {
    Index matrix = blockIdx.x;
    const Index left = column_tiles.peel(matrix) * kTransposeTile;
    const Index top = row_tiles.peel(matrix) * kTransposeTile;
    const Index corner = (matrix * Index(rows) + top) * Index(columns) + left;
    const int across = threadIdx.x % kTransposeTile, down = threadIdx.x / kTransposeTile;
    const auto is_inside = [&](int row, int column) {
      return top + row < Index(rows) && left + column < Index(columns);
    };
#pragma unroll
    for (int line = 0; line < kTransposeTile; line += kLinesAtOnce) {
      const int row = across, column = line + down;
      if (is_inside(row, column)) shared.tile[row][column] = in.read(corner + row * Index(columns) + column);
    }
    __syncthreads();
#pragma unroll
    for (int line = 0; line < kTransposeTile; line += kLinesAtOnce) {
      const int row = line + down, column = across;
      if (is_inside(row, column)) out.write(corner + row * Index(columns) + column, shared.tile[row][column]);
    }
  }
};

}  // namespace sardonyx::cuda::kernels
