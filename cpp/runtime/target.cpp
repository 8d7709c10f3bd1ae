#include "runtime/target.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>

#include "core/error.h"

namespace sardonyx::runtime {
namespace {

struct Entry {
  std::function<TargetInfo()> probe;
  std::function<std::shared_ptr<Target>(const TargetOptions&)> create;
};

std::map<std::string, Entry>& registry() {
  static auto& entries = *new std::map<std::string, Entry>;
  return entries;
}

}  // namespace

TargetRegistration::TargetRegistration(std::string name, std::function<TargetInfo()> probe,
                                       std::function<std::shared_ptr<Target>(const TargetOptions&)> create) {
  registry().emplace(std::move(name), Entry{std::move(probe), std::move(create)});
}

std::string run_once(Target& target, const Kernel& kernel, const Launch& launch) {
  const std::unique_ptr<Command> command = kernel.prepare(launch);
  const std::shared_ptr<Buffer> scratch = target.allocate(command->scratch_size().bytes(0));
  const std::unique_ptr<Stream> stream = target.create_stream();
  command->run(*stream, scratch->data, 0);
  stream->synchronize();
  return command->describe();
}

std::vector<TargetInfo> list_targets() {
  std::vector<TargetInfo> targets;
  for (const auto& [name, entry] : registry()) targets.push_back(entry.probe());
  return targets;
}

std::shared_ptr<Target> create_target(std::string_view name, int threads, MatmulPrecision matmul_precision) {
  const size_t colon = name.find(':');
  std::string family(name.substr(0, colon));
  for (char& letter : family) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));

  TargetOptions options{.threads = threads, .matmul_precision = matmul_precision};
  bool well_formed = true;
  if (colon != std::string_view::npos) {
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + colon + 1, end, options.index);
    well_formed = parsed.ec == std::errc() && parsed.ptr == end && options.index >= 0;
  }
  const auto found = registry().find(family);
  if (found == registry().end() || !well_formed) {
    std::vector<std::string> names;
    for (const auto& entry : registry()) names.push_back(entry.first);
    fail(ErrorKind::Target, "the target must be one of ", names, ", got '", name, "'");
  }
  return found->second.create(options);
}

}  // namespace sardonyx::runtime
