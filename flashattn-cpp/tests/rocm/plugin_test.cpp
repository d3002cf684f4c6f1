// The plug-in beside a caller's own HIP code, which the Java tests have no way to run. The emulator
// has two GPUs that the plug-in serves, and a gfx1100.
#include <array>
#include <cstring>

#include "common/hip_library.h"
#include "tests/emulator/graphs.h"
#include "tests/unit/check.h"

#define FA_CALL(function, ...)                                                        \
  do {                                                                                \
    flashattn_error cause_;                                                           \
    FA_REQUIRE(function(__VA_ARGS__, &cause_) == FLASHATTN_OK, "%s", cause_.message); \
  } while (false)

namespace flashattn::test {
namespace {

constexpr int kKeys = 40;
constexpr int kHeadSize = 64;

// The build names the file.
void load_plugin() { FA_CALL(flashattn_backend_load, FLASHATTN_BACKEND_ROCM, FA_ROCM_PLUGIN); }

bool says(const flashattn_error& cause, const char* words) {
  return std::strstr(cause.message, words) != nullptr;
}

// One query over equal keys, whose values count from 0: the result is the mean of those in reach.
class Decoding {
 public:
  explicit Decoding(int device, void* callers_stream = nullptr) : device_(device) {
    load_plugin();
    if (callers_stream == nullptr) {
      FA_CALL(flashattn_stream_create, FLASHATTN_BACKEND_ROCM, device, &stream);
    } else {
      FA_CALL(flashattn_stream_wrap, FLASHATTN_BACKEND_ROCM, device, callers_stream, &stream);
    }
    std::vector<uint16_t> values(size_t{kKeys} * kHeadSize);
    q_ = upload(values.data(), FLASHATTN_TYPE_BFLOAT, 16, {1, 1, 1, kHeadSize});
    out_ = upload(values.data(), FLASHATTN_TYPE_BFLOAT, 16, {1, 1, 1, kHeadSize});
    for (int key = 0; key < kKeys; ++key) {
      values[static_cast<size_t>(key) * kHeadSize] = to_bf16(static_cast<float>(key));
    }
    cache_ = upload(values.data(), FLASHATTN_TYPE_BFLOAT, 16, {1, kKeys, 1, kHeadSize});
    length_ = upload(&kKeys, FLASHATTN_TYPE_INT, 32, {1});
    args_.size = sizeof args_;
    args_.q = &q_;
    args_.k = args_.v = &cache_;
    args_.k_len = &length_;
    args_.out = &out_;
    plan_.size = sizeof plan_;
    FA_CALL(flashattn_attention_plan, stream, &args_, &plan_);
    workspace = allocate(plan_.workspace_bytes);
  }
  Decoding(const Decoding&) = delete;
  Decoding& operator=(const Decoding&) = delete;
  ~Decoding() {
    for (void* address : allocations_) flashattn_free(stream, address, nullptr);
    flashattn_stream_destroy(stream, nullptr);
  }

  void run() { FA_CALL(flashattn_attention, stream, &args_, workspace, plan_.workspace_bytes); }

  void set_length(int keys) {
    const flashattn_tensor host = on_host(length_, &keys);
    FA_CALL(flashattn_copy, stream, &length_, &host);
  }

  float mean() {
    std::array<uint16_t, kHeadSize> row{};
    const flashattn_tensor host = on_host(out_, row.data());
    FA_CALL(flashattn_copy, stream, &host, &out_);
    return from_bf16(row[0]);
  }

  void* allocate(uint64_t bytes) {
    FA_CALL(flashattn_allocate, stream, bytes, &allocations_.emplace_back());
    return allocations_.back();
  }

  flashattn_stream* stream = nullptr;
  void* workspace = nullptr;

 private:
  static flashattn_tensor on_host(flashattn_tensor tensor, const void* data) {
    tensor.data = const_cast<void*>(data);
    tensor.device_type = FLASHATTN_DEVICE_CPU;
    tensor.device_id = 0;
    return tensor;
  }

  flashattn_tensor upload(const void* data, int16_t code, int16_t bits,
                          const std::vector<int64_t>& shape) {
    const auto rank = static_cast<int32_t>(shape.size());
    flashattn_tensor tensor{nullptr, 0, FLASHATTN_DEVICE_ROCM, device_, code, bits, rank, {}, {}};
    int64_t elements = 1;
    for (int axis = rank - 1; axis >= 0; elements *= shape[axis--]) {
      tensor.shape[axis] = shape[axis];
      tensor.strides[axis] = elements;
    }
    tensor.capacity = elements * bits / 8;
    tensor.data = allocate(tensor.capacity);
    const flashattn_tensor host = on_host(tensor, data);
    FA_CALL(flashattn_copy, stream, &tensor, &host);
    return tensor;
  }

