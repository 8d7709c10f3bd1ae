// Matrix products through cuBLASLt.
#include "targets/cuda/nvidia/libraries.h"
#include "targets/cuda/nvidia/shared_library.h"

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

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(ErrorKind::Target, "cuBLASLt failed with ", loaded<Cublas>().cublasLtGetStatusName(status));
}

// Each attribute has a documented type, whose size the library checks.
template <class Value>
void set(auto setter, const auto& descriptor, auto attribute, std::type_identity_t<Value> value) {
  check(setter(descriptor.get(), attribute, &value, sizeof value));
}

cudaDataType cublas_type(DType dtype) {
  switch (dtype) {
    case DType::Float16: return CUDA_R_16F;
    case DType::BFloat16: return CUDA_R_16BF;
    case DType::Float64: return CUDA_R_64F;
    default: return CUDA_R_32F;
  }
}

// Of every matrix in the batch. No algorithm gains from more than 16 bytes.
uint32_t alignment_of(const Matrices& matrices, DType dtype) {
  const auto bits = reinterpret_cast<uintptr_t>(matrices.data) | matrices.batch_stride * size_of(dtype) | 16;
  return static_cast<uint32_t>(bits & -bits);
}

struct MatmulPlan {
  Descriptor<cublasLtMatmulDesc_t> operation;
  Descriptor<cublasLtMatrixLayout_t> a, b, result;
  cublasLtMatmulHeuristicResult_t choice;
};

class CublasSession final : public Session<Gemm> {
 public:
  CublasSession(cublasLtHandle_t handle, CUstream stream) : handle_(handle), stream_(stream) {}

  bool run(const Gemm& gemm, const Workspace& workspace) override {
    std::optional<MatmulPlan>& plan = plan_for(gemm);
    if (!plan) return false;
    const Scales scales(gemm.dtype);
    const size_t bytes = plan->choice.workspaceSize;
    const cublasStatus_t status = api_.cublasLtMatmul(
        handle_, plan->operation.get(), scales.one, gemm.a.data, plan->a.get(), gemm.b.data, plan->b.get(),
        scales.zero, gemm.result.data, plan->result.get(), gemm.result.data, plan->result.get(),
        &plan->choice.algo, bytes ? workspace(bytes) : nullptr, bytes, stream_);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) {
      plan.reset();
      return false;
    }
    check(status);
    return true;
  }

 private:
  std::optional<MatmulPlan>& plan_for(const Gemm& gemm) {
    std::vector<int64_t> key = {static_cast<int64_t>(gemm.dtype), static_cast<int64_t>(gemm.result_dtype),
                                gemm.batch, gemm.in_tf32};
    for (const Matrices& m : {gemm.a, gemm.b, gemm.result}) {
      key.insert(key.end(),
                 {m.rows, m.columns, m.leading, m.batch_stride, m.transposed, alignment_of(m, gemm.dtype)});
    }
    return plans_.find_or_make(std::move(key), [&] { return make_plan(gemm); });
  }

  Descriptor<cublasLtMatrixLayout_t> describe(const Matrices& matrices, DType dtype, int64_t batch) const {
    cublasLtMatrixLayout_t made = nullptr;
    check(api_.cublasLtMatrixLayoutCreate(&made, cublas_type(dtype), matrices.rows, matrices.columns,
                                          matrices.leading));
    Descriptor<cublasLtMatrixLayout_t> layout(made, api_.cublasLtMatrixLayoutDestroy);
    const auto setter = api_.cublasLtMatrixLayoutSetAttribute;
    set<int32_t>(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    set<int64_t>(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrices.batch_stride);
    return layout;
  }

  // CUBLAS_COMPUTE_32F rules out TF32, and the mask rules out partial sums in the result's narrower type.
  std::optional<MatmulPlan> make_plan(const Gemm& gemm) const {
    cublasLtMatmulDesc_t operation = nullptr;
    const cublasComputeType_t single = gemm.in_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    check(api_.cublasLtMatmulDescCreate(&operation,
                                        gemm.dtype == DType::Float64 ? CUBLAS_COMPUTE_64F : single,
                                        cublas_type(compute_type(gemm.dtype))));
    MatmulPlan plan{{operation, api_.cublasLtMatmulDescDestroy},
                    describe(gemm.a, gemm.dtype, gemm.batch),
                    describe(gemm.b, gemm.dtype, gemm.batch),
                    describe(gemm.result, gemm.result_dtype, gemm.batch)};
    const auto transpose = [&](cublasLtMatmulDescAttributes_t attribute, const Matrices& matrices) {
      set<int32_t>(api_.cublasLtMatmulDescSetAttribute, plan.operation, attribute,
                   matrices.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    };
    transpose(CUBLASLT_MATMUL_DESC_TRANSA, gemm.a);
    transpose(CUBLASLT_MATMUL_DESC_TRANSB, gemm.b);

    cublasLtMatmulPreference_t made = nullptr;
    check(api_.cublasLtMatmulPreferenceCreate(&made));
    const Descriptor<cublasLtMatmulPreference_t> wishes(made, api_.cublasLtMatmulPreferenceDestroy);
    const auto setter = api_.cublasLtMatmulPreferenceSetAttribute;
    const uint32_t result_alignment = alignment_of(gemm.result, gemm.result_dtype);
    set<uint64_t>(setter, wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kCublasWorkspaceBytes);
    set<uint32_t>(setter, wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                  CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    set<uint32_t>(setter, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                  alignment_of(gemm.a, gemm.dtype));
    set<uint32_t>(setter, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                  alignment_of(gemm.b, gemm.dtype));
    set<uint32_t>(setter, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result_alignment);
    set<uint32_t>(setter, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result_alignment);

    int found = 0;
    const cublasStatus_t status =
        api_.cublasLtMatmulAlgoGetHeuristic(handle_, operation, plan.a.get(), plan.b.get(), plan.result.get(),
                                            plan.result.get(), made, 1, &plan.choice, &found);
    if (status != CUBLAS_STATUS_SUCCESS || found == 0 || plan.choice.state != CUBLAS_STATUS_SUCCESS)
      return std::nullopt;
    return plan;
  }

  const Cublas& api_ = loaded<Cublas>();
  cublasLtHandle_t handle_;
  CUstream stream_;
  Plans<MatmulPlan> plans_;
};

}  // namespace

bool has_cublas() { return loaded_if_present<Cublas>() != nullptr; }

std::unique_ptr<Session<Gemm>> start_cublas(CUstream stream) {
  cublasLtHandle_t handle = nullptr;
  if (!has_cublas() || loaded<Cublas>().cublasLtCreate(&handle) != CUBLAS_STATUS_SUCCESS) return nullptr;
  return std::make_unique<CublasSession>(handle, stream);
}

#else

bool has_cublas() { return false; }
std::unique_ptr<Session<Gemm>> start_cublas(CUstream) { return nullptr; }

#endif

}  // namespace sardonyx::cuda
