#include "targets/cuda/gpu.h"

namespace sardonyx::cuda {

Channel Gpu::borrow_channel() {
  const std::lock_guard lock(mutex_);
  if (channels_.empty()) {
    Channel channel{.state = memory.allocate(sizeof(StreamState), nullptr),
                    .fault_on_host = driver.allocate_pinned(sizeof(IndexFault))};
    for (std::byte*& stage : channel.stages) stage = driver.allocate_pinned(Channel::kStageBytes);
    channel.queue = &driver.create_queue();
    return channel;
  }
  Channel channel = std::move(channels_.back());
  channels_.pop_back();
  return channel;
}

void Gpu::return_channel(Channel channel) {
  const std::lock_guard lock(mutex_);
  channels_.push_back(std::move(channel));
}

}  // namespace sardonyx::cuda
