#include "targets/cuda/functions.h"

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <thread>
#include <unordered_set>

#include "core/error.h"
#include "targets/cuda/files.h"

namespace sardonyx::cuda {
namespace {

// Starting a compiler and parsing the templates costs about as much as a few kernels do.
constexpr size_t kKernelsPerThread = 8;

// Runs job(0) to job(count - 1), each on a thread.
void run_together(size_t count, const std::function<void(size_t)>& job) {
  std::vector<std::exception_ptr> errors(count);
  const auto guarded = [&](size_t i) {
    try {
      job(i);
    } catch (...) {
      errors[i] = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> threads;
    for (size_t i = 1; i < count; ++i) threads.emplace_back(guarded, i);
    guarded(0);
  }
  for (const auto& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace

void* Functions::find(const std::string& type) const {
  const std::shared_lock lock(mutex_);
  const auto found = functions_.find(type);
  return found == functions_.end() ? nullptr : found->second;
}

void Functions::load(std::vector<Instance> instances) {
  const std::lock_guard lock(loading_);
  std::erase_if(instances, [&](const Instance& instance) { return find(instance.type) != nullptr; });
  if (instances.empty()) return;

  const DiskCache cache;
  std::unordered_set<std::string> seen;
  std::vector<Instance> missing;
  for (Instance& instance : instances) {
    if (!seen.insert(instance.type).second) continue;
    if (const char* folder = std::getenv("SARDONYX_CUDA_DUMP"); folder && *folder) {
      write_file(cat(folder, "/", symbol_of(instance), ".cu"), sources_.module(kGpuPrelude, {&instance, 1}));
    }
    if (const auto image = cache.find(key_of(instance))) {
      adopt(instance, *image);
    } else {
      missing.push_back(std::move(instance));
    }
  }
  if (missing.empty()) return;

  const size_t cores = std::max(1U, std::thread::hardware_concurrency());
  const size_t jobs = std::clamp<size_t>(missing.size() / kKernelsPerThread, 1, cores);
  const auto share = [&](size_t job) {
    const size_t first = missing.size() * job / jobs;
    return std::span(missing).subspan(first, missing.size() * (job + 1) / jobs - first);
  };
  std::vector<std::string> images(jobs);
  run_together(jobs, [&](size_t job) { images[job] = compile(share(job), cache); });
  for (size_t job = 0; job < jobs; ++job) {
    for (const Instance& instance : share(job)) adopt(instance, images[job]);
  }
}

std::string Functions::key_of(const Instance& instance) const {
  return cat(driver_.toolchain(), "\n", hexadecimal(sources_.fingerprint()), "\n", identity_of(instance));
}

std::string Functions::compile(std::span<const Instance> instances, const DiskCache& cache) const {
  std::string image = driver_.compile(sources_.module(driver_.prelude(), instances));
  std::vector<std::string> keys;
  for (const Instance& instance : instances) keys.push_back(key_of(instance));
  cache.store(keys, image);
  return image;
}

void Functions::adopt(const Instance& instance, const std::string& image) {
  void*& module = modules_[hash_of(image)];
  if (!module) module = driver_.load_module(image);
  void* function = driver_.find_function(module, symbol_of(instance));
  const std::lock_guard lock(mutex_);
  functions_.emplace(instance.type, function);
}

}  // namespace sardonyx::cuda
