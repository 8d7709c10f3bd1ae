// Convolutions through cuDNN's descriptor interface, which versions 8 and 9 share.
#include "targets/cuda/nvidia/libraries.h"
#include "targets/cuda/nvidia/shared_library.h"

#if __has_include(<cudnn.h>)
#include <cudnn.h>
#endif

namespace sardonyx::cuda {

#if __has_include(<cudnn.h>)
namespace {

// An algorithm that asks for more is passed over.
constexpr size_t kCudnnWorkspaceBytes = size_t{256} << 20;

struct Cudnn : SharedLibrary {
  Cudnn() : SharedLibrary("cudnn", CUDNN_MAJOR, "") {}
  SARDONYX_IMPORT(cudnnCreate);
  SARDONYX_IMPORT(cudnnSetStream);
  SARDONYX_IMPORT(cudnnGetErrorString);
  SARDONYX_IMPORT(cudnnCreateTensorDescriptor);
  SARDONYX_IMPORT(cudnnSetTensor4dDescriptor);
  SARDONYX_IMPORT(cudnnDestroyTensorDescriptor);
  SARDONYX_IMPORT(cudnnCreateFilterDescriptor);
  SARDONYX_IMPORT(cudnnSetFilter4dDescriptor);
  SARDONYX_IMPORT(cudnnDestroyFilterDescriptor);
  SARDONYX_IMPORT(cudnnCreateConvolutionDescriptor);
  SARDONYX_IMPORT(cudnnSetConvolution2dDescriptor);
  SARDONYX_IMPORT(cudnnSetConvolutionGroupCount);
  SARDONYX_IMPORT(cudnnSetConvolutionMathType);
  SARDONYX_IMPORT(cudnnDestroyConvolutionDescriptor);
  SARDONYX_IMPORT(cudnnGetConvolutionForwardAlgorithm_v7);
  SARDONYX_IMPORT(cudnnGetConvolutionForwardWorkspaceSize);
  SARDONYX_IMPORT(cudnnConvolutionForward);
};

bool succeeded(cudnnStatus_t status) { return status == CUDNN_STATUS_SUCCESS; }

void check(cudnnStatus_t status) {
  if (!succeeded(status))
    fail(ErrorKind::Target, "cuDNN failed with ", loaded<Cudnn>().cudnnGetErrorString(status));
}

// Version 9 has a family of codes for each kind of refusal, which share their thousands.
bool is_refusal(cudnnStatus_t status) {
  const int kind = CUDNN_MAJOR >= 9 ? status / 1000 * 1000 : status;
  return kind == CUDNN_STATUS_NOT_SUPPORTED || kind == CUDNN_STATUS_BAD_PARAM;
}

template <class Handle>
Descriptor<Handle> make(cudnnStatus_t (*create)(Handle*), cudnnStatus_t (*destroy)(Handle)) {
  Handle handle = nullptr;
  check(create(&handle));
  return {handle, destroy};
}

cudnnDataType_t cudnn_type(DType dtype) {
  switch (dtype) {
    case DType::Float16: return CUDNN_DATA_HALF;
    case DType::BFloat16: return CUDNN_DATA_BFLOAT16;
    case DType::Float64: return CUDNN_DATA_DOUBLE;
    default: return CUDNN_DATA_FLOAT;
  }
}

// Winograd and FFT spread a NaN or an infinity to results that it has no part in.
bool sums_plain_products(cudnnConvolutionFwdAlgo_t algorithm) {
  return algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM ||
         algorithm == CUDNN_CONVOLUTION_FWD_ALGO_GEMM ||
         algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
}

struct ConvPlan {
  Descriptor<cudnnTensorDescriptor_t> x, result;
  Descriptor<cudnnFilterDescriptor_t> weights;
  Descriptor<cudnnConvolutionDescriptor_t> operation;
  cudnnConvolutionFwdAlgo_t algorithm;
  size_t workspace;
};

class CudnnSession final : public Session<Convolution> {
 public:
  explicit CudnnSession(cudnnHandle_t handle) : handle_(handle) {}

  bool run(const Convolution& c, const Workspace& workspace) override {
    std::optional<ConvPlan>& plan = plan_for(c);
    if (!plan) return false;
    const Scales scales(c.dtype);
    const cudnnStatus_t status = api_.cudnnConvolutionForward(
        handle_, scales.one, plan->x.get(), c.x, plan->weights.get(), c.weights, plan->operation.get(),
        plan->algorithm, plan->workspace ? workspace(plan->workspace) : nullptr, plan->workspace,
        c.accumulates ? scales.one : scales.zero, plan->result.get(), c.result);
    if (is_refusal(status)) {
      plan.reset();
      return false;
    }
    check(status);
    return true;
  }

