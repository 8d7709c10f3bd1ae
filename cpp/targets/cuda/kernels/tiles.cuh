// One block's tile of a matrix product, through shared memory. Each thread sums a square of it.
//
// A factor is a set of lines (rows of the left, columns of the right) that run along the depth. line() and
// step() work out what depends on only one of the two, and fetch() gives zero outside the factor.
#pragma once

#include "targets/cuda/kernels/walk.cuh"

namespace sardonyx::cuda::kernels {

constexpr int kSquares = kProductTile / kSquare;  // along each side, and also the depth of one pass
static_assert(kSquares * kSquares == kThreads);

inline int first_row_of_square() { return threadIdx.x / kSquares * kSquare; }
inline int first_column_of_square() { return threadIdx.x % kSquares * kSquare; }

template <class T>
T multiply_add(T a, T b, T sum) {
  if constexpr (scalar_functions::kIsFloat<T>) {
    return fused_multiply_add(a, b, sum);
  } else {
    return apply_scalar<ScalarOp::Add>(apply_scalar<ScalarOp::Multiply>(a, b), sum);
  }
}

// Lines in device memory, from the tile's first one on.
template <DType D, class Index>
struct Lines {
  const Stored<D>* first;
  Index count, line_stride;
  Index depth, depth_stride;

  struct Place {
    Index offset;
    bool exists;
  };
  bool is_dense_in_depth() const { return depth_stride == 1; }
  Place line(int which) const { return {which < count ? which * line_stride : 0, which < count}; }
  Place step(Index k) const { return {k < depth ? k * depth_stride : 0, k < depth}; }
  Compute<D> fetch(Place line, Place step) const {
    return line.exists && step.exists ? widen_element<D>(global(first + (line.offset + step.offset))) : 0;
  }
};

template <class T>
struct Panel {
  Pack<T, kSquare> squares[kSquares][kSquares + 1];  // [depth, line], padded to spread over the banks
};

// A thread's part in filling a panel. Neighbouring threads go the way in which the factor is dense.
template <class T, class Factor>
class PanelLoader {
 public:
  explicit PanelLoader(const Factor& factor) : factor_(factor) {
    const int near = threadIdx.x % kSquares, far = threadIdx.x / kSquares;
    step_ = factor.is_dense_in_depth() ? near : far;
    first_line_ = factor.is_dense_in_depth() ? far : near;
#pragma unroll
    for (int i = 0; i < kSquare; ++i) lines_[i] = factor.line(first_line_ + i * kSquares);
  }

  template <class Index>
  void fetch(Index depth) {
    const auto step = factor_.step(depth + step_);
#pragma unroll
    for (int i = 0; i < kSquare; ++i) values_[i] = factor_.fetch(lines_[i], step);
  }

  void store(Panel<T>& panel) const {
#pragma unroll
    for (int i = 0; i < kSquare; ++i) {
      const int line = first_line_ + i * kSquares;
      panel.squares[step_][line / kSquare].lanes[line % kSquare] = values_[i];
    }
  }

 private:
  const Factor& factor_;
  int step_, first_line_;
  typename Factor::Place lines_[kSquare];
  T values_[kSquare];
};

template <class T>
struct Panels {
  Panel<T> left, right;
};

// Adds the product to `sums`. The next panels are fetched into registers while these are multiplied.
template <class T, class Index, class Left, class Right>
void multiply_tile(const Left& left, const Right& right, Index depth, Panels<T>& panels,
                   T (&sums)[kSquare][kSquare]) {
  PanelLoader<T, Left> left_loader(left);
  PanelLoader<T, Right> right_loader(right);
  left_loader.fetch(Index(0));
  right_loader.fetch(Index(0));
  for (Index start = 0; start < depth; start += kSquares) {
    left_loader.store(panels.left);
    right_loader.store(panels.right);
    __syncthreads();
    left_loader.fetch(start + kSquares);
    right_loader.fetch(start + kSquares);
#pragma unroll
    for (int k = 0; k < kSquares; ++k) {
      const auto rows = panels.left.squares[k][threadIdx.x / kSquares];
      const auto columns = panels.right.squares[k][threadIdx.x % kSquares];
#pragma unroll
      for (int i = 0; i < kSquare; ++i) {
#pragma unroll
        for (int j = 0; j < kSquare; ++j)
          sums[i][j] = multiply_add(rows.lanes[i], columns.lanes[j], sums[i][j]);
      }
    }
    __syncthreads();
  }
}

}  // namespace sardonyx::cuda::kernels
