// MatMul: a few rows stream the weights once, a vector is a reduction, and the rest goes to a library, or
// else to our own tiles.
#include "targets/cuda/primitives/product.h"

#include <algorithm>
#include <numeric>

#include "ir/primitives.h"
#include "targets/cuda/primitives/constants.h"
#include "targets/cuda/primitives/map.h"
#include "targets/cuda/primitives/reduce.h"

namespace sardonyx::cuda {

// a[batch..., M, K] and b[batch..., K, N] with as few batch axes as can be, but at least one. Rows that all
// meet the same b count as one matrix.
struct Product::Factors {
  Factors(const Argument& left, const Argument& right) {
    const int rank = static_cast<int>(left.shape.size());
    const auto batch_axes = axes_between(0, rank - 2);
    const Walk walk({permuted(left, batch_axes), permuted(right, batch_axes)});
    a = walk.tensors()[0];
    b = walk.tensors()[1];
    int64_t rows = left.shape[rank - 2];
    const int64_t columns = right.shape[rank - 1];
    a_strides = {left.strides[rank - 2], left.strides[rank - 1]};
    b_strides = {right.strides[rank - 1], right.strides[rank - 2]};
    if (b.strides.back() == 0 && (rows == 1 || a.strides.back() == rows * a_strides.line)) {
      if (rows == 1) a_strides.line = a.strides.back();
      rows *= a.shape.back();
      a.shape.back() = b.shape.back() = 1;
    }
    shape = {element_count(a.shape), rows, columns, left.shape[rank - 1], rows * columns, columns};
  }

  // [batch..., M, K] and [batch..., K, N]
  Argument left() const { return with_axes(a, {shape.rows, shape.depth}, {a_strides.line, a_strides.depth}); }
  Argument right() const {
    return with_axes(b, {shape.depth, shape.columns}, {b_strides.depth, b_strides.line});
  }

  static Argument with_axes(Argument firsts, const Shape& shape, const Shape& strides) {
    firsts.shape.insert(firsts.shape.end(), shape.begin(), shape.end());
    firsts.strides.insert(firsts.strides.end(), strides.begin(), strides.end());
    return firsts;
  }

  struct Strides {
    int64_t line, depth;
  };
  Argument a, b;  // the first element of each matrix
  Strides a_strides, b_strides;
  ProductShape shape;
};

namespace {

constexpr double kWorthALibrary = 1 << 20;  // multiplications
// Results with no more elements than this would leave most of a tile idle.
constexpr int64_t kSmallResult = 64;
// A library call has one batch stride, so further batch axes take a call for each position.
constexpr int64_t kMostCalls = 64;
// Up to so many rows share each load of the weights; more would not fit the registers.
constexpr int64_t kMostVectors = 4;
// With fewer columns, long rows are better cut into stretches, as the reductions do.
constexpr int64_t kLeastStreamedColumns = 32;

ir::Program products_of(DType a, DType b) {
  ir::Program program;
  const int left = append_widened(program, 0, a), right = append_widened(program, 1, b);
  program.push_back({ScalarOp::Multiply, compute_type(a), {left, right}});
  return program;
}

DType common_dtype(DType a, DType b) {
  if (!is_float(a)) return a == DType::Int8 && b == DType::Int8 ? a : DType::Undefined;
  const auto fits_16_bits = [](DType dtype) { return size_of(dtype) == 1 && dtype != DType::Float8E8M0; };
  if (fits_16_bits(a)) a = size_of(b) == 2 ? b : DType::Float16;
  if (fits_16_bits(b)) b = a;
  return a == b && size_of(a) > 1 ? a : compute_type(a);
}

bool has_float8_instructions(DType a, DType b) {
  const auto is_known = [](DType dtype) {
    return dtype == DType::Float8E4M3FN || dtype == DType::Float8E5M2;
  };
  return is_known(a) && is_known(b) && (a == DType::Float8E4M3FN || b == DType::Float8E4M3FN);
}

// Matrices as a library takes them: of `dtype`, and dense along `axis`, which counts from the end, or if that
// is 0 along either.
Argument for_library(Dispatch& dispatch, const Argument& matrices, DType dtype, int axis) {
  const int rank = static_cast<int>(matrices.shape.size());
  const auto is_dense_along = [&](int along, int across) {
    return matrices.strides[along] == 1 && matrices.strides[across] >= matrices.shape[along];
  };
  const bool by_rows = axis != -2 && is_dense_along(rank - 1, rank - 2);
  const bool by_columns = axis != -1 && is_dense_along(rank - 2, rank - 1);
  if (dtype == matrices.dtype && (by_rows || by_columns) && std::ranges::min(matrices.strides) >= 0)
    return matrices;
  std::vector<int> order = axes_between(0, rank);
  if (by_columns || axis == -2) std::swap(order[rank - 2], order[rank - 1]);
  Argument distinct = matrices;
  for (int batch = 0; batch < rank - 2; ++batch) {
    if (matrices.strides[batch] == 0) distinct.shape[batch] = 1;
  }
  Argument copy = permuted(densely(dispatch, permuted(distinct, order), dtype), order);
  for (int batch = 0; batch < rank - 2; ++batch) {
    if (matrices.strides[batch] == 0) copy.shape[batch] = matrices.shape[batch], copy.strides[batch] = 0;
  }
  return copy;
}

// [batch, rows, columns] at the `call`th position of the batch axes other than `longest`.
Argument matrices_of_call(Argument matrices, int longest, int64_t call) {
  const int rank = static_cast<int>(matrices.shape.size());
  for (int axis = 0; axis < rank - 2; ++axis) {
    if (axis == longest) continue;
    const int64_t size = matrices.shape[axis];
    matrices = narrowed(std::move(matrices), axis, call % size, 1);
    call /= size;
  }
  return permuted(matrices, {longest, rank - 2, rank - 1});
}

class MatMulKernel final : public Kernel {
 public:
  explicit MatMulKernel(const ir::Node& node)
      : node_(node), product_(node, node.inputs[0].dtype(), node.inputs[1].dtype()) {}

