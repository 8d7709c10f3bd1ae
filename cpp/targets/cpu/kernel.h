// What a CPU kernel is given, and how its file makes it known to the target.
#pragma once

#include <memory>
#include <typeinfo>

#include "runtime/target.h"
#include "targets/cpu/float_mode.h"
#include "targets/cpu/isa.h"
#include "targets/cpu/thread_pool.h"

namespace sardonyx::cpu {

using runtime::Argument;
using runtime::Launch;

// The instruction set and the threads of one target.
struct Machine {
  Isa isa;
  std::shared_ptr<ThreadPool> pool;
};

// For work on host tensors outside any model: chosen_isa() and all available threads.
Machine host_machine();

// Places arrays one after another, each aligned.
class ScratchLayout {
 public:
  // An array's place in any block that has the layout.
  template <class T>
  struct Part {
    size_t offset;
    T* in(std::byte* block) const { return reinterpret_cast<T*>(block + offset); }
  };

  template <class T>
  Part<T> add(int64_t count) {
    const size_t start = bytes_;
    bytes_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return {start};
  }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

// One aligned, uninitialised block for each thread, and one that they have in common.
struct Scratch {
  std::byte* data;
  size_t pitch;
  std::byte* common = nullptr;

  template <class T = std::byte>
  T* of(int thread) const {
    return reinterpret_cast<T*>(data + thread * pitch);
  }
};

class Stream final : public runtime::Stream {
 public:
  explicit Stream(Machine machine) : machine_(std::move(machine)) {}

  const Machine& machine() const { return machine_; }
  ThreadPool& pool() const { return *machine_.pool; }

  // Two separate areas, which only grow. Ask on the calling thread; each lasts until it is asked for again.
  Scratch thread_scratch(size_t bytes_each, size_t common_bytes = 0);
  std::byte* shared_scratch(size_t bytes);

  void copy(const Tensor& from, const Tensor& to) override;
  void enter() override {
    if (depth_++ == 0) caller_mode_.enter();
  }
  void leave() noexcept override {
    if (--depth_ == 0) caller_mode_.leave();
  }

 private:
  Machine machine_;
  std::shared_ptr<Buffer> thread_scratch_;
  std::shared_ptr<Buffer> shared_scratch_;
  FloatMode caller_mode_;
  int depth_ = 0;
};

class Kernel : public runtime::Kernel {
 public:
  void run(const Launch& launch, runtime::Stream& stream) const final {
    execute(launch, static_cast<Stream&>(stream));
  }

 private:
  virtual void execute(const Launch& launch, Stream& stream) const = 0;
};

// Factories are called one at a time, and may use the pool.
using KernelFactory = std::unique_ptr<runtime::Kernel> (*)(const ir::Node&, const Machine&);
using Accepts = bool (*)(const ir::Primitive&, const ir::Values& inputs);

template <class K>
std::unique_ptr<runtime::Kernel> make_kernel(const ir::Node& node, const Machine& machine) {
  return std::make_unique<K>(node, machine);
}

// At namespace scope: `const KernelRegistration registration(typeid(ir::Map), make_kernel<MapKernel>);`.
// Without `accepts`, the kernel takes all inputs.
struct KernelRegistration {
  KernelRegistration(const std::type_info& primitive, KernelFactory factory, Accepts accepts = nullptr);
};

// At namespace scope: a step of Target::rewrite. Lower orders go first.
struct RewriteRegistration {
  RewriteRegistration(int order, void (*rewrite)(ir::Graph&, const Machine&));
};

}  // namespace sardonyx::cpu
