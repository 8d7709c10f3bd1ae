// Matrix products through cuBLASLt.
#include <algorithm>

#include "core/number.h"
#include "targets/cuda/nvidia/libraries.h"

#if __has_include(<cublasLt.h>)
#include <cublasLt.h>
#endif

namespace sardonyx::cuda {

#if __has_include(<cublasLt.h>)
namespace {

// What NVIDIA recommends for Hopper and later; earlier GPUs ask for less.
constexpr uint64_t kCublasWorkspaceBytes = uint64_t{32} << 20;

struct Cublas : SharedLibrary {
  Cublas() : SharedLibrary("cublasLt", CUBLAS_VER_MAJOR, "") {}
  SARDONYX_IMPORT(cublasLtCreate);
  SARDONYX_IMPORT(cublasLtGetStatusName);
  SARDONYX_IMPORT(cublasLtMatmulDescCreate);
  SARDONYX_IMPORT(cublasLtMatmulDescSetAttribute);
  SARDONYX_IMPORT(cublasLtMatmulDescDestroy);
  SARDONYX_IMPORT(cublasLtMatrixLayoutCreate);
  SARDONYX_IMPORT(cublasLtMatrixLayoutSetAttribute);
  SARDONYX_IMPORT(cublasLtMatrixLayoutDestroy);
  SARDONYX_IMPORT(cublasLtMatmulPreferenceCreate);
  SARDONYX_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  SARDONYX_IMPORT(cublasLtMatmulPreferenceDestroy);
  SARDONYX_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  SARDONYX_IMPORT(cublasLtMatmul);
};

void check_blas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(ErrorKind::Target, "cuBLASLt failed with ", loaded<Cublas>().cublasLtGetStatusName(status));
}

// Each attribute has a documented type, whose size the library checks.
template <class Value>
void set(auto setter, const auto& descriptor, auto attribute, std::type_identity_t<Value> value) {
  check_blas(setter(descriptor.get(), attribute, &value, sizeof value));
}

cudaDataType cublas_type(DType dtype) {
  switch (dtype) {
    case DType::Float16: return CUDA_R_16F;
    case DType::BFloat16: return CUDA_R_16BF;
    case DType::Float64: return CUDA_R_64F;
    case DType::Float8E4M3FN: return CUDA_R_8F_E4M3;
    case DType::Float8E5M2: return CUDA_R_8F_E5M2;
    case DType::Int8: return CUDA_R_8I;
    case DType::Int32: return CUDA_R_32I;
    default: return CUDA_R_32F;
  }
}

// Of every matrix in the batch.
uint32_t alignment_of(const Layout& matrices) {
  const int64_t bits =
      matrices.alignment | (matrices.shape[0] > 1 ? matrices.strides[0] * size_of(matrices.dtype) : 0);
  return static_cast<uint32_t>(bits & -bits);
}

// BLAS is column-major, so dense rows are the transpose to it.
bool has_dense_rows(const Layout& matrices) {
  return matrices.strides[2] == 1 && matrices.strides[1] >= matrices.shape[2];
}

Descriptor<cublasLtMatrixLayout_t> describe(const Layout& matrices) {
  const Cublas& blas = loaded<Cublas>();
  const int dense = has_dense_rows(matrices) ? 2 : 1, other = 3 - dense;
  cublasLtMatrixLayout_t made = nullptr;
  check_blas(blas.cublasLtMatrixLayoutCreate(&made, cublas_type(matrices.dtype), matrices.shape[dense],
                                             matrices.shape[other], matrices.strides[other]));
  Descriptor<cublasLtMatrixLayout_t> layout(made, blas.cublasLtMatrixLayoutDestroy);
  const auto setter = blas.cublasLtMatrixLayoutSetAttribute;
  set<int32_t>(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(matrices.shape[0]));
  set<int64_t>(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
               matrices.shape[0] > 1 ? matrices.strides[0] : 0);
  return layout;
}

// CUBLAS_COMPUTE_32F rules out TF32.
cublasComputeType_t cublas_compute_type(const Problem& problem) {
  switch (compute_type(problem.tensors[Problem::kLeft].dtype)) {
    case DType::Float64: return CUBLAS_COMPUTE_64F;
    case DType::Int32: return CUBLAS_COMPUTE_32I;
    default: return problem.in_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  }
}

// It computes the transpose of the result, so our right factor is its A. The residual is its C.
class CublasPlan final : public NvidiaPlan {
 public:
  CublasPlan(cublasLtHandle_t handle, const Problem& problem)
      : handle_(handle),
        a_(describe(problem.tensors[Problem::kRight])),
        b_(describe(problem.tensors[Problem::kLeft])),
        result_(describe(problem.tensors[Problem::kResult])),
        has_bias_(problem.tensors[Problem::kBias]),
        has_residual_(problem.tensors[Problem::kResidual]) {
    const DType sums = compute_type(problem.tensors[Problem::kLeft].dtype);
    store_number(convert(Number::of(1.0), sums), &alpha_);
    store_number(convert(Number::of(has_residual_ ? 1.0 : 0.0), sums), &beta_);
    cublasLtMatmulDesc_t made = nullptr;
    check_blas(blas_.cublasLtMatmulDescCreate(&made, cublas_compute_type(problem), cublas_type(sums)));
    operation_ = {made, blas_.cublasLtMatmulDescDestroy};
    const auto setter = blas_.cublasLtMatmulDescSetAttribute;
    const auto turn = [&](Problem::Role role) {
      return has_dense_rows(problem.tensors[role]) ? CUBLAS_OP_N : CUBLAS_OP_T;
    };
    set<int32_t>(setter, operation_, CUBLASLT_MATMUL_DESC_TRANSA, turn(Problem::kRight));
    set<int32_t>(setter, operation_, CUBLASLT_MATMUL_DESC_TRANSB, turn(Problem::kLeft));
    const uint32_t epilogue = (has_bias_ ? CUBLASLT_EPILOGUE_BIAS : 0) |
                              (problem.activation == Activation::Relu ? CUBLASLT_EPILOGUE_RELU : 0);
    if (epilogue != 0) set<uint32_t>(setter, operation_, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
    // The heuristic looks only at its alignment.
    if (has_bias_)
      set_bias(reinterpret_cast<void*>(static_cast<intptr_t>(problem.tensors[Problem::kBias].alignment)));
  }

  // The mask rules out partial sums in the result's narrower type.
  bool choose(const Problem& problem) {
    cublasLtMatmulPreference_t made = nullptr;
    check_blas(blas_.cublasLtMatmulPreferenceCreate(&made));
    const Descriptor<cublasLtMatmulPreference_t> wishes(made, blas_.cublasLtMatmulPreferenceDestroy);
    const auto setter = blas_.cublasLtMatmulPreferenceSetAttribute;
    set<uint64_t>(setter, wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kCublasWorkspaceBytes);
    set<uint32_t>(setter, wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                  CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (const auto& [attribute, role] :
         {std::pair{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, Problem::kRight},
          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, Problem::kLeft},
          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, has_residual_ ? Problem::kResidual : Problem::kResult},
          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, Problem::kResult}}) {
      set<uint32_t>(setter, wishes, attribute, alignment_of(problem.tensors[role]));
    }
    int found = 0;
    const cublasStatus_t status =
        blas_.cublasLtMatmulAlgoGetHeuristic(handle_, operation_.get(), a_.get(), b_.get(), result_.get(),
                                             result_.get(), made, 1, &choice_, &found);
    if (status != CUBLAS_STATUS_SUCCESS || found == 0 || choice_.state != CUBLAS_STATUS_SUCCESS) return false;
    reserve(choice_.workspaceSize);
    return true;
  }

