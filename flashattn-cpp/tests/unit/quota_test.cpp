#include "cpu/quota.h"

#include <climits>
#include <filesystem>
#include <fstream>

#include "tests/unit/check.h"

namespace flashattn::test {
namespace {

// The files of a machine, in the working directory.
class Machine {
 public:
  explicit Machine(const char* groups) {
    std::filesystem::remove_all(root_);
    write("proc/self/cgroup", groups);
  }

  void limit(const std::string& file, const char* text) const {
    write("sys/fs/cgroup/" + file, text);
  }
  int cores() const { return cpu::cores_in_quota(root_.string()); }

 private:
  void write(const std::string& file, const char* text) const {
    std::filesystem::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << text;
  }

  std::filesystem::path root_ = "mock_machine";
};

TEST_CASE("the tightest quota of a group and its ancestors counts, rounded up") {
  const Machine machine("0::/pods/one\n");
  machine.limit("pods/one/cpu.max", "max 100000\n");
  CHECK(machine.cores() == INT_MAX);
  machine.limit("pods/one/cpu.max", "400000 100000\n");
  CHECK(machine.cores() == 4);
  machine.limit("pods/cpu.max", "250000 100000\n");
  CHECK(machine.cores() == 3);
  machine.limit("cpu.max", "5000 100000\n");
  CHECK(machine.cores() == 1);
}

TEST_CASE("cgroup v1 has a quota too, also where the mount starts at the container's group") {
  const Machine machine("5:cpuset:/other\n4:cpu,cpuacct:/docker/one\n0::/\n");
  machine.limit("cpu/other/cpu.cfs_quota_us", "100000\n");
  machine.limit("cpu/other/cpu.cfs_period_us", "100000\n");
  machine.limit("cpu/cpu.cfs_period_us", "100000\n");
  machine.limit("cpu/cpu.cfs_quota_us", "-1\n");
  CHECK(machine.cores() == INT_MAX);
  machine.limit("cpu/cpu.cfs_quota_us", "200000\n");
  CHECK(machine.cores() == 2);
}

TEST_CASE("files that make no sense set no quota") {
  for (const char* groups : {"", "\n", "0\n", "0:\n", "0::\n", "0::/\n"}) {
    const Machine machine(groups);
    machine.limit("cpu.max", "100000 0\n");
    CHECK(machine.cores() == INT_MAX);
  }
}

}  // namespace
}  // namespace flashattn::test
