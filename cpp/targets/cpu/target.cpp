// The CPU target: finds each node's kernel among those that registered themselves.
#include <map>
#include <typeindex>

#include "core/error.h"
#include "targets/cpu/elementwise/copy.h"
#include "targets/cpu/gemm/types.h"
#include "targets/cpu/machine/float_mode.h"

namespace sardonyx::cpu {
namespace {

struct Entry {
  KernelFactory factory;
  Accepts accepts;
};

auto& kernels() {
  static auto& entries = *new std::map<std::type_index, Entry>;
  return entries;
}

auto& rewrites() {
  static auto& entries = *new std::multimap<int, void (*)(ir::Graph&, const Machine&)>;
  return entries;
}

const Entry* find_entry(const ir::Primitive& primitive) {
  const auto found = kernels().find(typeid(primitive));
  return found == kernels().end() ? nullptr : &found->second;
}

class Stream final : public runtime::Stream {
 public:
  explicit Stream(Machine machine) : machine_(std::move(machine)) {}

  void copy(const Tensor& from, const Tensor& to) override { copy_tensor(from, to, machine_); }
  void split(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) override {
    machine_.pool->split(count, grain, [&](int64_t begin, int64_t end, int) { body(begin, end); });
  }
  void enter() override {
    if (depth_++ == 0) caller_mode_.enter();
  }
  void leave() noexcept override {
    if (--depth_ == 0) caller_mode_.leave();
  }

 private:
  Machine machine_;
  FloatMode caller_mode_;
  int depth_ = 0;
};

class CpuTarget final : public runtime::Target {
 public:
  explicit CpuTarget(const runtime::TargetOptions& options)
      : machine_{chosen_isa(), ThreadPool::shared(options.threads),
                 options.matmul_precision == runtime::MatmulPrecision::BFloat16} {}

  Device device() const override { return {}; }
  int threads() const override { return machine_.pool->threads(); }

  bool accepts(const ir::Primitive& primitive, const ir::Values& inputs) const override {
    const Entry* entry = find_entry(primitive);
    return entry && (!entry->accepts || entry->accepts(primitive, inputs));
  }

  std::optional<ir::ByteTypes> preferred_bytes() const override { return byte_types(machine_); }

  void rewrite(ir::Graph& graph) const override {
    for (const auto& step : rewrites()) step.second(graph, machine_);
  }

  std::vector<std::unique_ptr<runtime::Kernel>> compile(std::span<const ir::Node* const> nodes) override {
    std::vector<std::unique_ptr<runtime::Kernel>> compiled;
    for (const ir::Node* node : nodes) {
      try {
        const Entry* entry = find_entry(*node->primitive);
        if (!entry)
          fail(ErrorKind::Unsupported, "the cpu target has no ", node->primitive->name(), " kernel");
        compiled.push_back(entry->factory(*node, machine_));
      } catch (Error& error) {
        if (!node->origins.empty()) error.locate(node->origins.front());
        throw;
      }
    }
    return compiled;
  }

  std::shared_ptr<Buffer> allocate(size_t bytes) override { return allocate_host(bytes); }
  std::unique_ptr<runtime::Stream> create_stream() override { return std::make_unique<Stream>(machine_); }

 private:
  Machine machine_;
};

runtime::TargetInfo probe() {
  try {
    const int threads = default_threads();
    const Isa isa = chosen_isa();
    const Features features = chosen_features(isa);
    return {"cpu", true,
            cat(name_of(isa), features ? " with " : "", names_of(features), ", ", threads,
                threads == 1 ? " thread" : " threads")};
  } catch (const Error& error) {
    return {"cpu", false, error.what()};
  }
}

std::shared_ptr<runtime::Target> create(const runtime::TargetOptions& options) {
  if (options.index != 0) fail(ErrorKind::Target, "there is one cpu target, got 'cpu:", options.index, "'");
  return std::make_shared<CpuTarget>(options);
}

const runtime::TargetRegistration cpu_target("cpu", probe, create);

}  // namespace

Machine host_machine() {
  // Never released, so that each call does not start and stop threads.
  static const auto* const pool = new std::shared_ptr<ThreadPool>(ThreadPool::shared(0));
  return {chosen_isa(), *pool};
}

KernelRegistration::KernelRegistration(const std::type_info& primitive, KernelFactory factory,
                                       Accepts accepts) {
  kernels().emplace(primitive, Entry{factory, accepts});
}

RewriteRegistration::RewriteRegistration(int order, void (*rewrite)(ir::Graph&, const Machine&)) {
  rewrites().emplace(order, rewrite);
}

}  // namespace sardonyx::cpu
