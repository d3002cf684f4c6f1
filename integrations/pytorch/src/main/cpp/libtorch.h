// The functions of libtorch that we call. They are looked up by name, so that one build serves the
// PyTorch of JavaCPP, of DJL and of Python, and needs none of their headers.
#pragma once

#include <cstdint>
#include <optional>
#include <tuple>

namespace flashattn::torch {

// What an at::Tensor is in memory. With a destructor, it is also returned as one is.
struct Body {
  void* impl;
  ~Body() {}
};

using Handle = Body*;   // the C shim's AtenTensorHandle
using Slot = uint64_t;  // its StableIValue
using Kernel = void (*)(Slot* stack, uint64_t arguments, uint64_t results);

// The C++ functions throw PyTorch's exceptions. Their mangled names spell out their parameters, so
// a release that changes one is refused.
template <class Result>
using Attend = Result (*)(const Body& q, const Body& k, const Body& v,
                          const std::optional<Body>& mask, double dropout, bool causal,
                          std::optional<double> scale, bool grouped);
using Forward = std::tuple<Body, Body> (*)(const Body& q, const Body& k, const Body& v,
                                           double dropout, bool causal,
                                           const std::optional<Body>& mask,
                                           std::optional<double> scale);
using Backward = std::tuple<Body, Body, Body> (*)(const Body& d_out, const Body& q, const Body& k,
                                                  const Body& v, const Body& out, const Body& lse,
                                                  double dropout, bool causal,
                                                  const std::optional<Body>& mask,
                                                  std::optional<double> scale);

struct Libtorch {
  // Of the stable C shim. Those that return a status give 0 for success.
  int32_t (*new_library)(const char* space, const char* key, const char* file, uint32_t line,
                         void** library);
  int32_t (*implement)(void* library, const char* name, Kernel kernel);
  void (*check)(bool holds, const char* function, const char* file, uint32_t line,
                const char* text);
  bool (*grad_mode)();
  int32_t (*new_undefined)(Handle*);
  int32_t (*empty_strided)(int64_t rank, const int64_t* shape, const int64_t* strides, int32_t type,
                           int32_t device_type, int32_t device, Handle*);
  int32_t (*random_integers)(Handle out, int64_t low, int64_t high, const int64_t* shape,
                             int64_t rank);
  int32_t (*delete_tensor)(Handle);
  int32_t (*data)(Handle, void**);
  int32_t (*rank)(Handle, int64_t*);
  int32_t (*shape)(Handle, int64_t**);
  int32_t (*strides)(Handle, int64_t**);
  int32_t (*storage_bytes)(Handle, int64_t*);
  int32_t (*storage_offset)(Handle, int64_t*);
  int32_t (*type)(Handle, int32_t*);
  int32_t (*device_type)(Handle, int32_t*);
  int32_t (*device)(Handle, int32_t*);
  int32_t (*delete_slot)(Slot*);  // null in releases that make a slot with plain `new`

  // What the shim lacks.
  Attend<Body> own_attention;
  Attend<int64_t> own_choice;  // an at::SDPBackend
  Forward dispatch_forward;
  Forward own_forward;
  Backward own_backward;
  bool (*requires_grad)(const void* impl);
  const void* (*context)();
  bool (*flash_enabled)(const void* context);
  bool (*deterministic)(const void* context);
  int* log_level;
  int (*threads)();
  // Of the OpenMP runtime that libtorch links; null if there is none.
  void (*parallel_region)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);

  const void* undefined;  // the impl of every undefined tensor
};

using CurrentStream = int32_t (*)(int32_t device, void** stream);

int count_libraries();

// These fail with FLASHATTN_UNAVAILABLE if PyTorch is not loaded, or lacks a function.
const Libtorch& libtorch();
CurrentStream current_cuda_stream();

}  // namespace flashattn::torch
