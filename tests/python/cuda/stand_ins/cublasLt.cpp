// Linked in front of the real cuBLASLt, it replaces the three calls that need a GPU. The real library builds
// the descriptors, and what it reads back from them is printed.
#include <cublasLt.h>

#include <cstdio>
#include <cstdlib>
#include <initializer_list>

namespace {

template <class T>
long read(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute) {
  T value{};
  size_t size = 0;
  cublasLtMatrixLayoutGetAttribute(layout, attribute, &value, sizeof value, &size);
  return static_cast<long>(value);
}

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t*) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t results[], int* count) {
  results[0] = {.workspaceSize = 1024, .state = CUBLAS_STATUS_SUCCESS};
  *count = 1;
  return std::getenv("DECLINE") ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void* alpha, const void*,
                              cublasLtMatrixLayout_t a, const void*, cublasLtMatrixLayout_t b,
                              const void* beta, const void*, cublasLtMatrixLayout_t, void*,
                              cublasLtMatrixLayout_t d, const cublasLtMatmulAlgo_t*, void* workspace, size_t,
                              cudaStream_t) {
  std::printf("matmul %g %g", *static_cast<const float*>(alpha), *static_cast<const float*>(beta));
  for (const auto layout : {a, b, d}) {
    std::printf(", %ld of %ldx%ld", read<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT),
                read<uint64_t>(layout, CUBLASLT_MATRIX_LAYOUT_ROWS),
                read<uint64_t>(layout, CUBLASLT_MATRIX_LAYOUT_COLS));
  }
  std::puts("");
  std::fflush(stdout);
  return workspace && reinterpret_cast<uintptr_t>(workspace) % 256 == 0 ? CUBLAS_STATUS_SUCCESS
                                                                        : CUBLAS_STATUS_INVALID_VALUE;
}
