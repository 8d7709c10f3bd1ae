// What a simulated kernel sees of the simulator. Both the engine and the kernels compile this.
#pragma once

namespace sardonyx::cuda {

struct SimulatedThread {
  unsigned thread;
  unsigned block;
  const void* parameters;
  void* shared;

  // Each of these ends the launch, and does not return, if the kernel has done wrong.
  void* (*reach)(const void* device_address, unsigned bytes, unsigned alignment, bool writes);
  void (*barrier)();
  unsigned long long (*shuffle)(unsigned long long value, unsigned source_lane);
  void (*overrun)(const char* file, unsigned line);
};

// What a module exports for each kernel.
struct SimulatedKernel {
  const char* name;
  void (*run)(const SimulatedThread*);
  unsigned shared_bytes;
  bool cooperates;  // whether it has barriers or shuffles, so that each thread needs a stack
};

}  // namespace sardonyx::cuda