  int device_;
  std::vector<void*> allocations_;
  flashattn_tensor q_{}, cache_{}, length_{}, out_{};
  flashattn_attention_args args_{};
  flashattn_plan plan_{};
};

// In the global mode, where anything that allocates or waits ruins the capture.
template <class Work>
void* captured(void* stream, const Work& work) {
  void* graph = nullptr;
  void* executable = nullptr;
  REQUIRE(FA_HIP(hipStreamBeginCapture)(stream, 0) == hip::kSuccess);
  work();
  REQUIRE(FA_HIP(hipStreamEndCapture)(stream, &graph) == hip::kSuccess);
  REQUIRE(FA_HIP(hipGraphInstantiateWithFlags)(&executable, graph, 0) == hip::kSuccess);
  FA_HIP(hipGraphDestroy)(graph);
  return executable;
}

FA_PROPERTY("a graph reads lengths at each launch", 4) {
  Decoding call(0);
  void* stream = flashattn_stream_handle(call.stream);
  void* graph = captured(stream, [&] { call.run(); });
  for (int launch = 0; launch < 3; ++launch) {
    const int keys = random.between(1, kKeys);
    call.set_length(keys);
    REQUIRE(FA_HIP(hipGraphLaunch)(graph, stream) == hip::kSuccess);
    REQUIRE(call.mean() == static_cast<float>(keys - 1) / 2);
  }
  FA_HIP(hipGraphExecDestroy)(graph);
}

TEST_CASE("a capture refuses waits") {
  Decoding call(0);
  void* spare = call.allocate(16);
  FA_HIP(hipGraphExecDestroy)(captured(flashattn_stream_handle(call.stream), [&] {
    REQUIRE(flashattn_stream_synchronize(call.stream, nullptr) == FLASHATTN_INVALID_STATE);
    REQUIRE(flashattn_free(call.stream, spare, nullptr) == FLASHATTN_INVALID_STATE);
    REQUIRE(flashattn_stream_destroy(call.stream, nullptr) == FLASHATTN_INVALID_STATE);
    Decoding other(0);
    other.run();
    REQUIRE(other.mean() == 19.5F);
  }));
  FA_CALL(flashattn_check_memory, call.stream, spare, 16);
}

TEST_CASE("a caller's stream stays open") {
  void* stream = nullptr;
  REQUIRE(FA_HIP(hipStreamCreateWithFlags)(&stream, hip::kStreamNonBlocking) == hip::kSuccess);
  {
    Decoding call(0, stream);
    call.set_length(kKeys + 1);
    call.run();
    FA_CALL(flashattn_stream_check, call.stream);  // the emulator has run nothing yet
    REQUIRE(FA_HIP(hipStreamSynchronize)(stream) == hip::kSuccess);
    REQUIRE(flashattn_stream_check(call.stream, nullptr) == FLASHATTN_INVALID_DATA);
  }
  REQUIRE(FA_HIP(hipStreamDestroy)(stream) == hip::kSuccess);
}

TEST_CASE("the current device is kept") {
  for (const int current : {2, 1, 0}) {
    REQUIRE(FA_HIP(hipSetDevice)(current) == hip::kSuccess);
    Decoding first(0);
    Decoding second(1);
    second.run();
    REQUIRE(second.mean() == 19.5F);
    REQUIRE(flashattn_check_memory(first.stream, second.allocate(8), 8, nullptr) ==
            FLASHATTN_INVALID_ARGUMENT);
    int after = -1;
    REQUIRE((FA_HIP(hipGetDevice)(&after) == hip::kSuccess && after == current));
  }
}

TEST_CASE("running out of memory") {
  Decoding call(0);
  flashattn_error cause;
  void* address = nullptr;
  REQUIRE(flashattn_allocate(call.stream, uint64_t{1} << 50, &address, &cause) ==
          FLASHATTN_OUT_OF_MEMORY);
  REQUIRE(says(cause, "rocm:0 has no room"));
  REQUIRE(FA_HIP(hipGetLastError)() == hip::kSuccess);
}

TEST_CASE("another kind of GPU gives its reason") {
  flashattn_error cause;
  REQUIRE(flashattn_backend_probe(FLASHATTN_BACKEND_ROCM, 2, &cause) == FLASHATTN_UNAVAILABLE);
  REQUIRE((says(cause, "rocm:2") && says(cause, "is a gfx1100") && says(cause, "gfx942")));
  REQUIRE(flashattn_backend_probe(FLASHATTN_BACKEND_ROCM, 3, &cause) == FLASHATTN_UNAVAILABLE);
  REQUIRE(says(cause, "there is no rocm:3"));
}

}  // namespace
}  // namespace flashattn::test
