// What a primitive's host code talks to: it asks for scratch memory, kernels and library calls.
//
// Nothing runs here. The answer is a list of steps on placeholders (see placeholder.h), which depends on
// sizes, strides and alignment alone.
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
  bool use_graphs = true;     // SARDONYX_CUDA_GRAPHS=0
  bool wide_indices = false;  // SARDONYX_CUDA_INDEX_BITS=64

  bool allows_tf32 = false;

  static Settings from_environment();
};

// Whether its elements lie too far apart for offsets of 32 bits.
bool has_wide_span(const Argument& argument);

// A problem with its tensors' addresses.
struct Call {
  void set(Problem::Role role, const Argument& argument);

  Problem problem;
  std::array<std::byte*, Problem::kRoles> addresses{};
};

struct Step {
  std::string label;
  Work work;
  std::vector<size_t> pointers;     // among its words
  std::optional<Instance> missing;  // a kernel that is not loaded yet
};

// How a node is computed at one set of sizes.
struct Recipe {
  std::vector<Step> steps;
  std::vector<Region> regions;
  size_t scratch_bytes = 0;
  std::vector<std::string> refusals;          // why a library does not do it, or not all of it
  std::shared_ptr<const std::string> origin;  // of a node that may leave an IndexFault

  std::string describe() const;
  void load_kernels(Functions& functions);
};

class Dispatch {
 public:
  Dispatch(Gpu& gpu, Settings settings, const Launch& launch);

  // Of positions and offsets: 32 bits, unless an argument or a count given to expect() is too large.
  std::string_view index_type() const { return wide_ ? "Word" : "int"; }
  bool is_wide() const { return wide_; }
  void expect(double count);

  void allow(const Argument& argument, bool writable);  // memory beyond the launch's own
  std::byte* scratch(size_t bytes);                     // lasts for the work of this dispatch
  Argument scratch(DType dtype, const Shape& shape);
  std::byte* tickets();  // those of StreamState
  // The `fault` and `site` fields of a Lookup. `origin` is named in the error.
  void add_fault_site(Part& part, const std::shared_ptr<const std::string>& origin);

  void launch(std::string_view file, const Part& kernel, int64_t blocks);
  void launch_threads(std::string_view file, const Part& kernel, int64_t threads) {
    launch(file, kernel, divide_up(threads, kThreads));
  }
  bool call(const Call& call);  // false if the library declines, which explain() then says
  void note_refusal(Library library, std::string_view reason);

  // Runs `steps`, and takes back all that it asked for if it gives false.
  bool attempt(const std::function<bool()>& steps);

  const Settings settings;
  Recipe recipe;

 private:
  std::byte* state();

  Gpu& gpu_;
  bool wide_;
};

// A primitive's kernel. The target sets `gpu` and `settings`.
class Kernel : public runtime::Kernel {
 public:
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const final;
  virtual void enqueue(const Launch& launch, Dispatch& dispatch) const = 0;
  // Once, before the first run: the place to upload a form of a constant.
  virtual void upload(Stream& /*stream*/) {}

  // For arguments that are misaligned by so many bytes each, in the order of inputs, outputs and operands.
  Recipe recipe_for(Launch launch, std::span<const int64_t> misalignments) const;

  Gpu* gpu = nullptr;
  Settings settings;
};

// What they are when each storage starts aligned, as all but a caller's own do.
std::vector<int64_t> usual_misalignments(const Launch& launch);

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
