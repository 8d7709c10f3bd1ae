// Quotas, caches and cores, read from copies of the files that Linux shows in each kind of container.
#include "targets/cpu/machine/topology.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "testing.h"

namespace sardonyx::cpu {
namespace {

// What `look` finds on a system that has these files below `folder`.
auto with_files(const std::string& folder, const std::map<std::string, std::string>& files,
                const auto& look) {
  namespace fs = std::filesystem;
  const fs::path root = fs::temp_directory_path() / ("sardonyx-topology-" + std::to_string(getpid()));
  for (const auto& [name, text] : files) {
    const fs::path path = (root / folder / name).lexically_normal();
    fs::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }
  const auto found = look(Topology::read(root));
  fs::remove_all(root);
  return found;
}

int64_t quota_with(const std::string& memberships, std::map<std::string, std::string> files) {
  files["../../../proc/self/cgroup"] = memberships;
  return with_files("sys/fs/cgroup", files, [](const Topology& topology) { return topology.quota; });
}

TEST_CASE("caches are read by level, and have usual sizes where the system does not say") {
  std::map<std::string, std::string> files;
  const auto caches = [&] {
    return with_files("sys/devices/system/cpu/cpu0/cache", files, [](const Topology& t) { return t.caches; });
  };
  CHECK(caches().l2 == Caches().l2);
  for (const auto& [level, type, size] : {std::tuple("1", "Data", "48K"),
                                          {"1", "Instruction", "64K"},
                                          {"2", "Unified", "2048K"},
                                          {"3", "Unified", "107520K"}}) {
    const std::string index = "index" + std::to_string(files.size() / 3);
    files.insert({{index + "/level", level}, {index + "/type", type}, {index + "/size", size}});
  }
  const Caches found = caches();
  CHECK((found.l1 == 48 << 10 && found.l2 == 2 << 20 && found.last == 105 << 20));
}

TEST_CASE("SMT siblings count as one core") {
  const auto useful = [](const std::vector<std::string>& siblings, const std::vector<int>& allowed) {
    std::map<std::string, std::string> files;
    for (const std::string& list : siblings)
      files["cpu" + std::to_string(files.size()) + "/topology/thread_siblings_list"] = list;
    return with_files("sys/devices/system/cpu", files,
                      [&](const Topology& t) { return t.useful_threads(allowed); });
  };
  CHECK(useful({"0,2", "1,3", "0,2", "1,3"}, {0, 1, 2, 3}) == 2);
  CHECK(useful({"0,2", "1,3", "0,2", "1,3"}, {1, 3}) == 1);
  CHECK(useful({"0-1", "0-1", "2", "3"}, {0, 1, 2, 3}) == 3);
  CHECK(useful({}, {0, 1, 2}) == 3);
}

TEST_CASE("a version 2 quota is rounded up, and the tightest above the process counts") {
  CHECK(quota_with("0::/\n", {{"cpu.max", "max 100000\n"}}) == kMaxThreads);
  CHECK(quota_with("0::/\n", {{"cpu.max", "250000 100000\n"}}) == 3);
  CHECK(quota_with("0::/\n", {{"cpu.max", "1000 100000\n"}}) == 1);
  CHECK(quota_with("0::/pod/app\n", {{"pod/cpu.max", "400000 100000\n"},
                                     {"pod/app/cpu.max", "max 100000\n"},
                                     {"other/cpu.max", "100000 100000\n"}}) == 4);
  CHECK(quota_with("0::/pod/app\n",
                   {{"pod/cpu.max", "400000 100000\n"}, {"pod/app/cpu.max", "100000 50000\n"}}) == 2);
}

TEST_CASE("a version 1 quota is found through the cpu controller alone") {
  const auto limited = [](const std::string& group, const std::string& quota) {
    return std::map<std::string, std::string>{{"cpu" + group + "/cpu.cfs_quota_us", quota},
                                              {"cpu" + group + "/cpu.cfs_period_us", "100000\n"}};
  };
  CHECK(quota_with("4:cpu,cpuacct:/job\n", limited("/job", "-1\n")) == kMaxThreads);
  CHECK(quota_with("5:memory:/\n4:cpu,cpuacct:/job\n", limited("/job", "150000\n")) == 2);
  CHECK(quota_with("4:cpuacct,cpu:/job\n", limited("/job", "150000\n")) == 2);
  CHECK(quota_with("4:cpu:/\n3:cpuset:/job\n", limited("/job", "150000\n")) == kMaxThreads);
  // A container sees the host's name for its group, and the group itself as the root.
  CHECK(quota_with("4:cpu,cpuacct:/docker/abc\n", limited("", "300000\n")) == 3);
}

TEST_CASE("without control groups there is no quota") { CHECK(quota_with("", {}) == kMaxThreads); }

}  // namespace
}  // namespace sardonyx::cpu
