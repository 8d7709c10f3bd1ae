// A node at one set of sizes. It chooses its kernels once for each set of addresses, and queues them again
// after that.
#include <algorithm>
#include <utility>

#include "core/error.h"
#include "targets/cuda/stream.h"

namespace sardonyx::cuda {
namespace {

class Command final : public runtime::Command {
 public:
  Command(const Kernel& kernel, const Launch& launch, Dispatch rehearsal)
      : kernel_(kernel),
        launch_(launch),
        steps_(std::move(rehearsal.steps)),
        scratch_bytes_(rehearsal.scratch_bytes) {}

  runtime::ScratchSize scratch_size() const override { return {scratch_bytes_}; }

  std::string describe() const override {
    std::string text;
    for (size_t first = 0, end = 0; first < steps_.size(); first = end) {
      while (end < steps_.size() && steps_[end] == steps_[first]) ++end;
      text += cat(first ? ", " : "", steps_[first], end - first > 1 ? cat(" x", end - first) : "");
    }
    return text;
  }

  // A replay that stops half way does no harm, since no output overlaps an input.
  void run(runtime::Stream& given, std::byte* scratch, size_t) override {
    auto& stream = static_cast<Stream&>(given);
    if (!note_addresses(scratch)) recording_.reset();
    if (recording_ && std::ranges::all_of(*recording_, [&](const Replay& replay) { return replay(stream); }))
      return;
    Dispatch dispatch(*kernel_.gpu, kernel_.settings, launch_, &stream, {scratch, scratch_bytes_});
    kernel_.enqueue(launch_, dispatch);
    recording_ = std::move(dispatch.recording);
  }

 private:
  // Whether they are those of the last run.
  bool note_addresses(std::byte* scratch) {
    addresses_.resize(1 + launch_.inputs.size() + launch_.outputs.size() + launch_.operands.size());
    auto address = addresses_.begin();
    bool are_same = std::exchange(*address++, scratch) == scratch;
    for (const std::vector<Argument>* arguments : {&launch_.inputs, &launch_.outputs, &launch_.operands}) {
      for (const Argument& argument : *arguments)
        are_same &= std::exchange(*address++, argument.data) == argument.data;
    }
    return are_same;
  }

  const Kernel& kernel_;
  const Launch& launch_;
  std::vector<std::string> steps_;
  size_t scratch_bytes_;
  std::vector<std::byte*> addresses_;
  std::optional<std::vector<Replay>> recording_;
};

}  // namespace

std::unique_ptr<runtime::Command> Kernel::prepare(const Launch& launch) const {
  return std::make_unique<Command>(*this, launch, rehearse(*this, launch));
}

}  // namespace sardonyx::cuda
