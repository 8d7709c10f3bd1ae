// A Queue over one of the driver's streams.
#pragma once

#include "targets/cuda/driver.h"
#include "targets/cuda/nvidia/api.h"

namespace sardonyx::cuda {

class DriverQueue : public Queue {
 public:
  virtual void wait_from_any_thread() = 0;  // a failure is left for wait() to report
};

std::unique_ptr<DriverQueue> create_nvidia_queue(CUcontext context);

}  // namespace sardonyx::cuda
