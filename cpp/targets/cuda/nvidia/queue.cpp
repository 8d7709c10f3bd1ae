// A graph is built node by node, so that one node can be updated alone. Our kernels are added as they are. A
// library's call is captured from the stream, and becomes a child graph.
#include "targets/cuda/nvidia/queue.h"

#include <deque>
#include <utility>

#include "targets/cuda/kernels/shared.h"
#include "targets/cuda/nvidia/libraries.h"

namespace sardonyx::cuda {
namespace {

// Results take turns at a few addresses, and a library's call is captured once for each.
constexpr size_t kRememberedCalls = 4;

struct NvidiaGraph final : Graph {
  struct Node {
    CUgraphNode handle = nullptr;
    std::deque<std::pair<std::vector<int64_t>, Descriptor<CUgraph>>> calls;  // by their words
  };
  std::vector<Node> nodes;
  Descriptor<CUgraph> chain;  // updates name its nodes
  Descriptor<CUgraphExec> executable;
};

// A kernel's one parameter is all of its words.
struct KernelNode {
  explicit KernelNode(const Work& work) : argument(const_cast<int64_t*>(work.words.data())) {
    parameters.func = static_cast<CUfunction>(work.function);
    parameters.gridDimX = work.blocks;
    parameters.blockDimX = kThreads;
    parameters.gridDimY = parameters.gridDimZ = parameters.blockDimY = parameters.blockDimZ = 1;
    parameters.kernelParams = &argument;
  }
  KernelNode(const KernelNode&) = delete;
  KernelNode& operator=(const KernelNode&) = delete;

  const CUDA_KERNEL_NODE_PARAMS* get() const { return &parameters; }

  void* argument;
  CUDA_KERNEL_NODE_PARAMS parameters{};
};

class NvidiaQueue final : public DriverQueue {
 public:
  // The stream does not block: the legacy default stream never waits for it, and may be used while it
  // captures.
  explicit NvidiaQueue(CUcontext context) : context_(context) {
    const Current current(context_);
    check(api().cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "create a stream");
    for (CUevent& mark : marks_)
      check(api().cuEventCreate(&mark, CU_EVENT_DISABLE_TIMING), "create an event");
    check(api().cuEventCreate(&on_default_stream_, CU_EVENT_DISABLE_TIMING), "create an event");
  }

  void upload(std::byte* to, const std::byte* pinned, size_t bytes) override {
    const Current current(context_);
    check(api().cuMemcpyHtoDAsync(on_device(to), pinned, bytes, stream_), "copy to the device");
  }
  void download(std::byte* pinned, const std::byte* from, size_t bytes) override {
    const Current current(context_);
    check(api().cuMemcpyDtoHAsync(pinned, on_device(from), bytes, stream_), "copy from the device");
  }
  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    const Current current(context_);
    check(api().cuMemcpyDtoDAsync(on_device(to), on_device(from), bytes, stream_), "copy on the device");
  }
  void clear(std::byte* data, size_t bytes) override {
    const Current current(context_);
    check(api().cuMemsetD8Async(on_device(data), 0, bytes, stream_), "clear memory");
  }
  void submit(const Work& work) override {
    const Current current(context_);
    if (std::unique_ptr<NvidiaGraph> graph = std::move(capturing_)) {
      append(*graph, work);
      capturing_ = std::move(graph);
    } else if (work.plan) {
      static_cast<NvidiaPlan&>(*work.plan).run(work, stream_);
    } else {
      KernelNode kernel(work);
      check(api().cuLaunchKernel(kernel.parameters.func, work.blocks, 1, 1, kThreads, 1, 1, 0, stream_,
                                 &kernel.argument, nullptr),
            "launch a kernel");
    }
  }
  void follow_default_stream() override {
    const Current current(context_);
    check(api().cuEventRecord(on_default_stream_, CU_STREAM_LEGACY), "record an event");
    check(api().cuStreamWaitEvent(stream_, on_default_stream_, 0), "follow the default stream");
  }

