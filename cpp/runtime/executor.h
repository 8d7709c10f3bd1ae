// One run: finds or builds each plan, launches its kernels, and takes the steps between plans.
#pragma once

#include <unordered_set>

#include "core/interruption.h"
#include "core/strings.h"
#include "runtime/binding.h"
#include "runtime/profile.h"
#include "runtime/routine.h"
#include "runtime/session.h"

namespace sardonyx::runtime {

class Executor final : public ops::Run {
 public:
  Executor(Session& session, Workspace& workspace, const RunOptions& options);
  ~Executor();

  std::vector<Object> run(Routine& routine, std::span<const Feed> feeds);

  Tensor to_host(const Tensor& tensor) override;
  Tensor allocate(DType dtype, Shape shape) override;
  void copy(const Tensor& from, const Tensor& to) override;
  std::vector<Object> call(const ir::OperatorGraph& graph, std::span<const Object> inputs) override;

 private:
  struct BoundPlan {
    std::shared_ptr<const Plan> plan;
    std::unique_ptr<Binding> binding;
  };
  // The step in progress, whose subgraphs may be called.
  struct Caller {
    const ir::OperatorNode* node = nullptr;
    std::span<const Slot> captures;
  };

  // executor.cpp: the walk from plan to plan.
  std::vector<Object> run_routine(Routine& routine, Frame& frame);
  BoundPlan find_plan(Routine& routine, Position position, const Frame& frame);
  std::unique_ptr<Binding> bind(const Plan& plan, Position position, const Frame& frame);
  std::vector<Slot> take_step(const Plan& plan, const ir::OperatorNode& node,
                              const std::vector<Slot>& exports);
  Object deliver(Object object);
  void notice_interrupt() { interruption_.notice(); }

  // executor_launch.cpp: one plan.
  void set_addresses(const Plan& plan, Binding& binding, const Frame& frame);
  void launch_kernels(const Plan& plan, Binding& binding, StringPool& strings);
  void end_stretch(Binding& binding, size_t stretch);
  void run_on_host(const ir::Node& node, const Launch& launch, StringPool& strings);
  Slot exported(const Plan& plan, const Binding& binding, const Frame& frame, size_t index);
  std::shared_ptr<Buffer> extend(const Tensor& old, int axis, size_t bytes);
  Tensor to_target(const Tensor& tensor);
  void hold_strings(const Tensor& tensor);
  std::shared_ptr<Buffer> allocate_counted(size_t bytes);
  void check_limit(int64_t arena_bytes, int64_t more_bytes) const;

  Session& session_;
  Target& target_;
  const Device device_;
  Workspace& workspace_;
  Stream& stream_;
  const RunOptions& options_;
  Caller caller_;
  // Queued work reads their constants, and another thread may drop them from the cache.
  std::unordered_set<std::shared_ptr<const Plan>> launched_;
  int64_t arena_in_use_ = 0;
  Interruption interruption_{options_.check_interrupt};
  int64_t draws_ = 0;
  std::shared_ptr<std::atomic<int64_t>> counted_bytes_;  // only under a memory limit
  StringMeter string_meter_;
};

}  // namespace sardonyx::runtime
