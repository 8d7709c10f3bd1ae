// Convolutions, attention and products with GELU through cuDNN: choosing an engine for a graph, and running
// it.
#include <algorithm>
#include <map>

#include "targets/cuda/nvidia/cudnn_graph.h"

namespace sardonyx::cuda {

#ifdef SARDONYX_HAS_CUDNN
namespace {

// An engine that asks for more is passed over.
constexpr int64_t kCudnnWorkspaceBytes = int64_t{256} << 20;
constexpr size_t kMostEngineConfigs = 64;
// The later engines are slower than an earlier one with a separate ReLU.
constexpr int kMostProbes = 3;

// A handle is for one thread at a time. A call only queues work, so one for the device is enough.
struct CudnnHandle {
  cudnnHandle_t handle = nullptr;
  std::mutex mutex;
};

class CudnnPlan final : public NvidiaPlan {
 public:
  CudnnPlan(CudnnHandle& handle, const Problem& problem, Described plan, std::vector<float> scalars,
            size_t workspace)
      : handle_(handle), plan_(std::move(plan)), scalars_(std::move(scalars)) {
    for (int role = 0; role < Problem::kRoles; ++role) {
      if (problem.tensors[role]) ids_.push_back(role + 1);
    }
    for (int64_t i = 0; i < std::ssize(scalars_); ++i) ids_.push_back(kFirstScalarId + i);
    reserve(workspace);
  }

  void run(const Work& work, CUstream stream) override {
    std::vector<void*> addresses;
    for (const int64_t id : ids_)
      addresses.push_back(id < kFirstScalarId ? static_cast<void*>(work.address(id - 1))
                                              : &scalars_[id - kFirstScalarId]);
    Described pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids_)
        .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses.data(), addresses.size())
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace_of(work))
        .finalize();
    const std::lock_guard lock(handle_.mutex);
    check(loaded<Cudnn>().cudnnSetStream(handle_.handle, stream));
    check(loaded<Cudnn>().cudnnBackendExecute(handle_.handle, plan_.get(), pack.get()));
  }

 private:
  CudnnHandle& handle_;
  Described plan_;
  std::vector<float> scalars_;
  Shape ids_;
};

// Winograd and FFT spread a NaN or an infinity to results that it has no part in.
bool keeps_our_rules(const Described& config, const Problem& problem) {
  const Described engine =
      config.parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
  cudnnBackendNumericalNote_t notes[CUDNN_NUMERICAL_NOTE_TYPE_COUNT];
  const int64_t count =
      engine.read(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, notes, std::size(notes));
  const bool would_round = problem.tensors[Problem::kLeft].dtype == DType::Float32 && !problem.in_tf32;
  return std::all_of(notes, notes + count, [&](cudnnBackendNumericalNote_t note) {
    return note == CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP ||
           (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && !would_round);
  });
}

// The same for products that one compiled kernel serves: those that differ in their batch and rows.
Problem family_of(Problem problem) {
  for (Layout& tensor : problem.tensors) {
    for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      if (axis + 1 < tensor.shape.size()) tensor.shape[axis] = tensor.shape[axis] > 1;
      tensor.strides[axis] = tensor.strides[axis] == 1;
    }
  }
  return problem;
}

class CudnnPlanner final : public Planner {
 public:
  CudnnPlanner() {
    for (cudnnHandle_t* handle : {&planning_, &running_.handle}) check(loaded<Cudnn>().cudnnCreate(handle));
  }

  // Attention and products are compiled at run time, which takes a second. So a product's kernels are kept,
  // and told that sizes will vary. Not attention's: cuDNN 9.19 would reuse one that masks no tail of the keys
  // for a length that has one, and 9.28 has no engine for sizes that vary.
  Planned plan(const Problem& problem, const KeepsNan& keeps_nan) override {
    if (const size_t version = loaded<Cudnn>().cudnnGetVersion();
        problem.operation == Operation::Attention && (version == 91000 || version == 91001))
      return {.refusal = "has known faults in attention in 9.10.0 and 9.10.1"};
    const OperationGraph operations = operations_of(problem);
    const bool may_vary = problem.operation == Operation::Product;
    Described graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, planning_)
        .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations.operations);
    if (may_vary) graph.set(CUDNN_ATTR_OPERATIONGRAPH_IS_DYNAMIC_SHAPE_ENABLED, CUDNN_TYPE_BOOLEAN, true);
    if (!graph.try_finalize()) return {.refusal = kNoAlgorithm};

    int probes = 0;
    for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      Described heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
      heuristic.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
          .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
      if (!heuristic.try_finalize()) continue;
      for (const Described& config : heuristic.parts(
               CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, kMostEngineConfigs)) {
        if (!keeps_our_rules(config, problem)) continue;
        Described chosen(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
        chosen.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, planning_)
            .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config);
        if (may_vary) chosen.set(CUDNN_ATTR_EXECUTION_PLAN_KERNEL_CACHE, kernels_for(problem, graph));
        if (!chosen.try_finalize()) continue;
        int64_t workspace = 0;
        chosen.read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, &workspace, 1);
        if (workspace > kCudnnWorkspaceBytes) continue;
        const auto plan =
            std::make_shared<CudnnPlan>(running_, problem, chosen, operations.scalars, workspace);
        if (problem.activation != Activation::Relu || keeps_nan(*plan)) return {plan};
        if (++probes == kMostProbes) break;
      }
      if (probes > 0) return {.refusal = kLosesNan};
    }
    return {.refusal = kNoAlgorithm};
  }

 private:
  const Described& kernels_for(const Problem& problem, const Described& graph) {
    const Problem family = family_of(problem);
    if (const auto found = kernels_.find(family); found != kernels_.end()) return found->second;
    Described cache(CUDNN_BACKEND_KERNEL_CACHE_DESCRIPTOR);
    return kernels_.emplace(family, cache.set(CUDNN_ATTR_KERNEL_CACHE_OPERATION_GRAPH, graph).finalize())
        .first->second;
  }

  cudnnHandle_t planning_ = nullptr;
  CudnnHandle running_;
  std::map<Problem, Described> kernels_;
};

}  // namespace

bool has_cudnn() { return loaded_if_present<Cudnn>() != nullptr; }
std::unique_ptr<Planner> start_cudnn() { return std::make_unique<CudnnPlanner>(); }

#else

bool has_cudnn() { return false; }
std::unique_ptr<Planner> start_cudnn() { return nullptr; }

#endif

}  // namespace sardonyx::cuda
