// A loaded model on a target. Many threads may run it at once.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "core/safepoint.h"
#include "ir/operator_graph.h"
#include "passes/passes.h"
#include "runtime/frame.h"
#include "runtime/target.h"

namespace sardonyx::runtime {

class Profile;
class Routine;

struct SessionOptions {
  std::string target = "cpu";
  int threads = 0;
  bool optimize = true;
  DType precision = DType::Undefined;
  int64_t memory_limit = -1;  // bytes of working memory in one run; negative for no limit
  MatmulPrecision matmul_precision = MatmulPrecision::Float32;
};

struct RunOptions {
  std::optional<std::vector<int>> outputs;  // values of the graph; unset for its outputs
  bool leave_on_target = false;
  bool plan_only = false;  // builds the first plan, and runs nothing
  Profile* profile = nullptr;
  std::vector<std::string>* warnings = nullptr;  // gets one for each pass that a new plan had to do without
  std::function<void()> check_interrupt;         // called now and then; it stops the run by throwing
  bool is_watched = false;                       // whether an interruption is looked for before every kernel
  std::optional<uint64_t> seed;                  // of the random operators that have none of their own
};

struct Feed {
  int value;  // one of the graph's inputs
  Object object;
  std::shared_ptr<const AxisTags> tags;
};

// The stream and arena of one run at a time.
struct Workspace {
  std::shared_ptr<Stream> stream;
  std::shared_ptr<Buffer> arena;
};

class Session {
 public:
  Session(std::shared_ptr<const ir::OperatorGraph> graph, SessionOptions options);
  ~Session();

  // Feeds come in the order of the graph's inputs; only one with an initializer may be left out. Results
  // that are not left on the target are dense, and share memory with nothing.
  std::vector<Object> run(std::span<const Feed> feeds, const RunOptions& options = {});
  void trim();  // frees the working memory of runs that have ended

  const ir::OperatorGraph& graph() const { return *graph_; }
  const Target& target() const { return *target_; }
  int64_t lowerings() const { return lowerings_; }

 private:
  friend class Executor;

  std::shared_ptr<Routine> routine_for(std::span<const Feed> feeds, const RunOptions& options);
  Routine& routine_for(const ir::OperatorGraph& subgraph);

  std::shared_ptr<const ir::OperatorGraph> graph_;
  SessionOptions options_;
  std::shared_ptr<Target> target_;

  SafepointMutex lowering_mutex_;  // held while a plan is built, which may call Python; guards `folder_`
  passes::Folder folder_;
  std::atomic<int64_t> lowerings_ = 0;

  std::mutex mutex_;  // guards the rest
  std::vector<int> required_inputs_;
  std::shared_ptr<Routine> usual_routine_;
  std::map<std::pair<std::vector<int>, std::vector<int>>, std::shared_ptr<Routine>> other_routines_;
  std::map<const ir::OperatorGraph*, std::unique_ptr<Routine>> subroutines_;
  std::vector<Workspace> idle_workspaces_;
};

}  // namespace sardonyx::runtime
