#include "targets/cuda/replay.h"

#include <algorithm>

#include "core/error.h"

namespace sardonyx::cuda {

bool Recording::fits(std::span<const Work* const> stretch) const {
  return std::ranges::equal(stretch, plans_,
                            [](const Work* work, const auto& plan) { return work->plan == plan; });
}

void Recording::bring_up_to_date(Queue& queue, std::span<const Work* const> stretch) {
  if (graph_) {
    for (size_t i = 0; i < stretch.size(); ++i) {
      if (stretch[i]->version != versions_[i]) queue.update(*graph_, i, *stretch[i]);
    }
  } else {
    queue.begin_capture();
    for (const Work* work : stretch) queue.submit(*work);
    graph_ = queue.end_capture();
  }
  versions_.resize(stretch.size());
  std::ranges::transform(stretch, versions_.begin(), &Work::version);
}

std::string Recording::submit(Queue& queue, std::span<const Work* const> stretch) {
  std::string warning;
  if (!fits(stretch)) {
    graph_.reset();
    plans_.resize(stretch.size());
    std::ranges::transform(stretch, plans_.begin(), &Work::plan);
  } else if (!has_failed_) {
    try {
      bring_up_to_date(queue, stretch);
    } catch (const Error& error) {
      graph_.reset();
      has_failed_ = true;
      warning = cat("graph replay failed, so the model's kernels are launched one by one, which is slower: ",
                    error.what());
    }
  }
  if (graph_) {
    queue.launch(*graph_);
  } else {
    for (const Work* work : stretch) queue.submit(*work);
  }
  return warning;
}

}  // namespace sardonyx::cuda
