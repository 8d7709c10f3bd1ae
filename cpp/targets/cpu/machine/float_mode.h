// The thread's floating-point control and status.
#pragma once

#include <cstdint>

namespace sardonyx::cpu {

// Kernels always compute in IEEE's default mode (to nearest, with subnormals, no traps), so that every thread
// gives the same bits whatever another library has set. The caller then gets its own mode and flags back.
class FloatMode {
 public:
#if defined(__x86_64__)
  void enter() {
    control_ = __builtin_ia32_stmxcsr();
    if ((control_ & ~kFlags) != kDefault) __builtin_ia32_ldmxcsr(kDefault);
  }
  void leave() const noexcept {
    if (__builtin_ia32_stmxcsr() != control_) __builtin_ia32_ldmxcsr(control_);
  }

 private:
  static constexpr uint32_t kFlags = 0x3f;
  static constexpr uint32_t kDefault = 0x1f80;
  uint32_t control_ = kDefault;
#elif defined(__aarch64__)
  void enter() {
    asm volatile("mrs %0, fpcr\n mrs %1, fpsr" : "=r"(control_), "=r"(status_));
    if (control_ != 0) asm volatile("msr fpcr, xzr");
  }
  void leave() const noexcept {
    if (control_ != 0) asm volatile("msr fpcr, %0" : : "r"(control_));
    asm volatile("msr fpsr, %0" : : "r"(status_));
  }

 private:
  uint64_t control_ = 0;
  uint64_t status_ = 0;
#else
  void enter() {}
  void leave() const noexcept {}
#endif
};

}  // namespace sardonyx::cpu