  void begin_capture() override {
    const Current current(context_);
    CUgraph chain = nullptr;
    check(api().cuGraphCreate(&chain, 0), "create a graph");
    capturing_ = std::make_unique<NvidiaGraph>();
    capturing_->chain = own(chain, api().cuGraphDestroy);
  }
  std::unique_ptr<Graph> end_capture() override {
    const Current current(context_);
    std::unique_ptr<NvidiaGraph> graph = std::move(capturing_);
    CUgraphExec executable = nullptr;
    check(api().cuGraphInstantiate(&executable, graph->chain.get(), 0), "instantiate a graph");
    graph->executable = own(executable, api().cuGraphExecDestroy);
    return graph;
  }
  void update(Graph& given, size_t index, const Work& work) override {
    const Current current(context_);
    auto& graph = static_cast<NvidiaGraph&>(given);
    NvidiaGraph::Node& node = graph.nodes[index];
    CUgraphExec executable = graph.executable.get();
    check(work.plan ? api().cuGraphExecChildGraphNodeSetParams(executable, node.handle, captured(node, work))
                    : api().cuGraphExecKernelNodeSetParams(executable, node.handle, KernelNode(work).get()),
          "update a graph");
  }
  void launch(Graph& graph) override {
    const Current current(context_);
    check(api().cuGraphLaunch(static_cast<NvidiaGraph&>(graph).executable.get(), stream_), "launch a graph");
  }

  void wait_from_any_thread() override {
    const Current current(context_);
    const std::lock_guard lock(capture_mutex_);
    api().cuStreamSynchronize(stream_);
  }

  void set_mark(int mark) override {
    const Current current(context_);
    check(api().cuEventRecord(marks_[mark], stream_), "record an event");
  }
  void wait_for_mark(int mark) override {
    const Current current(context_);
    check(api().cuEventSynchronize(marks_[mark]), "run the queued work");
  }
  void wait() override {
    const Current current(context_);
    check(api().cuStreamSynchronize(stream_), "run the queued work");
  }

 private:
  template <class Handle>
  Descriptor<Handle> own(Handle handle, CUresult (*destroy)(Handle)) const {
    return {handle, [context = context_, destroy](Handle owned) {
              const Current current(context);
              if (owned) destroy(owned);
            }};
  }

  void append(NvidiaGraph& graph, const Work& work) {
    const size_t count = graph.nodes.empty() ? 0 : 1;
    CUgraphNode previous = count ? graph.nodes.back().handle : nullptr;
    NvidiaGraph::Node& node = graph.nodes.emplace_back();
    const CUgraphNode* after = count ? &previous : nullptr;
    check(work.plan ? api().cuGraphAddChildGraphNode(&node.handle, graph.chain.get(), after, count,
                                                     captured(node, work))
                    : api().cuGraphAddKernelNode(&node.handle, graph.chain.get(), after, count,
                                                 KernelNode(work).get()),
          "add to a graph");
  }

  // In the thread-local mode, other threads may allocate meanwhile.
  CUgraph captured(NvidiaGraph::Node& node, const Work& work) {
    for (const auto& [words, call] : node.calls) {
      if (words == work.words) return call.get();
    }
    CUgraph call = nullptr;
    const std::lock_guard lock(capture_mutex_);
    check(api().cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), "begin a capture");
    try {
      static_cast<NvidiaPlan&>(*work.plan).run(work, stream_);
    } catch (...) {
      api().cuStreamEndCapture(stream_, &call);
      own(call, api().cuGraphDestroy);
      throw;
    }
    check(api().cuStreamEndCapture(stream_, &call), "capture a library's call");
    if (node.calls.size() == kRememberedCalls) node.calls.pop_front();
    return node.calls.emplace_back(work.words, own(call, api().cuGraphDestroy)).second.get();
  }

  CUcontext context_;
  CUstream stream_ = nullptr;
  CUevent marks_[kMarks] = {};
  CUevent on_default_stream_ = nullptr;
  std::unique_ptr<NvidiaGraph> capturing_;
  std::mutex capture_mutex_;  // a wait for the stream would spoil its capture
};

}  // namespace

std::unique_ptr<DriverQueue> create_nvidia_queue(CUcontext context) {
  return std::make_unique<NvidiaQueue>(context);
}

}  // namespace sardonyx::cuda
