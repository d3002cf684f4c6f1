// The part of AMD's HIP runtime that the core and the ROCm plug-in use, declared here so that
// building needs no ROCm. All of it has the same binary interface in HIP 6 and 7.
#pragma once

#include <cstddef>
#include <cstdint>

namespace flashattn::hip {

// hipError_t
enum Status : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidConfiguration = 9,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kLaunchTimeOut = 702,
  kLaunchFailure = 719,
  kStreamCaptureUnsupported = 900,
  kStreamCaptureInvalidated = 901,
};

inline constexpr int kVersionsPerMajor = 10000000;

inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kHostMallocPortable = 1;
inline constexpr unsigned kHostMallocMapped = 2;
inline constexpr unsigned kHostMallocCoherent = 0x40000000;
inline constexpr int kMemcpyDefault = 4;
inline constexpr int kCaptureStatusNone = 0;
inline constexpr int kCaptureStatusActive = 1;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr unsigned kUserObjectNoDestructorSync = 1;
inline constexpr unsigned kGraphUserObjectMove = 1;

enum class MemoryType : int { kUnregistered = 0, kHost = 1, kDevice = 2 };

// hipPointerAttribute_t
struct PointerAttributes {
  MemoryType type;
  int device;
  void* device_pointer;
  void* host_pointer;
  int is_managed;
  unsigned allocation_flags;
};

// hipDeviceProp_tR0600
struct DeviceProperties {
  char name[256];
  char unused_after_name[32];
  size_t memory;
  size_t block_shared_bytes;
  char unused_after_shared_bytes[84];
  int compute_units;
  char unused_after_compute_units[768];
  char architecture[256];  // with its features, as in "gfx942:sramecc+:xnack-"
  char unused_after_architecture[56];
};

static_assert(sizeof(PointerAttributes) == 32 && sizeof(DeviceProperties) == 1472);
static_assert(offsetof(DeviceProperties, compute_units) == 388);
static_assert(offsetof(DeviceProperties, architecture) == 1160);

// These give the functions' types; nothing links to them. Handles are plain pointers.
extern "C" {
const char* hipGetErrorName(Status status);
const char* hipGetErrorString(Status status);
Status hipGetLastError();
Status hipRuntimeGetVersion(int* version);

Status hipGetDeviceCount(int* count);
Status hipGetDevicePropertiesR0600(DeviceProperties* properties, int device);
Status hipGetDevice(int* device);
Status hipSetDevice(int device);

Status hipStreamCreateWithFlags(void** stream, unsigned flags);
Status hipStreamDestroy(void* stream);
Status hipStreamSynchronize(void* stream);
Status hipStreamIsCapturing(void* stream, int* capture_status);
Status hipThreadExchangeStreamCaptureMode(int* mode);
Status hipStreamGetCaptureInfo_v2(void* stream, int* capture_status, unsigned long long* id,
                                  void** graph, void* const** dependencies, size_t* count);
Status hipUserObjectCreate(void** object, void* argument, void (*destroy)(void*),
                           unsigned references, unsigned flags);
Status hipGraphRetainUserObject(void* graph, void* object, unsigned references, unsigned flags);

Status hipEventCreateWithFlags(void** event, unsigned flags);
Status hipEventDestroy(void* event);
Status hipEventRecord(void* event, void* stream);
Status hipEventQuery(void* event);
Status hipEventSynchronize(void* event);
Status hipStreamWaitEvent(void* stream, void* event, unsigned flags);

Status hipMalloc(void** address, size_t bytes);
Status hipFree(void* address);
Status hipHostMalloc(void** address, size_t bytes, unsigned flags);
Status hipHostFree(void* address);
Status hipMemGetInfo(size_t* available, size_t* total);
Status hipPointerGetAttributes(PointerAttributes* attributes, const void* address);
Status hipMemcpyAsync(void* to, const void* from, size_t bytes, int kind, void* stream);
Status hipMemsetAsync(void* to, int byte, size_t bytes, void* stream);

Status hipModuleLoadData(void** module, const void* image);
Status hipModuleGetFunction(void** function, void* module, const char* name);
Status hipModuleLaunchKernel(void* function, unsigned blocks_x, unsigned blocks_y,
                             unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                             unsigned threads_z, unsigned shared_bytes, void* stream,
                             void** arguments, void** extra);
}

}  // namespace flashattn::hip
