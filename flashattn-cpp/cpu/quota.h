// The share of the processors that a container allows.
#pragma once

#include <string>

namespace flashattn::cpu {

// The tightest CPU quota of the process's Linux control groups, in cores and rounded up; INT_MAX if
// there is none. It reads /proc/self/cgroup and /sys/fs/cgroup under `root`.
int cores_in_quota(const std::string& root = "");

}  // namespace flashattn::cpu
