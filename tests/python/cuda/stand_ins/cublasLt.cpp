// Linked in front of the real cuBLASLt, it replaces the three calls that need a GPU. The real library builds
// the descriptors, and a product of float32 or of bytes is computed from what it reads back from them.
#include <cublasLt.h>

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "stand_in.h"

namespace {

template <class T>
T read(auto get, auto descriptor, auto attribute) {
  T value{};
  size_t size = 0;
  if (get(descriptor, attribute, &value, sizeof value, &size) != CUBLAS_STATUS_SUCCESS) std::abort();
  return value;
}

// Column-major.
struct Matrices {
  Matrices(const void* data, cublasLtMatrixLayout_t layout, bool is_turned = false)
      : data(data),
        type(read<uint32_t>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_TYPE)),
        count(read<int32_t>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)),
        rows(read<int64_t>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_ROWS)),
        columns(read<int64_t>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_COLS)),
        column_stride(read<int64_t>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_LD)),
        stride(read<int64_t>(cublasLtMatrixLayoutGetAttribute, layout,
                             CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)) {
    if (is_turned) std::swap(rows, columns), std::swap(row_stride, column_stride);
  }

  template <class T>
  T& at(int64_t matrix, int64_t row, int64_t column) const {
    return static_cast<T*>(
        const_cast<void*>(data))[matrix * stride + row * row_stride + column * column_stride];
  }

  const void* data;
  uint32_t type;
  int64_t count, rows, columns, row_stride = 1, column_stride, stride;
};

template <class Factor, class Sum>
void enqueue_product(cublasLtMatmulDesc_t how, const void* alpha, const void* beta, Matrices a, Matrices b,
                     Matrices c, Matrices d) {
  const auto epilogue = read<uint32_t>(cublasLtMatmulDescGetAttribute, how, CUBLASLT_MATMUL_DESC_EPILOGUE);
  const auto* bias = read<const Sum*>(cublasLtMatmulDescGetAttribute, how, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
  const bool loses_nan = std::getenv("LOSE_NAN") != nullptr;
  enqueue_on_stand_in([=, alpha = *static_cast<const Sum*>(alpha), beta = *static_cast<const Sum*>(beta)] {
    for (int64_t i = 0; i < d.count * d.rows * d.columns; ++i) {
      const int64_t matrix = i / d.rows / d.columns, row = i % d.rows, column = i / d.rows % d.columns;
      Sum sum = 0;
      for (int64_t k = 0; k < a.columns; ++k)
        sum += a.at<Factor>(matrix, row, k) * b.at<Factor>(matrix, k, column);
      sum = alpha * sum + (beta == 0 ? 0 : beta * c.at<Sum>(matrix, row, column));
      if (epilogue & CUBLASLT_EPILOGUE_BIAS) sum += bias[row];
      if ((epilogue & CUBLASLT_EPILOGUE_RELU) && (sum < 0 || (loses_nan && std::isnan(sum)))) sum = 0;
      d.at<Sum>(matrix, row, column) = sum;
    }
  });
}

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t*) {
  return std::getenv("CANNOT_START") ? CUBLAS_STATUS_NOT_INITIALIZED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t results[], int* count) {
  results[0] = {.workspaceSize = 1024, .state = CUBLAS_STATUS_SUCCESS};
  *count = 1;
  return std::getenv("DECLINE") ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t how, const void* alpha,
                              const void* a_data, cublasLtMatrixLayout_t a_layout, const void* b_data,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c_data,
                              cublasLtMatrixLayout_t c_layout, void* d_data, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t*, void* workspace, size_t, cudaStream_t) {
  const auto is_turned = [&](auto which) {
    return read<int32_t>(cublasLtMatmulDescGetAttribute, how, which) == CUBLAS_OP_T;
  };
  const Matrices a(a_data, a_layout, is_turned(CUBLASLT_MATMUL_DESC_TRANSA)),
      b(b_data, b_layout, is_turned(CUBLASLT_MATMUL_DESC_TRANSB)), c(c_data, c_layout), d(d_data, d_layout);
  // Bytes must have A turned and B not.
  const bool suits_bytes = a.column_stride == 1 && b.row_stride == 1;
  if (!workspace || reinterpret_cast<uintptr_t>(workspace) % 256 != 0 || a.rows != d.rows ||
      b.columns != d.columns || a.columns != b.rows || (a.type == CUDA_R_8I && !suits_bytes)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  // Any other result starts with NaN, as the test of a ReLU expects.
  if (a.type != CUDA_R_32F && a.type != CUDA_R_8I) enqueue_on_stand_in([=] { std::memset(d_data, 0xff, 8); });
  if (a.type == CUDA_R_32F) enqueue_product<float, float>(how, alpha, beta, a, b, c, d);
  if (a.type == CUDA_R_8I) enqueue_product<int8_t, int32_t>(how, alpha, beta, a, b, c, d);
  return CUBLAS_STATUS_SUCCESS;
}
