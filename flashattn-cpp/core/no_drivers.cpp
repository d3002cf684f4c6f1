// For the systems that have no GPU plug-ins.
#include "core/drivers.h"

namespace flashattn {
namespace {

[[noreturn]] void refuse() {
  fail(FLASHATTN_UNAVAILABLE, "the GPU back ends need Linux; this system has only the CPU's");
}

}  // namespace

int count_gpus(int32_t /*type*/) { refuse(); }

DeviceFacts describe_gpu(Device /*device*/) { refuse(); }

const Backend* open_plugin(const char* /*name*/, const char* /*path*/) { refuse(); }

}  // namespace flashattn
