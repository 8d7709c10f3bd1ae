#include "targets/cuda/stream.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "targets/cpu/elementwise/copy.h"
#include "targets/cuda/primitives/map.h"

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

void Stream::enter() { outer_.push_back(std::exchange(current, this)); }

void Stream::leave() noexcept {
  current = outer_.back();
  outer_.pop_back();
  if (outer_.empty()) abandon();
}

Stream* Stream::entered(const Gpu& gpu) { return current && &current->gpu_ == &gpu ? current : nullptr; }

// After a run that failed, whose inputs are about to be freed.
void Stream::abandon() noexcept {
  sites_.clear();
  try {
    wait();
  } catch (const std::exception&) {
    // The run's own error is the one to report.
  }
}

Queue& Stream::queue() {
  if (!std::exchange(busy_, true)) gpu_.memory.mark_busy(*channel_.queue);
  return *channel_.queue;
}

void Stream::wait() {
  if (!busy_) return;
  // A queue that fails has no work left either.
  const std::shared_ptr<void> finally(nullptr, [this](void*) {
    busy_ = false;
    staged_ = 0;
    gpu_.memory.mark_idle(*channel_.queue);
  });
  channel_.queue->wait();
}

int64_t Stream::add_fault_site(const std::shared_ptr<const std::string>& origin) {
  if (sites_.empty()) {
    const IndexFault none{};
    upload(reinterpret_cast<const std::byte*>(&none), fault(), sizeof none);
  }
  const auto known = std::find(sites_.begin(), sites_.end(), origin);
  if (known != sites_.end()) return known - sites_.begin() + 1;
  sites_.push_back(origin);
  return std::ssize(sites_);
}

void Stream::synchronize() {
  const auto sites = std::exchange(sites_, {});
  IndexFault found{};
  if (!sites.empty()) download(fault(), reinterpret_cast<std::byte*>(&found), sizeof found);
  wait();
  if (found.site == 0) return;
  Error error(ErrorKind::Input,
              cat("expected an index from ", -found.extent, " to ", found.extent - 1, ", got ", found.index));
  if (const std::string& origin = *sites[found.site - 1]; !origin.empty()) error.locate(origin);
  throw error;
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
    queue().set_mark(piece % Queue::kMarks);
  };
  request(0);
  for (int64_t piece = 0; piece < pieces; ++piece) {
    if (piece + 1 < pieces) request(piece + 1);
    queue().wait_for_mark(piece % Queue::kMarks);
    std::memcpy(to + start_of(piece), channel_.stages[piece % Queue::kMarks], size_of_piece(piece));
  }
  wait();
}

void Stream::copy_on_device(const Tensor& from, const Tensor& to) {
  const Launch launch{{argument_of(from)}, {argument_of(to)}};
  Dispatch dispatch(gpu_, settings_, launch, this);
  enqueue_copy(dispatch, launch.inputs[0], launch.outputs[0]);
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
