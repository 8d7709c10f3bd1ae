// What a primitive's host code talks to: it asks for scratch memory, kernels and library calls.
//
// Which kernel fits depends on sizes, strides and alignment. So the same code is also run as a rehearsal, on
// addresses that are aligned as a run's usually are, to learn what to compile ahead and how much scratch it
// takes.
#pragma once

#include <memory>
#include <optional>

#include "targets/cuda/gpu.h"
#include "targets/cuda/walk.h"

namespace sardonyx::cuda {

using runtime::Launch;
class Stream;

struct Settings {
  // Switches for tests and for finding faults, from the environment.
  bool use_libraries = true;  // SARDONYX_CUDA_LIBRARIES=0
  bool wide_indices = false;  // SARDONYX_CUDA_INDEX_BITS=64

  bool allows_tf32 = false;

  static Settings from_environment();
};

// Queues one piece of work again. False if that can no longer be done as it was.
using Replay = std::function<bool(Stream&)>;

class Dispatch {
 public:
  // Without a stream it is a rehearsal. What does not fit in `arena` is allocated.
  Dispatch(Gpu& gpu, Settings settings, const Launch& launch, Stream* stream,
           std::span<std::byte> arena = {});

  // Of positions and offsets: 32 bits, unless an argument or a count given to expect() is too large.
  std::string_view index_type() const { return wide_ ? "Word" : "int"; }
  bool is_wide() const { return wide_; }
  void expect(double count);

  void allow(const Argument& argument, bool writable);  // memory beyond the launch's own
  std::byte* scratch(size_t bytes);                     // lasts for the work of this dispatch
  Argument scratch(DType dtype, const Shape& shape);
  // The `fault` and `site` fields of a Lookup. `origin` is named in the error.
  void add_fault_site(Part& part, const std::shared_ptr<const std::string>& origin);

  void launch(std::string_view file, const Part& kernel, int64_t blocks);
  void launch_threads(std::string_view file, const Part& kernel, int64_t threads) {
    launch(file, kernel, divide_up(threads, kThreads));
  }
  void copy_bytes(std::byte* to, const std::byte* from, size_t bytes);

  bool has_library(Library library) const {
    return settings_.use_libraries && gpu_.driver.has_library(library);
  }
  bool call(Gemm gemm);  // false if the library declines
  bool call(Convolution convolution);

  // What a rehearsal found.
  std::vector<Instance> instances;
  std::vector<std::string> steps;
  size_t scratch_bytes = 0;
  // What a run queued, if the same addresses would queue the same again.
  std::optional<std::vector<Replay>> recording{std::in_place};

 private:
  bool queue(Replay work);

  Gpu& gpu_;
  Settings settings_;
  Stream* stream_;
  std::span<std::byte> arena_;
  bool wide_;
  std::vector<Region> regions_;
  std::vector<std::shared_ptr<Buffer>> scratch_;
};

// The launch at a rehearsal's addresses, where each Argument::first is the offset in its storage.
Dispatch rehearse(const class Kernel& kernel, Launch launch);

// A primitive's kernel. The target sets `gpu` and `settings`.
class Kernel : public runtime::Kernel {
 public:
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const final;
  virtual void enqueue(const Launch& launch, Dispatch& dispatch) const = 0;
  // Once, before the first run: the place to upload a form of a constant.
  virtual void upload(Stream& /*stream*/) {}

  Gpu* gpu = nullptr;
  Settings settings;
};

// At namespace scope: `const Registration map_kernel(typeid(ir::Map), make_kernel<MapKernel>);`.
struct Registration {
  using Factory = std::unique_ptr<Kernel> (*)(const ir::Node&);
  using Accepts = bool (*)(const ir::Primitive&, const ir::Values& inputs);
  Registration(const std::type_info& primitive, Factory factory, Accepts accepts = nullptr);
};

template <class K>
std::unique_ptr<Kernel> make_kernel(const ir::Node& node) {
  return std::make_unique<K>(node);
}

}  // namespace sardonyx::cuda