  // Constant weights are kept with each column dense, which streaming needs and tensor cores prefer.
  void upload(Stream& stream) override {
    if (auto view = ConstantView::of(node_.inputs[1], 2)) {
      std::ranges::reverse(view->shape);
      std::ranges::reverse(view->strides);
      if (view->strides[1] != 1 && std::ranges::count(view->strides, 0) == 0) weights_ = view->upload(stream);
    }
    product_.upload(stream);
  }
  bool holds_input(size_t index) const override { return index == 1 && weights_; }

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    Argument b = launch.inputs[1];
    if (weights_) {
      const size_t rank = b.shape.size();
      b.data = held_argument(dispatch, *weights_, b.dtype, {b.shape[rank - 1], b.shape[rank - 2]}).data;
      b.strides.assign(rank - 2, 0);
      b.strides.insert(b.strides.end(), {1, b.shape[rank - 2]});
    }
    product_.enqueue(launch, dispatch, launch.inputs[0], b, settings.allows_tf32);
  }

 private:
  const ir::Node& node_;
  Product product_;
  std::shared_ptr<Buffer> weights_;
};

const Registration product_kernel(typeid(ir::MatMul), make_kernel<MatMulKernel>);

}  // namespace

Product::Product(const ir::Node& node, DType a, DType b)
    : epilogue_(epilogue_of(node.program, node.outputs[0].dtype())),
      products_(expression_of(products_of(a, b))),
      common_(common_dtype(a, b)),
      library_(node, common_ == DType::Undefined ? DType::Int8 : common_) {}

void Product::enqueue(const Launch& launch, Dispatch& dispatch, const Argument& a, const Argument& b,
                      bool allows_tf32) const {
  const Factors factors(a, b);
  const ProductShape& shape = factors.shape;
  if (shape.matrices == 1 && shape.rows <= kMostVectors && shape.columns >= kLeastStreamedColumns &&
      shape.depth > 0 && factors.b_strides.depth == 1) {
    const auto lanes = static_cast<int>(std::gcd<int64_t>(kWidestAccess / size_of(b.dtype), shape.depth));
    Argument columns{b.dtype, {shape.columns, shape.depth}, {factors.b_strides.line, 1}, b.data};
    if (!is_packed(columns, lanes)) columns = densely(dispatch, columns);
    const Part weights =
        Part("PlainWeights").argument(b.dtype).argument(lanes).pointer(columns.data).word(columns.strides[0]);
    return enqueue_vectors(dispatch, a, weights, shape.columns, lanes, epilogue_, launch);
  }
  if (shape.rows == 1 || shape.columns == 1 || shape.rows * shape.columns <= kSmallResult)
    return enqueue_dots(launch, dispatch, factors);
  if (shape.is_worth_a_library() && enqueue_library(launch, dispatch, factors, allows_tf32)) return;
  enqueue_product(dispatch, "product.cu",
                  matrices_part(dispatch, factors.a, factors.a_strides.line, factors.a_strides.depth),
                  matrices_part(dispatch, factors.b, factors.b_strides.line, factors.b_strides.depth), shape,
                  epilogue_, launch);
}

void Product::enqueue_dots(const Launch& launch, Dispatch& dispatch, const Factors& factors) const {
  const ProductShape& shape = factors.shape;
  Argument a = factors.a, b = factors.b;
  for (Argument* factor : {&a, &b})
    factor->shape.insert(factor->shape.end(), {shape.rows, shape.columns, shape.depth});
  a.strides.insert(a.strides.end(), {factors.a_strides.line, 0, factors.a_strides.depth});
  b.strides.insert(b.strides.end(), {0, factors.b_strides.line, factors.b_strides.depth});
  dispatch.expect(static_cast<double>(shape.matrices * shape.matrix_step) * static_cast<double>(shape.depth));
  enqueue_reduce(dispatch, Fold(ir::Reduction::Sum, a.dtype), products_, {a, b}, 1,
                 epilogue_walk(launch).bound(epilogue_, dispatch.index_type()));
}

