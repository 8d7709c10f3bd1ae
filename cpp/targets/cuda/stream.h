// One run's queue: the work of commands, transfers through pinned memory, and the errors that kernels leave.
#pragma once

#include "core/error.h"
#include "targets/cuda/dispatch.h"

namespace sardonyx::cuda {

class Stream final : public runtime::Stream {
 public:
  Stream(Gpu& gpu, Settings settings) : gpu_(gpu), settings_(settings), channel_(gpu.borrow_channel()) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() override;

  void copy(const Tensor& from, const Tensor& to) override;
  std::string flush(std::unique_ptr<runtime::Recording>& recording) override;
  void synchronize() override;
  void enter() override;
  void leave() noexcept override;

  // The stream that this thread has entered on the device, or null.
  static Stream* entered(const Gpu& gpu);

  std::shared_ptr<Buffer> allocate(size_t bytes);
  Device device() const { return gpu_.device; }
  std::byte* state() const { return channel_.state->data; }

  // Keeps a command's work until the end of its stretch, or until anything else is asked of the stream.
  void hold(const Work& work);
  // Has the next wait look for an IndexFault, whose site is this origin's address.
  void watch(const std::shared_ptr<const std::string>& origin);

 private:
  Queue& busy_queue();
  Queue& queue();  // to add work to, after what was held
  void upload(const std::byte* from, std::byte* to, size_t bytes);
  void download(const std::byte* from, std::byte* to, size_t bytes);
  void copy_on_device(const Tensor& from, const Tensor& to);
  void next_stage();
  void wait();
  void note_fault(std::span<const std::shared_ptr<const std::string>> sites);
  void abandon() noexcept;

  Gpu& gpu_;
  Settings settings_;
  Channel channel_;
  bool busy_ = false;
  bool follows_default_stream_ = false;  // since the last allocation
  int stage_ = 0;
  size_t staged_ = 0;  // bytes of the stage that queued uploads read
  std::vector<const Work*> held_;
  std::vector<std::shared_ptr<const std::string>> sites_;  // of the kernels that may have left a fault
  std::optional<Error> fault_;                             // for synchronize() to raise
  std::vector<Stream*> outer_;                             // what the thread had entered before
};

}  // namespace sardonyx::cuda
