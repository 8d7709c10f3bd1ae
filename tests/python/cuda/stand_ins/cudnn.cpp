// Linked in front of the real cuDNN, it replaces the calls that need a GPU. The real library builds the
// descriptors, and the size of the result that it works out from them is printed.
#include <cudnn.h>

#include <cstdio>
#include <cstdlib>

cudnnStatus_t cudnnCreate(cudnnHandle_t*) { return CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t) { return CUDNN_STATUS_SUCCESS; }

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t, cudnnTensorDescriptor_t,
                                                     cudnnFilterDescriptor_t, cudnnConvolutionDescriptor_t,
                                                     cudnnTensorDescriptor_t, int, int* count,
                                                     cudnnConvolutionFwdAlgoPerf_t* choices) {
  choices[0] = {.algo = CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD, .determinism = CUDNN_DETERMINISTIC};
  choices[1] = {.algo = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, .determinism = CUDNN_DETERMINISTIC};
  *count = std::getenv("DECLINE") ? 1 : 2;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t, cudnnTensorDescriptor_t,
                                                      cudnnFilterDescriptor_t, cudnnConvolutionDescriptor_t,
                                                      cudnnTensorDescriptor_t, cudnnConvolutionFwdAlgo_t,
                                                      size_t* bytes) {
  *bytes = 0;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t, const void*, cudnnTensorDescriptor_t x, const void*,
                                      cudnnFilterDescriptor_t weights, const void*,
                                      cudnnConvolutionDescriptor_t operation,
                                      cudnnConvolutionFwdAlgo_t algorithm, void*, size_t, const void*,
                                      cudnnTensorDescriptor_t, void*) {
  int n = 0, c = 0, h = 0, w = 0;
  const cudnnStatus_t status = cudnnGetConvolution2dForwardOutputDim(operation, x, weights, &n, &c, &h, &w);
  std::printf("convolution %d gives %dx%dx%dx%d\n", algorithm, n, c, h, w);
  std::fflush(stdout);
  return status;
}
