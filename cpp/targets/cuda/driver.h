// The thin layer beneath the CUDA target: NVIDIA's driver and libraries, or the simulator.
//
// Everything above it is the same code on both, so the simulator tests it. Failures are TargetErrors.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "core/dtype.h"

namespace sardonyx::cuda {

// Memory that a launch may touch. The simulator holds each access to these; a GPU ignores them.
struct Region {
  const std::byte* begin;
  const std::byte* end;
  bool writable;
};

// Gives device memory, aligned to 256 bytes, that lasts for the work being queued.
using Workspace = std::function<std::byte*(size_t bytes)>;

// A batch of column-major matrices, as BLAS describes them. Distances are in elements.
struct Matrices {
  std::byte* data;
  int64_t rows;  // as stored, before any transposition
  int64_t columns;
  int64_t leading;
  int64_t batch_stride;
  bool transposed;
};

// result = a b, accumulated in the compute type.
struct Gemm {
  DType dtype;
  DType result_dtype;  // dtype or its compute type
  int64_t batch;
  Matrices a, b, result;
  bool in_tf32 = false;  // the library may round the factors to that
};

// Two-dimensional, on dense channels-last tensors of one dtype, accumulated in the compute type.
struct Convolution {
  using Pair = std::array<int, 2>;
  DType dtype;
  int batch, channels, filters, groups;
  Pair size, kernel, positions, pads, strides, dilations;
  std::byte* x;
  std::byte* weights;
  std::byte* result;
  bool accumulates;  // adds to what `result` holds, before rounding
  bool in_tf32 = false;
};

// A stream. Calls return before their work is done, so host memory must be pinned, and left alone until then.
class Queue {
 public:
  static constexpr int kMarks = 2;

  virtual ~Queue() = default;
  virtual void upload(std::byte* to, const std::byte* pinned, size_t bytes) = 0;
  virtual void download(std::byte* pinned, const std::byte* from, size_t bytes) = 0;
  virtual void copy(std::byte* to, const std::byte* from, size_t bytes) = 0;
  virtual void launch(void* function, unsigned blocks, std::span<const int64_t> parameters,
                      std::span<const Region> regions) = 0;
  // These two return false, having queued nothing, where the library is absent or declines.
  virtual bool multiply(const Gemm& gemm, const Workspace& workspace) = 0;
  virtual bool convolve(const Convolution& convolution, const Workspace& workspace) = 0;

  virtual void set_mark(int mark) = 0;
  virtual void wait_for_mark(int mark) = 0;  // at once, if it was never set
  virtual void wait() = 0;
};

enum class Library : uint8_t { Blas, Dnn };

// One device. It lasts as long as the process, as do its queues and modules; any thread may call it.
class Driver {
 public:
  virtual ~Driver() = default;
  virtual size_t total_memory() const = 0;
  virtual bool has_library(Library library) = 0;

  virtual std::byte* allocate(size_t bytes) = 0;  // aligned to 256 bytes; null when memory has run out
  virtual void release(std::byte* data) noexcept = 0;
  virtual std::byte* allocate_pinned(size_t bytes) = 0;
  virtual Queue& create_queue() = 0;
  virtual void wait_for_all() noexcept = 0;  // a failure is left for its own queue to report

  // Everything but the source that decides what compile() returns.
  virtual std::string toolchain() const = 0;
  // The embedded file that comes first in every source.
  virtual std::string_view prelude() const = 0;
  virtual std::string compile(const std::string& source) = 0;
  virtual void* load_module(const std::string& image) = 0;
  virtual void* find_function(void* module, const std::string& name) = 0;
};

}  // namespace sardonyx::cuda
