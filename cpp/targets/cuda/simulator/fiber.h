// A stack of its own for each simulated thread, so that it can stop at a barrier.
#pragma once

#include <cstddef>

#if !defined(__x86_64__) || !defined(__ELF__)
#include <ucontext.h>
#define SARDONYX_FIBERS_USE_UCONTEXT
#endif

namespace sardonyx::cuda {

class Fiber {
 public:
  // Makes the next switch to this fiber call `entry`, which must not return. Whatever it was doing is
  // dropped.
  void start(void (*entry)());
  // Stops this fiber, which is the running one, and continues the other.
  void switch_to(Fiber& other);

 private:
  std::byte* stack_ = nullptr;  // never freed
#ifdef SARDONYX_FIBERS_USE_UCONTEXT
  ucontext_t context_{};
#else
  void* top_ = nullptr;
#endif
};

}  // namespace sardonyx::cuda
