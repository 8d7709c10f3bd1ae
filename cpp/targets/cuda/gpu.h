// What all the models on one device share. It is never destroyed: buffers may be dropped as the process ends.
#pragma once

#include <array>

#include "targets/cuda/functions.h"
#include "targets/cuda/kernels/shared.h"
#include "targets/cuda/memory.h"

namespace sardonyx::cuda {

// A queue with the memory that goes with it. They take milliseconds to make, so streams borrow them.
struct Channel {
  // Large enough for a transfer to near the bus's speed, and small enough to overlap with filling the next.
  static constexpr size_t kStageBytes = size_t{2} << 20;

  Queue* queue = nullptr;
  std::array<std::byte*, Queue::kMarks> stages{};  // pinned; each is free once its mark has been reached
  std::shared_ptr<Buffer> state;                   // a StreamState
  std::byte* fault_on_host = nullptr;              // pinned
  bool is_clean = false;                           // whether `state` is known to be zero
};

class Gpu {
 public:
  Gpu(Driver& driver, Device device)
      : driver(driver), device(device), memory(driver, device), functions(driver) {}

  Channel borrow_channel();
  void return_channel(Channel channel);

  Driver& driver;
  const Device device;
  MemoryPool memory;
  Functions functions;

 private:
  std::mutex mutex_;
  std::vector<Channel> channels_;
};

}  // namespace sardonyx::cuda
