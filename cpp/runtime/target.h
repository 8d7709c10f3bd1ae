// What the engine asks of a back end. A target knows primitives, and neither operators nor opsets.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/tensor.h"
#include "ir/builder.h"

namespace sardonyx::runtime {

// An ir::Value with this run's sizes and address. It lies inside its storage; nothing is promised about
// the bytes around it, or about alignment beyond the element's own.
struct Argument {
  DType dtype = DType::Undefined;  // Undefined for an absent input
  Shape shape;
  Shape strides;              // in elements
  std::byte* data = nullptr;  // the element whose indices are all zero, in the target's memory
  // Only for a program's operand: there is no memory, and each element is `first` plus its offset.
  bool is_index = false;
  int64_t first = 0;  // the view's offset in its storage
};

// The fields of an ir::Node, as they are in one run. Outputs overlap no input and no operand.
struct Launch {
  std::vector<Argument> inputs;
  std::vector<Argument> outputs;
  std::vector<Argument> operands;
  Shape sizes;
};

// What a stream remembers of a stretch of commands, to start them sooner when they come again.
class Recording {
 public:
  virtual ~Recording() = default;
};

// An ordered queue of work. Each concurrent run has its own.
class Stream {
 public:
  virtual ~Stream() = default;
  // Ends a stretch of commands, which a stream may hold back until then. The same stretch of a later run
  // comes with the same recording. Returns a warning for the user, or nothing.
  virtual std::string flush(std::unique_ptr<Recording>& /*recording*/) { return {}; }
  // Between tensors of one dtype and shape, with any strides, each on the host or on this target. Host
  // memory has been read or written when it returns.
  virtual void copy(const Tensor& from, const Tensor& to) = 0;
  // Waits for the queued work, and raises any error that it met.
  virtual void synchronize() {}
  // Bracket a run, on its thread: the place to set a context or the floating-point mode.
  virtual void enter() {}
  virtual void leave() noexcept {}
  // Calls `body` on ranges that cover [0, count), on the host threads that it has. `grain` is the least that
  // is worth handing to another thread.
  virtual void split(int64_t count, int64_t /*grain*/, const std::function<void(int64_t, int64_t)>& body) {
    body(0, count);
  }
};

// A slab for each of some threads, and then what they share. A plan's commands space their slabs alike where
// they can, so that each stays in its own core's cache from one command to the next.
struct ScratchSize {
  size_t shared = 0;
  size_t slab = 0;
  size_t slabs = 0;

  size_t bytes(size_t least_pitch) const { return slabs * std::max(slab, least_pitch) + shared; }
};

// One node at one set of sizes, with its algorithm, blocking and scratch memory settled.
class Command {
 public:
  virtual ~Command() = default;
  // On the addresses that its Launch has now; one run at a time. The executor adds the node's name to errors.
  virtual void run(Stream& stream, std::byte* scratch, size_t least_pitch) = 0;
  // Of the target's memory, aligned and uninitialised.
  virtual ScratchSize scratch_size() const = 0;
  // What it does, in a few words, for explain().
  virtual std::string describe() const { return {}; }
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  // May be called from many threads at once, but not when every output is empty. The launch outlives the
  // command and keeps its sizes; its addresses come later, and change from run to run.
  virtual std::unique_ptr<Command> prepare(const Launch& launch) const = 0;
  // Whether it keeps its own form of a constant input, whose Argument then has no data.
  virtual bool holds_input(size_t /*index*/) const { return false; }
  // The arithmetic of a primitive that only its target knows, for profile().
  virtual std::optional<double> flops(const Launch& /*launch*/) const { return {}; }
};

class Target {
 public:
  virtual ~Target() = default;
  virtual Device device() const = 0;
  virtual int threads() const { return 1; }

  // Whether it has a kernel for one of the primitives of ir/fused/ on these inputs.
  virtual bool accepts(const ir::Primitive& primitive, const ir::Values& inputs) const = 0;
  // The byte types of A and B that it multiplies quickest, if it has a preference.
  virtual std::optional<ir::ByteTypes> preferred_bytes() const { return {}; }
  // The last pass: a target may merge nodes into primitives of its own. A Builder is current.
  virtual void rewrite(ir::Graph& /*graph*/) const {}
  // One kernel per node. The nodes outlive the kernels. Sizes that are not static come with each launch:
  // a kernel may look at Dim::hint() to choose what is fastest, but must be right for all.
  virtual std::vector<std::unique_ptr<Kernel>> compile(std::span<const ir::Node* const> nodes) = 0;

  // The buffer may outlive the target, and may be dropped while queued work still uses it.
  virtual std::shared_ptr<Buffer> allocate(size_t bytes) = 0;
  virtual std::unique_ptr<Stream> create_stream() = 0;
  // Gives cached memory back.
  virtual void trim() {}
};

// Outside any plan: prepares and runs one launch. Returns the command's description.
std::string run_once(Target& target, const Kernel& kernel, const Launch& launch);

struct TargetInfo {
  std::string name;
  bool available = false;
  std::string detail;  // what it is, or why it cannot be had
};

// How coarsely the factors of a float32 MatMul or Conv may be rounded, where that is quicker.
enum class MatmulPrecision : uint8_t { Float32, Tf32, BFloat16 };

struct TargetOptions {
  int index = 0;    // the n of "cuda:n"
  int threads = 0;  // 0: as many as the process may use
  MatmulPrecision matmul_precision = MatmulPrecision::Float32;
};

// One at namespace scope makes a target known.
struct TargetRegistration {
  TargetRegistration(std::string name, std::function<TargetInfo()> probe,
                     std::function<std::shared_ptr<Target>(const TargetOptions&)> create);
};

std::vector<TargetInfo> list_targets();
// "cpu", "cuda:1"; in any letter case. TargetError if it is unknown or unavailable.
std::shared_ptr<Target> create_target(std::string_view name, int threads = 0,
                                      MatmulPrecision matmul_precision = MatmulPrecision::Float32);

}  // namespace sardonyx::runtime
