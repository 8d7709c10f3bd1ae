#include "targets/cuda/simulator/machine.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "targets/cuda/kernels/shared.h"
#include "targets/cuda/simulator/fiber.h"

namespace sardonyx::cuda {
namespace {

constexpr size_t kSharedBytes = size_t{48} << 10;  // what every GPU lets a kernel declare
constexpr int64_t kCachedBytes = 64 << 10;

enum class Stop : uint8_t { Finished, Barrier, Shuffle, Fault };

struct Thread {
  Fiber fiber;
  Stop stop;
  unsigned source_lane;
  unsigned long long offered, received;
};

struct Machine {
  const SimulatedKernel* kernel;
  std::span<const Region> regions;
  std::vector<int64_t> accessed;  // bytes, by region
  bool reversed;
  SimulatedThread view;
  Fiber scheduler;
  Thread* running;
  const char* fault;
  const char* file;  // of the fault, if it is known
  unsigned line;
  Thread threads[kThreads];
  alignas(kWidestAccess) std::byte shared[kSharedBytes];
} machine;

unsigned in_order(unsigned turn, unsigned count) { return machine.reversed ? count - 1 - turn : turn; }

// These run on the fibers, whose frames may be dropped: they own nothing, and throw nothing.

void stop(Stop why) {
  machine.running->stop = why;
  machine.running->fiber.switch_to(machine.scheduler);
}

void stop_for(const char* fault) {
  machine.fault = fault;
  stop(Stop::Fault);
}

void* reach(const void* address, unsigned bytes, unsigned alignment, bool writes) {
  const auto* first = static_cast<const std::byte*>(address);
  if (reinterpret_cast<uintptr_t>(address) % alignment != 0) stop_for("made a misaligned access");
  for (const Region& region : machine.regions) {
    if (first >= region.begin && first + bytes <= region.end && (region.writable || !writes)) {
      machine.accessed[&region - machine.regions.data()] += bytes;
      return flip_address(address);
    }
  }
  stop_for(writes ? "wrote outside its outputs" : "read outside its arguments");
  return nullptr;
}

void barrier() { stop(Stop::Barrier); }

unsigned long long shuffle(unsigned long long value, unsigned source_lane) {
  machine.running->offered = value;
  machine.running->source_lane = source_lane % kWarpSize;
  stop(Stop::Shuffle);
  return machine.running->received;
}

void overrun(const char* file, unsigned line) {
  machine.file = file;
  machine.line = line;
  stop_for("indexed outside an array");
}

void run_one_thread() {
  machine.kernel->run(&machine.view);
  stop(Stop::Finished);
}

void run_every_thread() {
  for (unsigned turn = 0; turn < kThreads; ++turn) {
    machine.view.thread = in_order(turn, kThreads);
    machine.kernel->run(&machine.view);
  }
  stop(Stop::Finished);
}

// These run on the caller's stack.

[[noreturn]] void report(const char* fault) {
  fail(ErrorKind::Target, "cuda-sim: thread ", machine.view.thread, " of block ", machine.view.block,
       " of kernel ", machine.kernel->name, " ", fault,
       machine.file ? cat(" at ", machine.file, ":", machine.line) : "");
}

void resume(unsigned thread) {
  machine.view.thread = thread;
  machine.running = &machine.threads[thread];
  machine.scheduler.switch_to(machine.running->fiber);
  if (machine.running->stop == Stop::Fault) report(machine.fault);
}

// Until it reaches a barrier or its end. Our shuffles name every lane, so lanes must stop alike.
Stop run_warp(unsigned warp) {
  const std::span lanes(machine.threads + warp * kWarpSize, kWarpSize);
  while (true) {
    for (unsigned turn = 0; turn < kWarpSize; ++turn) {
      resume(warp * kWarpSize + in_order(turn, kWarpSize));
      if (machine.running->stop != lanes[in_order(0, kWarpSize)].stop) {
        report("parted from its warp at a barrier or a shuffle");
      }
    }
    if (lanes[0].stop != Stop::Shuffle) return lanes[0].stop;
    for (Thread& lane : lanes) lane.received = lanes[lane.source_lane].offered;
  }
}

void run_cooperating_block() {
  std::memset(machine.shared, 0xff, machine.kernel->shared_bytes);  // NaN in every float type
  for (Thread& thread : machine.threads) thread.fiber.start(run_one_thread);
  for (Stop first = Stop::Barrier; first == Stop::Barrier;) {
    first = run_warp(in_order(0, kWarps));
    for (unsigned turn = 1; turn < kWarps; ++turn) {
      if (run_warp(in_order(turn, kWarps)) != first) report("parted from its block at a barrier");
    }
  }
}

}  // namespace

int64_t run_grid(const SimulatedKernel& kernel, unsigned blocks, const void* parameters,
                 std::span<const Region> regions, bool reversed) {
  machine.kernel = &kernel;
  machine.regions = regions;
  machine.accessed.assign(regions.size(), 0);
  machine.reversed = reversed;
  machine.view = {0, 0, parameters, machine.shared, reach, barrier, shuffle, overrun};
  machine.file = nullptr;
  if (kernel.shared_bytes > kSharedBytes) report("has more shared memory than a GPU allows");
  for (unsigned turn = 0; turn < blocks; ++turn) {
    machine.view.block = in_order(turn, blocks);
    if (kernel.cooperates) {
      run_cooperating_block();
    } else {
      machine.threads[0].fiber.start(run_every_thread);
      resume(0);
    }
  }
  int64_t traffic = 0;
  for (size_t i = 0; i < regions.size(); ++i) {
    const int64_t size = regions[i].end - regions[i].begin;
    traffic += size <= kCachedBytes ? std::min(size, machine.accessed[i]) : machine.accessed[i];
  }
  return traffic;
}

}  // namespace sardonyx::cuda
