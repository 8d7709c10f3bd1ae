// MatMul: a reduction where one side is a vector, else cuBLASLt, else our own tiles.
#include "targets/cuda/primitives/product.h"

#include <algorithm>
#include <optional>

#include "ir/primitives.h"
#include "targets/cuda/primitives/map.h"
#include "targets/cuda/primitives/reduce.h"

namespace sardonyx::cuda {
namespace {

constexpr double kWorthALibrary = 1 << 20;  // multiplications
// Results with no more elements than this would leave most of a tile idle.
constexpr int64_t kSmallResult = 64;
// A library call has one batch stride, so further batch axes take a call for each position.
constexpr int64_t kMostCalls = 64;

// a[batch..., M, K] and b[batch..., K, N] with as few batch axes as can be, but at least one. Rows that all
// meet the same b count as one matrix.
struct Factors {
  explicit Factors(const Launch& launch) {
    const Argument &left = launch.inputs[0], &right = launch.inputs[1];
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

  struct Strides {
    int64_t line, depth;
  };
  Argument a, b;  // the first element of each matrix
  Strides a_strides, b_strides;
  ProductShape shape;
};

// A matrix that is to be used as [rows, columns], if BLAS can describe it.
std::optional<Matrices> as_blas(int64_t rows, int64_t row_stride, int64_t columns, int64_t column_stride) {
  std::optional<Matrices> found;
  if (row_stride == 1 && column_stride >= rows) found = {nullptr, rows, columns, column_stride, 0, false};
  if (column_stride == 1 && row_stride >= columns) found = {nullptr, columns, rows, row_stride, 0, true};
  return found && std::max({rows, columns, found->leading}) <= INT32_MAX ? found : std::nullopt;
}

ir::Program products_of(DType a, DType b) {
  ir::Program program;
  const int left = append_widened(program, 0, a), right = append_widened(program, 1, b);
  program.push_back({ScalarOp::Multiply, compute_type(a), {left, right}});
  return program;
}

class MatMulKernel final : public Kernel {
 public:
  explicit MatMulKernel(const ir::Node& node)
      : epilogue_(epilogue_of(node.program, node.outputs[0].dtype())),
        products_(expression_of(products_of(node.inputs[0].dtype(), node.inputs[1].dtype()))),
        sum_(ir::Reduction::Sum, node.inputs[0].dtype()),
        separate_(node, node.inputs[0].dtype()) {}

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    const Factors factors(launch);
    const ProductShape& shape = factors.shape;
    if (shape.rows == 1 || shape.columns == 1 || shape.rows * shape.columns <= kSmallResult) {
      return enqueue_dots(launch, dispatch, factors);
    }
    if (enqueue_library(launch, dispatch, factors)) return;
    enqueue_product(dispatch, "product.cu",
                    matrices_part(dispatch, factors.a, factors.a_strides.line, factors.a_strides.depth),
                    matrices_part(dispatch, factors.b, factors.b_strides.line, factors.b_strides.depth),
                    shape, epilogue_, launch);
  }

 private:
  void enqueue_dots(const Launch& launch, Dispatch& dispatch, const Factors& factors) const {
    const ProductShape& shape = factors.shape;
    Argument a = factors.a, b = factors.b;
    for (Argument* factor : {&a, &b})
      factor->shape.insert(factor->shape.end(), {shape.rows, shape.columns, shape.depth});
    a.strides.insert(a.strides.end(), {factors.a_strides.line, 0, factors.a_strides.depth});
    b.strides.insert(b.strides.end(), {0, factors.b_strides.line, factors.b_strides.depth});
    dispatch.expect(static_cast<double>(shape.matrices * shape.matrix_step) *
                    static_cast<double>(shape.depth));
    enqueue_reduce(dispatch, sum_, products_, {a, b}, 1,
                   epilogue_walk(launch).bound(epilogue_, dispatch.index_type()));
  }

  // A row-major product is the column-major product of the transposes, in the other order.
  bool enqueue_library(const Launch& launch, Dispatch& dispatch, const Factors& factors) const {
    const ProductShape& shape = factors.shape;
    const auto left = as_blas(shape.columns, factors.b_strides.line, shape.depth, factors.b_strides.depth);
    const auto right = as_blas(shape.depth, factors.a_strides.depth, shape.rows, factors.a_strides.line);
    const Shape& batch = factors.a.shape;
    const size_t longest = std::max_element(batch.begin(), batch.end()) - batch.begin();
    if (!left || !right || !libraries_take(factors.a.dtype, factors.b.dtype) || !shape.is_worth_a_library() ||
        shape.matrices / batch[longest] > kMostCalls || batch[longest] > INT32_MAX ||
        factors.a.strides[longest] < 0 || factors.b.strides[longest] < 0 ||
        !dispatch.has_library(Library::Blas)) {
      return false;
    }
    const Argument product = separate_.intermediate(launch, dispatch);
    Argument results = dense_argument(product.dtype, batch, product.data);
    for (int64_t& stride : results.strides) stride *= shape.matrix_step;

    for (int64_t call = 0; call < shape.matrices / batch[longest]; ++call) {
      const auto placed = [&](Matrices matrices, Argument firsts) {
        int64_t rest = call;
        for (size_t axis = 0; axis < batch.size(); ++axis) {
          if (axis == longest) continue;
          firsts = narrowed(firsts, static_cast<int>(axis), rest % batch[axis], 1);
          rest /= batch[axis];
        }
        matrices.data = firsts.data;
        matrices.batch_stride = batch[longest] > 1 ? firsts.strides[longest] : 0;
        return matrices;
      };
      const Gemm gemm{factors.a.dtype,
                      product.dtype,
                      batch[longest],
                      placed(*left, factors.b),
                      placed(*right, factors.a),
                      placed({nullptr, shape.columns, shape.rows, shape.columns}, results)};
      if (!dispatch.call(gemm)) return false;
    }
    separate_.finish(launch, dispatch, product);
    return true;
  }

  const Expression& epilogue_;
  const Expression& products_;
  Fold sum_;
  SeparateEpilogue separate_;
};

const Registration product_kernel(typeid(ir::MatMul), make_kernel<MatMulKernel>);

}  // namespace

bool ProductShape::is_worth_a_library() const {
  return static_cast<double>(matrices * rows * columns) * static_cast<double>(depth) >= kWorthALibrary;
}

bool libraries_take(DType a, DType b) { return a == b && is_float(a) && size_of(a) >= 2; }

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
