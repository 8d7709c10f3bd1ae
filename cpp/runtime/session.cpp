#include "runtime/session.h"

#include <algorithm>

#include "core/interruption.h"
#include "runtime/binding.h"
#include "runtime/executor.h"

namespace sardonyx::runtime {
namespace {

// Each choice of outputs or overridden initializers has plans of its own.
constexpr size_t kMaxOtherRoutines = 16;

std::vector<Tensor> evaluate_on(Target& cpu, const ir::Node& node) {
  const std::vector<ir::Storage*> storages = node.written();
  std::vector<Tensor> results;
  for (const ir::Storage* storage : storages)
    results.push_back(Tensor::empty(storage->dtype, ir::hints(storage->shape)));
  if (std::all_of(results.begin(), results.end(), [](const Tensor& result) { return result.size() == 0; }))
    return results;

  const Interruption none;  // a pass may hold locks
  std::vector<Tensor> sources;
  const Launch launch = static_launch(node, [&](const ir::Storage& storage) {
    if (storage.constant) return sources.emplace_back(storage.constant->tensor()).data;
    return results.at(std::find(storages.begin(), storages.end(), &storage) - storages.begin()).data;
  });
  const ir::Node* const nodes[] = {&node};
  try {
    run_once(cpu, *cpu.compile(nodes).at(0), launch);
  } catch (Error& error) {
    if (!node.origins.empty()) error.locate(node.origins[0]);
    throw;
  }
  return results;
}

}  // namespace

Session::Session(std::shared_ptr<const ir::OperatorGraph> graph, SessionOptions options)
    : graph_(std::move(graph)),
      options_(std::move(options)),
      target_(create_target(options_.target, options_.threads, options_.matmul_precision)) {
  // What is folded is computed once, so it may as well be exact.
  const bool can_fold = target_->device().is_host() && options_.matmul_precision == MatmulPrecision::Float32;
  const std::shared_ptr<Target> cpu = can_fold ? target_ : create_target("cpu", options_.threads);
  folder_.evaluate = [cpu](const ir::Node& node) { return evaluate_on(*cpu, node); };
  for (const int input : graph_->inputs) {
    if (!graph_->initializers[input]) required_inputs_.push_back(input);
  }
  usual_routine_ = std::make_shared<Routine>(*graph_, required_inputs_, graph_->outputs);
}

Session::~Session() = default;

std::shared_ptr<Routine> Session::routine_for(std::span<const Feed> feeds, const RunOptions& options) {
  const auto is_for = [](const Feed& feed, int input) { return feed.value == input; };
  if (!options.outputs &&
      std::equal(feeds.begin(), feeds.end(), required_inputs_.begin(), required_inputs_.end(), is_for)) {
    return usual_routine_;
  }
  std::vector<int> given;
  for (const Feed& feed : feeds) given.push_back(feed.value);
  const auto is_required = [&](int input) { return !graph_->initializers.at(input); };
  ensure(std::count_if(given.begin(), given.end(), is_required) == std::ssize(required_inputs_),
         "an input is not fed");
  const std::pair key(std::move(given), options.outputs.value_or(graph_->outputs));
  if (key.first == required_inputs_ && key.second == graph_->outputs) return usual_routine_;

  const std::lock_guard lock(mutex_);
  if (const auto found = other_routines_.find(key); found != other_routines_.end()) return found->second;
  if (other_routines_.size() == kMaxOtherRoutines) other_routines_.erase(other_routines_.begin());
  return other_routines_[key] = std::make_shared<Routine>(*graph_, key.first, key.second);
}

Routine& Session::routine_for(const ir::OperatorGraph& subgraph) {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<Routine>& routine = subroutines_[&subgraph];
  if (!routine) {
    std::vector<int> given = subgraph.inputs;
    given.insert(given.end(), subgraph.captures.begin(), subgraph.captures.end());
    routine = std::make_unique<Routine>(subgraph, given, subgraph.outputs);
  }
  return *routine;
}

std::vector<Object> Session::run(std::span<const Feed> feeds, const RunOptions& options) {
  const std::shared_ptr<Routine> routine = routine_for(feeds, options);
  Workspace workspace;
  {
    const std::lock_guard lock(mutex_);
    if (!idle_workspaces_.empty()) {
      workspace = std::move(idle_workspaces_.back());
      idle_workspaces_.pop_back();
    }
  }
  if (!workspace.stream) workspace.stream = target_->create_stream();
  // If the run fails its workspace is dropped, with whatever the stream had queued or recorded.
  std::vector<Object> results = Executor(*this, workspace, options).run(*routine, feeds);
  const std::lock_guard lock(mutex_);
  idle_workspaces_.push_back(std::move(workspace));
  return results;
}

void Session::trim() {
  {
    const std::lock_guard lock(mutex_);
    idle_workspaces_.clear();
  }
  target_->trim();
}

}  // namespace sardonyx::runtime
