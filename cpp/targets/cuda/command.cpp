// A node at one set of sizes: its recipe, and that recipe's work at the addresses of the last run.
#include <algorithm>
#include <atomic>
#include <utility>

#include "core/error.h"
#include "targets/cuda/placeholder.h"
#include "targets/cuda/stream.h"

namespace sardonyx::cuda {
namespace {

constexpr size_t kParameterBytes = 4096;

template <class AnyLaunch, class Visit>
void for_each_argument(AnyLaunch& launch, Visit visit) {
  size_t index = 0;
  for (auto* arguments : {&launch.inputs, &launch.outputs, &launch.operands}) {
    for (auto& argument : *arguments) visit(index++, argument);
  }
}

class Command final : public runtime::Command {
 public:
  Command(const Kernel& kernel, const Launch& launch)
      : kernel_(kernel),
        launch_(launch),
        misalignments_(usual_misalignments(launch)),
        slots_(kFirstArgumentSlot + misalignments_.size()) {
    choose();
    reserved_bytes_ = recipe_.scratch_bytes;
  }

  runtime::ScratchSize scratch_size() const override { return {reserved_bytes_}; }
  std::string describe() const override { return recipe_.describe(); }

  void run(runtime::Stream& given, std::byte* scratch, size_t) override {
    auto& stream = static_cast<Stream&>(given);
    const auto place = [&](size_t slot, std::byte* address) {
      if (std::exchange(slots_[slot], address) != address) is_placed_ = false;
    };
    for_each_argument(launch_, [&](size_t index, const Argument& argument) {
      place(kFirstArgumentSlot + index, argument.data);
      const int64_t misalignment = misalignment_of(argument.data);
      if (argument.data && std::exchange(misalignments_[index], misalignment) != misalignment)
        is_chosen_ = false;
    });
    if (!is_chosen_) choose();
    // A caller's misaligned tensor may need a copy that the arena has no room for.
    if (recipe_.scratch_bytes > reserved_bytes_ && !own_scratch_)
      own_scratch_ = stream.allocate(recipe_.scratch_bytes);
    place(kScratchSlot, own_scratch_ ? own_scratch_->data : scratch);
    place(kStateSlot, stream.state());
    if (!is_placed_) place_work();
    if (recipe_.origin) stream.watch(recipe_.origin);
    for (const Work& work : work_) stream.hold(work);
  }

 private:
  void choose() {
    recipe_ = kernel_.recipe_for(launch_, misalignments_);
    recipe_.load_kernels(kernel_.gpu->functions);
    own_scratch_.reset();
    is_chosen_ = true;
    is_placed_ = false;
  }

  void place_work() {
    static std::atomic<uint64_t> versions = 0;
    const auto regions = std::make_shared<std::vector<Region>>();
    for (const Region& region : recipe_.regions) {
      if (const std::byte* begin = resolve(region.begin, slots_))
        regions->push_back({begin, begin + (region.end - region.begin), region.writable});
    }
    work_.resize(recipe_.steps.size());
    for (size_t i = 0; i < work_.size(); ++i) {
      Work& work = work_[i] = recipe_.steps[i].work;
      // Only now, so that sizes beyond any device are first reported as a lack of memory.
      if (work.blocks > INT32_MAX || work.words.size() * sizeof(Word) > kParameterBytes) {
        fail(ErrorKind::Unsupported, "a CUDA kernel takes at most ", INT32_MAX, " blocks and ",
             kParameterBytes, " bytes of parameters, got ", work.blocks, " and ",
             work.words.size() * sizeof(Word));
      }
      for (const size_t word : recipe_.steps[i].pointers)
        work.words[word] = reinterpret_cast<intptr_t>(resolve(work.address(word), slots_));
      work.regions = regions;
      work.version = ++versions;
    }
    is_placed_ = true;
  }

  const Kernel& kernel_;
  const Launch& launch_;
  std::vector<int64_t> misalignments_;
  std::vector<std::byte*> slots_;
  Recipe recipe_;
  size_t reserved_bytes_ = 0;
  std::shared_ptr<Buffer> own_scratch_;
  std::vector<Work> work_;
  bool is_chosen_ = false;  // whether the recipe is for `misalignments_`
  bool is_placed_ = false;  // and the work for the recipe and `slots_`
};

}  // namespace

std::vector<int64_t> usual_misalignments(const Launch& launch) {
  std::vector<int64_t> misalignments;
  for_each_argument(launch, [&](size_t, const Argument& argument) {
    const bool is_absent = argument.dtype == DType::Undefined;
    misalignments.push_back(is_absent ? 0 : argument.first * size_of(argument.dtype) % kWidestAccess);
  });
  return misalignments;
}

Recipe Kernel::recipe_for(Launch launch, std::span<const int64_t> misalignments) const {
  for_each_argument(launch, [&](size_t index, Argument& argument) {
    const bool has_memory = argument.dtype != DType::Undefined && !argument.is_index;
    argument.data = has_memory ? placeholder(kFirstArgumentSlot + index, misalignments[index]) : nullptr;
  });
  Dispatch dispatch(*gpu, settings, launch);
  const auto has_elements = [](const Argument& output) { return element_count(output.shape) > 0; };
  if (std::ranges::any_of(launch.outputs, has_elements)) enqueue(launch, dispatch);
  return std::move(dispatch.recipe);
}

std::unique_ptr<runtime::Command> Kernel::prepare(const Launch& launch) const {
  return std::make_unique<Command>(*this, launch);
}

}  // namespace sardonyx::cuda
