#include "targets/cuda/simulator/fiber.h"

#include <sys/mman.h>

#include "core/error.h"

namespace sardonyx::cuda {
namespace {

// Unoptimized kernels take a few kilobytes. The rest is for signal handlers, and is seldom touched.
constexpr size_t kStackBytes = size_t{192} << 10;
constexpr size_t kGuardBytes = size_t{64} << 10;

std::byte* allocate_stack() {
  void* block =
      mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) fail(ErrorKind::OutOfMemory, "cannot allocate a stack for a simulated thread");
  mprotect(block, kGuardBytes, PROT_NONE);
  return static_cast<std::byte*>(block) + kGuardBytes;
}

}  // namespace

#ifdef SARDONYX_FIBERS_USE_UCONTEXT

void Fiber::start(void (*entry)()) {
  if (!stack_) stack_ = allocate_stack();
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack_;
  context_.uc_stack.ss_size = kStackBytes;
  makecontext(&context_, entry, 0);
}

void Fiber::switch_to(Fiber& other) { swapcontext(&context_, &other.context_); }

#else

// swapcontext makes a system call. This saves only the six registers that a callee must keep.
extern "C" void sardonyx_switch_stacks(void** save, void* restore);
asm(R"(
  .pushsection .text
  .globl sardonyx_switch_stacks
  .hidden sardonyx_switch_stacks
  .type sardonyx_switch_stacks, @function
sardonyx_switch_stacks:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");

__attribute__((no_sanitize("address"))) void Fiber::start(void (*entry)()) {
  constexpr int kSavedRegisters = 6;
  if (!stack_) stack_ = allocate_stack();
  // Stacks that all start at the same offset in a page would share a few sets of the cache.
  const size_t stagger = reinterpret_cast<uintptr_t>(this) / sizeof(Fiber) % 64 * 64;
  void** top = reinterpret_cast<void**>(stack_ + kStackBytes - stagger);
  top[-1] = nullptr;  // the return address of `entry`
  top[-2] = reinterpret_cast<void*>(entry);
  top_ = top - 2 - kSavedRegisters;
}

void Fiber::switch_to(Fiber& other) { sardonyx_switch_stacks(&top_, other.top_); }

#endif

}  // namespace sardonyx::cuda
