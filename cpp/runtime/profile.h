// What a run did, kernel by kernel: the data behind explain() and profile().
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "runtime/target.h"

namespace sardonyx::runtime {

struct Event {
  int64_t identity;  // equal for the launches of one kernel, as in a loop
  std::string kernel;
  std::string detail;
  std::string device;
  std::string inputs;
  std::string outputs;
  std::vector<std::string> functions;  // of its program
  std::vector<std::string> origins;
  double start;     // seconds since the run began
  double duration;  // seconds
  double flops;     // of the usual algorithm, for products; 0 for the rest
};

class Profile {
 public:
  using Clock = std::chrono::steady_clock;

  // `kernel` is null for work on the host.
  void add_kernel(const ir::Node& node, const Kernel* kernel, const Command* command, const Launch& launch,
                  Device device, Clock::time_point start);
  void add_step(const void* identity, const std::string& label, std::string origin, Clock::time_point start);
  std::vector<Event> events;

 private:
  Event timed(const void* identity, Clock::time_point start) const;

  Clock::time_point began_ = Clock::now();
};

}  // namespace sardonyx::runtime
