// The part of CUDA C++ that our kernels use, for a host compiler: the counterpart of kernels/prelude.cuh.
#pragma once

#include "targets/cuda/simulator/interface.h"

// NOLINTBEGIN: the names are CUDA's.
static const sardonyx::cuda::SimulatedThread* simulated;

struct SimulatedIndex {
  unsigned x;
};
#define threadIdx (SimulatedIndex{simulated->thread})
#define blockIdx (SimulatedIndex{simulated->block})

inline void __syncthreads() { simulated->barrier(); }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long long>(a) * b >> 32; }

inline unsigned __shfl_sync(unsigned, unsigned value, int lane) { return simulated->shuffle(value, lane); }
inline unsigned __shfl_xor_sync(unsigned, unsigned value, int mask) {
  return simulated->shuffle(value, simulated->thread ^ mask);
}
inline unsigned __shfl_up_sync(unsigned, unsigned value, unsigned delta) {
  const unsigned lane = simulated->thread % 32;
  return simulated->shuffle(value, lane < delta ? lane : lane - delta);
}

inline unsigned long long atomicCAS(unsigned long long* address, unsigned long long expected,
                                    unsigned long long desired) {
  const unsigned long long found = *address;
  if (found == expected) *address = desired;
  return found;
}

inline unsigned atomicInc(unsigned* address, unsigned last) {
  const unsigned found = *address;
  *address = found >= last ? 0 : found + 1;
  return found;
}
inline void __threadfence() {}

// -fsanitize=bounds calls this for a bad index into any array: shared, local or a parameter.
struct SourceLocation {
  const char* file;
  unsigned line;
};
extern "C" void __ubsan_handle_out_of_bounds_abort(void* location, void*) {
  simulated->overrun(static_cast<SourceLocation*>(location)->file,
                     static_cast<SourceLocation*>(location)->line);
}
// NOLINTEND

namespace sardonyx::cuda::kernels {

template <class T>
const T& global(const T* address) {
  return *static_cast<const T*>(simulated->reach(address, sizeof(T), alignof(T), false));
}

template <class T>
T& writable_global(T* address) {
  return *static_cast<T*>(simulated->reach(address, sizeof(T), alignof(T), true));
}

template <class T>
T fresh_global(const T* address) {
  return global(address);
}

inline float fused_multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fused_multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }

template <class Kernel>
void enter(const SimulatedThread* thread) {
  simulated = thread;
  const Kernel& kernel = *static_cast<const Kernel*>(thread->parameters);
  if constexpr (requires { typename Kernel::Shared; }) {
    kernel.run(*static_cast<typename Kernel::Shared*>(thread->shared));
  } else {
    kernel.run();
  }
}

template <class Kernel>
constexpr SimulatedKernel simulate(const char* name) {
  if constexpr (requires { typename Kernel::Shared; }) {
    return {name, enter<Kernel>, sizeof(typename Kernel::Shared), true};
  } else {
    return {name, enter<Kernel>, 0, false};
  }
}

}  // namespace sardonyx::cuda::kernels

#define SARDONYX_KERNEL(name, words, ...)                                                         \
  static_assert(sizeof(__VA_ARGS__) == 8 * words, "the host lists other fields than the kernel"); \
  extern "C" __attribute__((visibility("default"))) const SimulatedKernel name = simulate<__VA_ARGS__>(#name);
