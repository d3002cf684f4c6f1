#include "cpu/quota.h"

#include <climits>
#include <cstdio>
#include <cstdlib>

#include "common/portability.h"

namespace flashattn::cpu {
namespace {

// The start of a file; empty if it cannot be read.
std::string read_file(const std::string& path) {
  std::FILE* const file = std::fopen(path.c_str(), "r");
  if (file == nullptr) return {};
  char text[4096];
  const size_t size = std::fread(text, 1, sizeof text, file);
  (void)std::fclose(file);
  return {text, size};
}

// From a quota and its period. No quota is "max" in cgroup v2, and -1 in v1.
int cores_of(const std::string& limit) {
  char* rest = nullptr;
  const long long quota = std::strtoll(limit.c_str(), &rest, 10);
  const long long period = std::strtoll(rest, nullptr, 10);
  if (quota <= 0 || period <= 0) return INT_MAX;
  return static_cast<int>(lesser<long long>((quota - 1) / period + 1, INT_MAX));
}

// A group's ancestors limit it too. In a container, the mount may start at any one of them.
int cores_up_from(const std::string& mount, std::string group) {
  int cores = INT_MAX;
  for (;;) {
    const std::string folder = mount + group;
    cores = lesser(cores, cores_of(read_file(folder + "/cpu.max")));
    cores = lesser(cores, cores_of(read_file(folder + "/cpu.cfs_quota_us") + " " +
                                   read_file(folder + "/cpu.cfs_period_us")));
    const size_t slash = group.rfind('/');
    if (slash == std::string::npos) return cores;
    group.resize(slash);
  }
}

}  // namespace

int cores_in_quota(const std::string& root) {
  const std::string lines = read_file(root + "/proc/self/cgroup");
  int cores = INT_MAX;
  // A line is ID:CONTROLLERS:GROUP, and that of cgroup v2 lists no controllers.
  for (size_t begin = 0, end = 0; (end = lines.find('\n', begin)) != std::string::npos;
       begin = end + 1) {
    const size_t first = lines.find(':', begin);
    const size_t second = lines.find(':', lesser(first, end) + 1);
    if (second >= end) continue;
    const std::string controllers = "," + lines.substr(first + 1, second - first - 1) + ",";
    const bool is_v1 = controllers.find(",cpu,") != std::string::npos;
    if (!is_v1 && controllers != ",,") continue;
    cores = lesser(cores, cores_up_from(root + (is_v1 ? "/sys/fs/cgroup/cpu" : "/sys/fs/cgroup"),
                                        lines.substr(second + 1, end - second - 1)));
  }
  return cores;
}

}  // namespace flashattn::cpu
