#include "targets/cuda/target.h"

#include <typeindex>
#include <unordered_map>

#include "core/error.h"
#include "passes/passes.h"
#include "targets/cuda/stream.h"

namespace sardonyx::cuda {
namespace {

struct Entry {
  Registration::Factory factory;
  Registration::Accepts accepts;
};

std::unordered_map<std::type_index, Entry>& registry() {
  static auto& entries = *new std::unordered_map<std::type_index, Entry>;
  return entries;
}

// As they are in the trace.
std::vector<Argument> traced(const ir::Values& values) {
  std::vector<Argument> arguments;
  for (const ir::Value value : values) {
    arguments.push_back(!value ? Argument()
                               : Argument{value.dtype(), ir::hints(value.shape()), ir::hints(value.strides()),
                                          nullptr, value.storage().kind == ir::Storage::Kind::Index,
                                          value.offset().hint()});
  }
  return arguments;
}

class Target final : public runtime::Target {
 public:
  Target(Gpu& gpu, runtime::MatmulPrecision matmul_precision) : gpu_(gpu) {
    settings_.allows_tf32 = matmul_precision != runtime::MatmulPrecision::Float32;
  }

  Device device() const override { return gpu_.device; }

  bool accepts(const ir::Primitive& primitive, const ir::Values& inputs) const override {
    const auto found = registry().find(typeid(primitive));
    return found != registry().end() && (!found->second.accepts || found->second.accepts(primitive, inputs));
  }

  std::optional<ir::ByteTypes> preferred_bytes() const override {
    return ir::ByteTypes{DType::Int8, DType::Int8, /*takes_float8=*/true};
  }

  void rewrite(ir::Graph& graph) const override { passes::fuse_broadcasts(graph); }

  std::vector<std::unique_ptr<runtime::Kernel>> compile(std::span<const ir::Node* const> nodes) override {
    std::vector<std::unique_ptr<runtime::Kernel>> kernels;
    std::vector<Instance> instances;
    Stream uploads(gpu_, settings_);
    uploads.enter();
    const std::shared_ptr<void> finally(nullptr, [&](void*) { uploads.leave(); });
    for (const ir::Node* node : nodes) {
      const ir::Primitive& primitive = *node->primitive;
      const auto found = registry().find(typeid(primitive));
      ensure(found != registry().end(), "the CUDA target has no kernel for ", primitive.name());
      auto kernel = found->second.factory(*node);
      kernel->gpu = &gpu_;
      kernel->settings = settings_;
      kernel->upload(uploads);
      const Launch launch{traced(node->inputs), traced(node->outputs), traced(node->operands),
                          ir::hints(node->sizes)};
      Recipe recipe = kernel->recipe_for(launch, usual_misalignments(launch));
      for (Step& step : recipe.steps) {
        if (step.missing) instances.push_back(std::move(*step.missing));
      }
      kernels.push_back(std::move(kernel));
    }
    gpu_.functions.load(std::move(instances));
    uploads.synchronize();
    return kernels;
  }

  std::shared_ptr<Buffer> allocate(size_t bytes) override {
    Stream* stream = Stream::entered(gpu_);
    return stream ? stream->allocate(bytes) : gpu_.memory.allocate(bytes, nullptr);
  }
  std::unique_ptr<runtime::Stream> create_stream() override {
    return std::make_unique<Stream>(gpu_, settings_);
  }
  void trim() override { gpu_.memory.trim(); }

 private:
  Gpu& gpu_;
  Settings settings_ = Settings::from_environment();
};

}  // namespace

Registration::Registration(const std::type_info& primitive, Factory factory, Accepts accepts) {
  registry().emplace(primitive, Entry{factory, accepts});
}

runtime::TargetRegistration register_target(const std::string& name, std::string (*describe)(),
                                            Gpu& (*open)(int index)) {
  const auto probe = [=]() -> runtime::TargetInfo {
    try {
      return {name, true, describe()};
    } catch (const Error& error) {
      return {name, false, error.what()};
    }
  };
  const auto create = [=](const runtime::TargetOptions& options) -> std::shared_ptr<runtime::Target> {
    try {
      return std::make_shared<Target>(open(options.index), options.matmul_precision);
    } catch (Error& error) {
      error.locate(cat("the ", name, " target is not available"));
      throw;
    }
  };
  return {name, probe, create};
}

}  // namespace sardonyx::cuda