bool Product::enqueue_library(const Launch& launch, Dispatch& dispatch, const Factors& factors,
                              bool in_tf32) const {
  const ProductShape& shape = factors.shape;
  const Shape& batch = factors.a.shape;
  const auto longest = static_cast<int>(std::ranges::max_element(batch) - batch.begin());
  const int64_t calls = shape.matrices / batch[longest];
  if (common_ == DType::Undefined || calls > kMostCalls) return false;

  const auto enqueue_in = [&](DType a, DType b) {
    // Tensor cores take bytes only along the depth.
    const Argument left = for_library(dispatch, factors.left(), a, size_of(a) == 1 ? -1 : 0);
    const Argument right = for_library(dispatch, factors.right(), b, size_of(b) == 1 ? -2 : 0);
    const auto call_at = [&](int64_t index) {
      Call call{{.in_tf32 = in_tf32 && a == DType::Float32}};
      call.set(Problem::kLeft, matrices_of_call(left, longest, index));
      call.set(Problem::kRight, matrices_of_call(right, longest, index));
      return call;
    };
    if (shape.matrices == 1 && a == common_)
      return library_.enqueue(launch, dispatch, call_at(0), {1, shape.rows, shape.columns});
    return library_.enqueue_bare(launch, dispatch, [&](const Argument& stored) {
      Shape all = batch;
      all.insert(all.end(), {shape.rows, shape.columns});
      for (int64_t index = 0; index < calls; ++index) {
        Call call = call_at(index);
        call.set(Problem::kResult,
                 matrices_of_call(dense_argument(stored.dtype, all, stored.data), longest, index));
        if (!dispatch.call(call)) return false;
      }
      return true;
    });
  };
  // The tensor cores for 8-bit floats keep about 14 bits of a sum, so they need the permission too.
  const DType a = factors.a.dtype, b = factors.b.dtype;
  return (in_tf32 && has_float8_instructions(a, b) && dispatch.attempt([&] { return enqueue_in(a, b); })) ||
         dispatch.attempt([&] { return enqueue_in(common_, common_); });
}

void enqueue_vectors(Dispatch& dispatch, const Argument& a, const Part& weights, int64_t columns, int lanes,
                     const Expression& epilogue, const Launch& launch) {
  constexpr int kRunsPerThread = 2;  // enough blocks for a small matrix, and few shuffles for each weight
  const int64_t depth = a.shape.back(), rows = element_count(a.shape) / depth;
  const int64_t height = std::min<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)), kMostVectors);
  const Rows groups = Rows::whole(divide_up(columns, kColumnsPerGroup), depth, lanes, kRunsPerThread);
  dispatch.expect(static_cast<double>(columns) * static_cast<double>(depth));
  Part kernel("MultiplyVectors");
  kernel.argument(a.dtype)
      .argument(height)
      .pointer(densely(dispatch, a).data)
      .field(weights)
      .field(epilogue_walk(launch).bound(epilogue, dispatch.index_type()))
      .words({rows, columns, depth, groups.group_shift})
      .extent(divide_up(rows, height));
  dispatch.launch("vectors.cu", kernel, groups.blocks() * divide_up(rows, height));
}

bool ProductShape::is_worth_a_library() const {
  return static_cast<double>(matrices * rows * columns) * static_cast<double>(depth) >= kWorthALibrary;
}

Part matrices_part(Dispatch& dispatch, const Argument& batch, int64_t line_stride, int64_t depth_stride) {
  return Part("Matrices")
      .argument(batch.dtype)
      .field(Walk({batch}).part(dispatch.index_type()))
      .words({line_stride, depth_stride});
}

void enqueue_product(Dispatch& dispatch, std::string_view file, const Part& left, const Part& right,
                     const ProductShape& shape, const Expression& epilogue, const Launch& launch) {
  const Walk out = epilogue_walk(launch);
  const int64_t row_tiles = divide_up(shape.rows, kProductTile),
                column_tiles = divide_up(shape.columns, kProductTile);
  Part kernel("Multiply");
  kernel.field(left)
      .field(right)
      .field(out.bound(epilogue, dispatch.index_type(), out.lanes(shape.columns, kSquare)))
      .words({shape.rows, shape.columns, shape.depth, shape.matrix_step, shape.row_step})
      .extent(row_tiles)
      .extent(column_tiles);
  dispatch.launch(file, kernel, shape.matrices * row_tiles * column_tiles);
}

}  // namespace sardonyx::cuda
