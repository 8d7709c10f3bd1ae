// Matrix products in any dtype. With Patches as the left factor, it is a convolution.
#include "targets/cuda/kernels/tiles.cuh"

namespace sardonyx::cuda::kernels {

// `Batch` walks to the first element of each matrix.
template <DType D, class Batch>
struct Matrices {
  using Index = typename Batch::Index;
  using Value = Compute<D>;
  Batch batch;
  Word line_stride, depth_stride;

  Lines<D, Index> lines(Index matrix, Index first, Index count, Index depth) const {
    return {batch.at(matrix).template address<Stored<D>>(0) + first * Index(line_stride), count,
            Index(line_stride), depth, Index(depth_stride)};
  }
};

template <class Left, class Right, class Out>
struct Multiply {
  using T = typename Right::Value;
  using Index = typename Out::Index;
  using Shared = Panels<T>;
  static constexpr bool kNeedsAllRegisters = true;
  Left left;
  Right right;
  Out out;
  Word rows, columns, depth;
  Word matrix_step, row_step;  // in positions of the result
  Extent row_tiles, column_tiles;

  void run(Shared& panels) const {
    Index matrix = blockIdx.x;
    const Index first_column = column_tiles.peel(matrix) * kProductTile;
    const Index first_row = row_tiles.peel(matrix) * kProductTile;
    T sums[kSquare][kSquare] = {};
    multiply_tile(left.lines(matrix, first_row, Index(rows) - first_row, depth),
                  right.lines(matrix, first_column, Index(columns) - first_column, depth), Index(depth),
                  panels, sums);
    const Index column = first_column + first_column_of_square();
#pragma unroll
    for (int i = 0; i < kSquare; ++i) {
      const Index row = first_row + first_row_of_square() + i;
      if (row >= Index(rows)) break;
      out.write_some(matrix * Index(matrix_step) + row * Index(row_step) + column, sums[i],
                     Index(columns) - column);
    }
  }
};

}  // namespace sardonyx::cuda::kernels
