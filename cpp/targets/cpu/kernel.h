// What a CPU kernel is given, and how its file makes it known to the target.
#pragma once

#include <memory>
#include <typeinfo>

#include "runtime/target.h"
#include "targets/cpu/machine/machine.h"

namespace sardonyx::cpu {

using runtime::Argument;
using runtime::Launch;

struct ScratchMemory {
  std::byte* slabs;
  size_t slab_pitch;
  std::byte* shared;
};

// An array in a command's scratch memory, or one in each thread's slab.
template <class T = std::byte>
struct Scratch {
  size_t offset = 0;
  bool is_shared = true;
  T* in(const ScratchMemory& memory, int64_t thread = 0) const {
    return reinterpret_cast<T*>((is_shared ? memory.shared : memory.slabs + thread * memory.slab_pitch) +
                                offset);
  }
};

struct ScratchLayout : runtime::ScratchSize {
  template <class T = std::byte>
  Scratch<T> add(int64_t count, int64_t threads = 1) {
    constexpr size_t kUnit = 2 * kAlignment;  // neighbouring lines are fetched in pairs
    size_t& bytes = threads > 1 ? slab : shared;
    if (threads > 1) slabs = std::max<size_t>(slabs, threads);
    return {std::exchange(bytes, bytes + (count * sizeof(T) + kUnit - 1) / kUnit * kUnit), threads <= 1};
  }
};

class Command : public runtime::Command {
 public:
  void run(runtime::Stream&, std::byte* scratch, size_t least_pitch) final {
    const size_t pitch = std::max(layout_.slab, least_pitch);
    execute({scratch, pitch, scratch + layout_.slabs * pitch});
  }
  runtime::ScratchSize scratch_size() const final { return layout_; }

 protected:
  ScratchLayout layout_;

 private:
  virtual void execute(const ScratchMemory& scratch) = 0;
};

// A command that calls body(scratch).
template <class Body>
std::unique_ptr<runtime::Command> make_command(const ScratchLayout& layout, Body body) {
  struct Closure final : Command {
    Closure(const ScratchLayout& layout, Body&& body) : body(std::move(body)) { layout_ = layout; }
    void execute(const ScratchMemory& scratch) override { body(scratch); }
    Body body;
  };
  return std::make_unique<Closure>(layout, std::move(body));
}

class Kernel : public runtime::Kernel {
 public:
  explicit Kernel(Machine machine) : machine_(std::move(machine)) {}

 protected:
  const Machine machine_;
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