  // With a zero beta, it does not read C.
  void run(const Work& work, CUstream stream) override {
    const std::lock_guard lock(mutex_);
    if (has_bias_) set_bias(work.address(Problem::kBias));
    check_blas(blas_.cublasLtMatmul(handle_, operation_.get(), &alpha_, work.address(Problem::kRight),
                                    a_.get(), work.address(Problem::kLeft), b_.get(), &beta_,
                                    work.address(has_residual_ ? Problem::kResidual : Problem::kResult),
                                    result_.get(), work.address(Problem::kResult), result_.get(),
                                    &choice_.algo, workspace_bytes ? workspace_of(work) : nullptr,
                                    choice_.workspaceSize, stream));
  }

 private:
  void set_bias(const void* address) {
    set<const void*>(blas_.cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                     address);
  }

  const Cublas& blas_ = loaded<Cublas>();
  cublasLtHandle_t handle_;
  Descriptor<cublasLtMatrixLayout_t> a_, b_, result_;
  bool has_bias_, has_residual_;
  int64_t alpha_ = 0, beta_ = 0;  // the bits of each, in the compute type
  cublasLtMatmulHeuristicResult_t choice_{};
  std::mutex mutex_;  // of the operation, which holds the bias's address
  Descriptor<cublasLtMatmulDesc_t> operation_;
};

class CublasPlanner final : public Planner {
 public:
  CublasPlanner() { check_blas(loaded<Cublas>().cublasLtCreate(&handle_)); }

  Planned plan(const Problem& problem, const KeepsNan& keeps_nan) override {
    for (const Layout& tensor : problem.tensors) {
      if (tensor.shape.size() == 3 &&
          std::max({std::ranges::max(tensor.shape), tensor.strides[1], tensor.strides[2]}) > INT32_MAX)
        return {.refusal = "counts in 32 bits"};
    }
    const auto plan = std::make_shared<CublasPlan>(handle_, problem);
    if (!plan->choose(problem)) return {.refusal = kNoAlgorithm};
    if (problem.activation == Activation::Relu && !keeps_nan(*plan)) return {.refusal = kLosesNan};
    return {plan};
  }

 private:
  cublasLtHandle_t handle_ = nullptr;
};

}  // namespace

bool has_cublas() { return loaded_if_present<Cublas>() != nullptr; }
std::unique_ptr<Planner> start_cublas() { return std::make_unique<CublasPlanner>(); }

#else

bool has_cublas() { return false; }
std::unique_ptr<Planner> start_cublas() { return nullptr; }

#endif

}  // namespace sardonyx::cuda
