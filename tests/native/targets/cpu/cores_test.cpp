// Quotas, read from copies of the files that Linux shows in each kind of container.
#include "targets/cpu/cores.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "targets/cpu/thread_pool.h"
#include "testing.h"

namespace sardonyx::cpu {
namespace {

int64_t quota_with(const std::string& memberships, std::map<std::string, std::string> files) {
  namespace fs = std::filesystem;
  const fs::path root = fs::temp_directory_path() / ("sardonyx-cgroup-" + std::to_string(getpid()));
  files["../../../proc/self/cgroup"] = memberships;
  for (const auto& [name, text] : files) {
    const fs::path path = (root / "sys/fs/cgroup" / name).lexically_normal();
    fs::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }
  const int64_t quota = cgroup_quota(root);
  fs::remove_all(root);
  return quota;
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