 private:
  std::optional<ConvPlan>& plan_for(const Convolution& c) {
    std::vector<int64_t> key = {
        static_cast<int64_t>(c.dtype), c.batch, c.channels, c.filters, c.groups, c.in_tf32};
    for (const auto& pair : {c.size, c.kernel, c.pads, c.strides, c.dilations})
      key.insert(key.end(), pair.begin(), pair.end());
    return plans_.find_or_make(std::move(key), [&] { return make_plan(c); });
  }

  std::optional<ConvPlan> make_plan(const Convolution& c) const {
    ConvPlan plan{make(api_.cudnnCreateTensorDescriptor, api_.cudnnDestroyTensorDescriptor),
                  make(api_.cudnnCreateTensorDescriptor, api_.cudnnDestroyTensorDescriptor),
                  make(api_.cudnnCreateFilterDescriptor, api_.cudnnDestroyFilterDescriptor),
                  make(api_.cudnnCreateConvolutionDescriptor, api_.cudnnDestroyConvolutionDescriptor)};
    // Sizes are given channels first, whatever the format. The default math would allow TF32.
    const cudnnDataType_t type = cudnn_type(c.dtype);
    const cudnnMathType_t math = size_of(c.dtype) == 2 || c.in_tf32 ? CUDNN_TENSOR_OP_MATH : CUDNN_FMA_MATH;
    auto *x = plan.x.get(), *result = plan.result.get();
    auto* weights = plan.weights.get();
    auto* operation = plan.operation.get();
    cudnnConvolutionFwdAlgoPerf_t choices[2 * CUDNN_CONVOLUTION_FWD_ALGO_COUNT];
    int count = 0;
    const bool described =
        succeeded(api_.cudnnSetTensor4dDescriptor(x, CUDNN_TENSOR_NHWC, type, c.batch, c.channels, c.size[0],
                                                  c.size[1])) &&
        succeeded(api_.cudnnSetTensor4dDescriptor(result, CUDNN_TENSOR_NHWC, type, c.batch, c.filters,
                                                  c.positions[0], c.positions[1])) &&
        succeeded(api_.cudnnSetFilter4dDescriptor(weights, type, CUDNN_TENSOR_NHWC, c.filters,
                                                  c.channels / c.groups, c.kernel[0], c.kernel[1])) &&
        succeeded(api_.cudnnSetConvolution2dDescriptor(
            operation, c.pads[0], c.pads[1], c.strides[0], c.strides[1], c.dilations[0], c.dilations[1],
            CUDNN_CROSS_CORRELATION, cudnn_type(compute_type(c.dtype)))) &&
        succeeded(api_.cudnnSetConvolutionGroupCount(operation, c.groups)) &&
        succeeded(api_.cudnnSetConvolutionMathType(operation, math)) &&
        succeeded(api_.cudnnGetConvolutionForwardAlgorithm_v7(handle_, x, weights, operation, result,
                                                              std::size(choices), &count, choices));
    for (const auto& choice : std::span(choices, described ? count : 0)) {
      plan.algorithm = choice.algo;
      if (succeeded(choice.status) && choice.determinism == CUDNN_DETERMINISTIC &&
          sums_plain_products(choice.algo) &&
          succeeded(api_.cudnnGetConvolutionForwardWorkspaceSize(handle_, x, weights, operation, result,
                                                                 choice.algo, &plan.workspace)) &&
          plan.workspace <= kCudnnWorkspaceBytes) {
        return plan;
      }
    }
    return std::nullopt;
  }

  const Cudnn& api_ = loaded<Cudnn>();
  cudnnHandle_t handle_;
  Plans<ConvPlan> plans_;
};

}  // namespace

bool has_cudnn() { return loaded_if_present<Cudnn>() != nullptr; }

std::unique_ptr<Session<Convolution>> start_cudnn(CUstream stream) {
  cudnnHandle_t handle = nullptr;
  if (!has_cudnn() || !succeeded(loaded<Cudnn>().cudnnCreate(&handle))) return nullptr;
  check(loaded<Cudnn>().cudnnSetStream(handle, stream));
  return std::make_unique<CudnnSession>(handle);
}

#else

bool has_cudnn() { return false; }
std::unique_ptr<Session<Convolution>> start_cudnn(CUstream) { return nullptr; }

#endif

}  // namespace sardonyx::cuda
