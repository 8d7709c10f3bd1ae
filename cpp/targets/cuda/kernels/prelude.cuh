// The start of every module that NVRTC compiles. simulator/prelude.cuh defines the same names for the host.
//
// A kernel is a struct: its fields are its parameters, and run() is its body. One that uses barriers or
// shuffles has a member type Shared, its shared memory, which run() is given.
#pragma once

namespace sardonyx::cuda::kernels {

// Every access to device memory goes through these, which is how the simulator checks it.
template <class T>
const T& global(const T* address) {
  __builtin_assume(__isGlobal(address));
  return *address;
}

template <class T>
T& writable_global(T* address) {
  __builtin_assume(__isGlobal(address));
  return *address;
}

// What another block of the same launch has written, which this one's cache may not have.
template <class T>
T fresh_global(const T* address) {
  return __ldcg(address);
}

inline float fused_multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
inline double fused_multiply_add(double a, double b, double c) { return fma(a, b, c); }

// Left to itself (0), ptxas may spill registers so that more blocks fit a multiprocessor.
template <class Kernel>
constexpr int kResidentBlocks = requires {
  Kernel::kNeedsAllRegisters;
}
? 1 : 0;

template <class Kernel>
__forceinline__ void enter(const Kernel& kernel) {
  if constexpr (requires { typename Kernel::Shared; }) {
    __shared__ typename Kernel::Shared shared;
    kernel.run(shared);
  } else {
    kernel.run();
  }
}

}  // namespace sardonyx::cuda::kernels

#define SARDONYX_KERNEL(name, words, ...)                                                         \
  static_assert(sizeof(__VA_ARGS__) == 8 * words, "the host lists other fields than the kernel"); \
  extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks<__VA_ARGS__>)            \
      name(const __grid_constant__ __VA_ARGS__ kernel) {                                          \
    enter(kernel);                                                                                \
  }
