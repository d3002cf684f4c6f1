#include "libtorch.h"

#include <dlfcn.h>
#include <link.h>

#include <string>
#include <string_view>
#include <vector>

#include "common/error.h"

namespace flashattn::torch {
namespace {

constexpr const char* kCpuLibrary = "libtorch_cpu.so";

// A JVM loads libraries for itself alone, so RTLD_DEFAULT does not see them.
std::vector<std::string> loaded_paths(std::string_view name) {
  std::vector<std::string> all;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* paths) {
        static_cast<std::vector<std::string>*>(paths)->emplace_back(info->dlpi_name);
        return 0;
      },
      &all);
  std::vector<std::string> found;
  for (const std::string& path : all) {
    if (path.compare(path.rfind('/') + 1, name.size(), name) == 0) found.push_back(path);
  }
  return found;
}

// Stays open, since PyTorch keeps our kernels.
class Library {
 public:
  explicit Library(const char* name) {
    const std::vector<std::string> paths = loaded_paths(name);
    if (paths.empty()) fail(FLASHATTN_UNAVAILABLE, "PyTorch's %s is not loaded", name);
    path_ = paths[0];
    if (paths.size() > 1) {
      fail(FLASHATTN_UNAVAILABLE, "both %s and %s are loaded; expected one PyTorch", path_.c_str(),
           paths[1].c_str());
    }
    handle_ = dlopen(path_.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (handle_ == nullptr) fail(FLASHATTN_UNAVAILABLE, "cannot open %s", path_.c_str());
  }

  template <class Pointer>
  void find_if_there(Pointer& symbol, const char* name) const {
    symbol = reinterpret_cast<Pointer>(dlsym(handle_, name));
  }

  template <class Pointer>
  void find(Pointer& symbol, const char* name) const {
    find_if_there(symbol, name);
    if (symbol == nullptr) {
      fail(FLASHATTN_UNAVAILABLE,
           "this version of PyTorch cannot be served; expected one like 2.7 to 2.13, but %s lacks "
           "%s",
           path_.c_str(), name);
    }
  }

 private:
  std::string path_;
  void* handle_;
};

void find_shim(const Library& library, Libtorch& to) {
  library.find(to.new_library, "aoti_torch_library_init_impl");
  library.find(to.implement, "aoti_torch_library_impl");
  library.find(to.check, "aoti_torch_check");
  library.find(to.grad_mode, "aoti_torch_grad_mode_is_enabled");
  library.find(to.new_undefined, "aoti_torch_new_uninitialized_tensor");
  library.find(to.empty_strided, "aoti_torch_empty_strided");
  library.find(to.random_integers, "aoti_torch_cpu_randint_low_out");
  library.find(to.delete_tensor, "aoti_torch_delete_tensor_object");
  library.find(to.data, "aoti_torch_get_data_ptr");
  library.find(to.rank, "aoti_torch_get_dim");
  library.find(to.shape, "aoti_torch_get_sizes");
  library.find(to.strides, "aoti_torch_get_strides");
  library.find(to.storage_bytes, "aoti_torch_get_storage_size");
  library.find(to.storage_offset, "aoti_torch_get_storage_offset");
  library.find(to.type, "aoti_torch_get_dtype");
  library.find(to.device_type, "aoti_torch_get_device_type");
  library.find(to.device, "aoti_torch_get_device_index");
  library.find_if_there(to.delete_slot, "torch_delete_stable_ivalue");
}

void find_rest(const Library& library, Libtorch& to) {
  library.find(to.own_attention,
               "_ZN2at6native28scaled_dot_product_attention"
               "ERKNS_6TensorES3_S3_RKSt8optionalIS1_EdbS4_IdEb");
  library.find(to.own_choice,
               "_ZN2at4_ops17_fused_sdp_choice4call"
               "ERKNS_6TensorES4_S4_RKSt8optionalIS2_EdbS5_IdEb");
  library.find(to.dispatch_forward,
               "_ZN2at4_ops43_scaled_dot_product_flash_attention_for_cpu4call"
               "ERKNS_6TensorES4_S4_dbRKSt8optionalIS2_ES5_IdE");
  library.find(to.own_forward,
               "_ZN2at3cpu43_scaled_dot_product_flash_attention_for_cpu"
               "ERKNS_6TensorES3_S3_dbRKSt8optionalIS1_ES4_IdE");
  library.find(to.own_backward,
               "_ZN2at3cpu52_scaled_dot_product_flash_attention_for_cpu_backward"
               "ERKNS_6TensorES3_S3_S3_S3_S3_dbRKSt8optionalIS1_ES4_IdE");
  library.find(to.requires_grad, "_ZNK3c1010TensorImpl13requires_gradEv");
  library.find(to.context, "_ZN2at13globalContextEv");
  library.find(to.flash_enabled, "_ZNK2at7Context19userEnabledFlashSDPEv");
  library.find(to.deterministic, "_ZNK2at7Context23deterministicAlgorithmsEv");
  library.find(to.log_level, "FLAGS_caffe2_log_level");
  library.find(to.threads, "_ZN2at15get_num_threadsEv");
  library.find_if_there(to.parallel_region, "GOMP_parallel");
}

}  // namespace

int count_libraries() { return static_cast<int>(loaded_paths(kCpuLibrary).size()); }

const Libtorch& libtorch() {
  static const Libtorch functions = [] {
    const Library library(kCpuLibrary);
    Libtorch found{};
    find_shim(library, found);
    find_rest(library, found);
    Handle undefined = nullptr;
    if (found.new_undefined(&undefined) != 0) throw std::bad_alloc();
    found.undefined = undefined->impl;
    found.delete_tensor(undefined);
    return found;
  }();
  return functions;
}

CurrentStream current_cuda_stream() {
  static const CurrentStream function = [] {
    CurrentStream found = nullptr;
    Library("libtorch_cuda.so").find(found, "aoti_torch_get_current_cuda_stream");
    return found;
  }();
  return function;
}

}  // namespace flashattn::torch
