#include "cpu/amx_support.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/x86_features.h"

namespace flashattn::cpu {

AmxSupport request_amx() {
  constexpr unsigned kAmxBf16AndTile = (1U << 22) | (1U << 24);
  constexpr int kTileConfig = 17;
  constexpr int kTileData = 18;
  if (!has_bf16_dot() || !has_all(identify(7).edx, kAmxBf16AndTile) ||
      !has_all(saved_registers(), (1U << kTileConfig) | (1U << kTileData))) {
    return AmxSupport::kAbsent;
  }
  // Linux refuses if some thread's alternate signal stack has no room for the registers.
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which old headers lack
  return syscall(SYS_arch_prctl, kRequestPermission, long{kTileData}) == 0 ? AmxSupport::kGranted
                                                                           : AmxSupport::kRefused;
}

}  // namespace flashattn::cpu
