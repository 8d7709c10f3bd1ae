#include "targets/cuda/stream.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "targets/cpu/elementwise/copy.h"
#include "targets/cuda/primitives/map.h"
#include "targets/cuda/replay.h"

namespace sardonyx::cuda {
namespace {

thread_local Stream* current = nullptr;

Argument argument_of(const Tensor& tensor) {
  return {tensor.dtype, tensor.shape, tensor.strides, tensor.data};
}

}  // namespace

Stream::~Stream() {
  abandon();
  gpu_.return_channel(std::move(channel_));
}

void Stream::enter() {
  outer_.push_back(std::exchange(current, this));
  MemoryPool::queue_of_thread = channel_.queue;
}

void Stream::leave() noexcept {
  current = outer_.back();
  MemoryPool::queue_of_thread = current ? current->channel_.queue : nullptr;
  outer_.pop_back();
  if (outer_.empty()) abandon();
}

Stream* Stream::entered(const Gpu& gpu) { return current && &current->gpu_ == &gpu ? current : nullptr; }

// After a run that failed, whose commands may be gone and whose inputs are about to be freed.
void Stream::abandon() noexcept {
  held_.clear();
  try {
    wait();
  } catch (const std::exception&) {
    // The run's own error is the one to report.
  }
  fault_.reset();
}

std::shared_ptr<Buffer> Stream::allocate(size_t bytes) {
  follows_default_stream_ = false;
  return gpu_.memory.allocate(bytes, channel_.queue);
}

// On the default stream, other libraries may still be making a feed, or reading a result whose memory has
// come back.
Queue& Stream::busy_queue() {
  Queue& queue = *channel_.queue;
  const bool was_busy = std::exchange(busy_, true);
  if (!was_busy) gpu_.memory.mark_busy(queue);
  if (!std::exchange(follows_default_stream_, true) || !was_busy) queue.follow_default_stream();
  if (!was_busy && !std::exchange(channel_.is_clean, false)) queue.clear(state(), sizeof(StreamState));
  return queue;
}

Queue& Stream::queue() {
  Queue& queue = busy_queue();
  for (const Work* work : std::exchange(held_, {})) queue.submit(*work);
  return queue;
}

void Stream::hold(const Work& work) {
  busy_queue();
  held_.push_back(&work);
}

std::string Stream::flush(std::unique_ptr<runtime::Recording>& recording) {
  if (held_.empty()) return {};
  if (held_.size() == 1 || !settings_.use_graphs) return queue(), std::string();
  if (!recording) recording = std::make_unique<Recording>();
  std::string warning = static_cast<Recording&>(*recording).submit(*channel_.queue, held_);
  held_.clear();
  return warning;
}

void Stream::watch(const std::shared_ptr<const std::string>& origin) {
  if (std::ranges::count(sites_, origin) == 0) sites_.push_back(origin);
}

// The record of a fault comes back with the same wait.
void Stream::wait() {
  const auto sites = std::exchange(sites_, {});
  if (!busy_) return;
  // A queue that fails has no work left either.
  const std::shared_ptr<void> finally(nullptr, [this](void*) {
    busy_ = false;
    staged_ = 0;
    gpu_.memory.mark_idle(*channel_.queue);
  });
  if (!sites.empty()) queue().download(channel_.fault_on_host, state(), sizeof(IndexFault));
  queue().wait();
  channel_.is_clean = true;
  if (!sites.empty()) note_fault(sites);
}

void Stream::note_fault(std::span<const std::shared_ptr<const std::string>> sites) {
  IndexFault found{};
  std::memcpy(&found, channel_.fault_on_host, sizeof found);
  if (found.site == 0) return;
  channel_.is_clean = false;
  if (fault_) return;
  fault_.emplace(ErrorKind::Input, cat("expected an index from ", -found.extent, " to ", found.extent - 1,
                                       ", got ", found.index));
  for (const auto& origin : sites) {
    if (reinterpret_cast<uintptr_t>(origin.get()) == found.site && !origin->empty()) fault_->locate(*origin);
  }
}

void Stream::synchronize() {
  wait();
  if (const std::optional<Error> fault = std::exchange(fault_, {})) throw Error(*fault);
}

void Stream::next_stage() {
  queue().set_mark(stage_);
  stage_ = (stage_ + 1) % Queue::kMarks;
  staged_ = 0;
  queue().wait_for_mark(stage_);
}

void Stream::upload(const std::byte* from, std::byte* to, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    if (staged_ == Channel::kStageBytes) next_stage();
    const size_t piece = std::min(bytes - done, Channel::kStageBytes - staged_);
    std::byte* pinned = channel_.stages[stage_] + staged_;
    std::memcpy(pinned, from + done, piece);
    queue().upload(to + done, pinned, piece);
    staged_ += divide_up(piece, kAlignment) * kAlignment;
    done += piece;
  }
}

// The queue runs in order, so uploads have read a stage before a download writes it. Each piece crosses the
// bus while the one before it is copied out.
void Stream::download(const std::byte* from, std::byte* to, size_t bytes) {
  const int64_t pieces = divide_up(bytes, Channel::kStageBytes);
  const auto start_of = [](int64_t piece) { return piece * Channel::kStageBytes; };
  const auto size_of_piece = [&](int64_t piece) {
    return std::min(Channel::kStageBytes, bytes - start_of(piece));
  };
  const auto request = [&](int64_t piece) {
    queue().download(channel_.stages[piece % Queue::kMarks], from + start_of(piece), size_of_piece(piece));
    if (piece + 1 < pieces) queue().set_mark(piece % Queue::kMarks);
  };
  request(0);
  for (int64_t piece = 0; piece < pieces; ++piece) {
    if (piece + 1 < pieces) {
      request(piece + 1);
      queue().wait_for_mark(piece % Queue::kMarks);
    } else {
      wait();
    }
    std::memcpy(to + start_of(piece), channel_.stages[piece % Queue::kMarks], size_of_piece(piece));
  }
}

void Stream::copy_on_device(const Tensor& from, const Tensor& to) {
  if (from.is_dense() && to.is_dense()) return queue().copy(to.data, from.data, from.bytes());
  const Launch launch{{argument_of(from)}, {argument_of(to)}};
  Dispatch dispatch(gpu_, settings_, launch);
  enqueue_copy(dispatch, launch.inputs[0], launch.outputs[0]);
  dispatch.recipe.load_kernels(gpu_.functions);
  for (Step& step : dispatch.recipe.steps) {
    step.work.regions = std::make_shared<std::vector<Region>>(dispatch.recipe.regions);
    queue().submit(step.work);
  }
}

// Only dense bytes cross the bus. Each side deals with its own strides.
void Stream::copy(const Tensor& from, const Tensor& to) {
  for (const Device device : {from.device(), to.device()}) {
    ensure(device.is_host() || device == gpu_.device, "a stream of ", gpu_.device, " was given memory of ",
           device);
  }
  if (from.size() == 0) return;
  const bool from_host = from.device().is_host(), to_host = to.device().is_host();
  if (from_host == to_host) return from_host ? cpu::copy_tensor(from, to) : copy_on_device(from, to);
  if (from.is_dense() && to.is_dense()) {
    return from_host ? upload(from.data, to.data, from.bytes()) : download(from.data, to.data, from.bytes());
  }
  const bool dense_on_host = from.is_dense() ? to_host : from_host;
  const Tensor dense = Tensor::over(dense_on_host ? allocate_host(from.bytes()) : allocate(from.bytes()),
                                    from.dtype, from.shape);
  copy(from, dense);
  copy(dense, to);
}

}  // namespace sardonyx::cuda
