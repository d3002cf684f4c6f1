#include "tests/emulator/code_object.h"

#include "common/portability.h"
#include "tests/emulator/elf.h"

namespace flashattn::emulator {
namespace {

// A value in MessagePack, of the kinds that the metadata has. A map's items are key, value, key...
struct Value {
  uint64_t number = 0;
  std::string_view text = {};
  std::vector<Value> items = {};

  const Value& operator[](std::string_view key) const {
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      if (items[i].text == key) return items[i + 1];
    }
    throw Failure{hip::kInvalidImage, "a code object's metadata lacks " + std::string(key)};
  }
};

class Unpacker {
 public:
  explicit Unpacker(std::string_view bytes) : bytes_(bytes) {}

  Value value() {
    const uint64_t tag = number(1);
    if (tag < 0x80) return {tag};
    if (tag < 0x90) return list(2 * (tag - 0x80));
    if (tag < 0xA0) return list(tag - 0x90);
    if (tag < 0xC0) return text(tag - 0xA0);
    if (tag == 0xC2 || tag == 0xC3) return {tag - 0xC2};
    if (tag >= 0xCC && tag <= 0xCF) return {number(1 << (tag - 0xCC))};
    if (tag == 0xD9 || tag == 0xDA) return text(number(1 << (tag - 0xD9)));
    if (tag == 0xDC) return list(number(2));
    require(tag == 0xDE, hip::kInvalidImage, "a code object's metadata has an unknown tag");
    return list(2 * number(2));
  }

 private:
  uint64_t number(int bytes) {
    uint64_t x = 0;
    for (int i = 0; i < bytes; ++i) x = x << 8 | read_at<uint8_t>(bytes_, next_++);
    return x;
  }

  Value text(size_t bytes) {
    next_ += bytes;
    return {0, bytes_.substr(next_ - bytes, bytes)};
  }

  Value list(size_t count) {
    Value all;
    for (size_t i = 0; i < count; ++i) all.items.push_back(value());
    return all;
  }

  std::string_view bytes_;
  size_t next_ = 0;
};

std::string_view code_object(const char* bundle, const std::string& architecture) {
  constexpr std::string_view kMagic = "__CLANG_OFFLOAD_BUNDLE__";
  require(bundle != nullptr && std::strncmp(bundle, kMagic.data(), kMagic.size()) == 0,
          hip::kInvalidImage, "the image is not an uncompressed offload bundle");
  const char* next = bundle + kMagic.size();
  const auto take = [&next](size_t bytes) {
    return std::string_view((next += bytes) - bytes, bytes);
  };
  const auto number = [&take] { return read_at<uint64_t>(take(sizeof(uint64_t)), 0); };
  for (uint64_t entries = number(); entries > 0; --entries) {
    const uint64_t offset = number();
    const uint64_t bytes = number();
    if (take(number()) == "hipv4-amdgcn-amd-amdhsa--" + architecture)
      return {bundle + offset, bytes};
  }
  throw Failure{hip::kNoBinaryForGpu, "the bundle has no code for " + architecture};
}

}  // namespace

std::vector<KernelFacts> read_bundle(const void* image, const std::string& architecture) {
  const Elf elf(code_object(static_cast<const char*>(image), architecture));
  constexpr int kAbiOfVersion5 = 3;
  require(elf.header().e_ident[EI_ABIVERSION] <= kAbiOfVersion5, hip::kInvalidImage,
          "the code object is too new for the first releases of HIP 6");
  const std::string_view notes = elf.content(elf.first_section(SHT_NOTE));
  const auto note = read_at<Elf64_Nhdr>(notes, 0);
  const Value metadata =
      Unpacker(notes.substr(sizeof note + round_up(note.n_namesz, 4U), note.n_descsz)).value();
  std::vector<KernelFacts> kernels;
  for (const Value& kernel : metadata["amdhsa.kernels"].items) {
    kernels.push_back({std::string(kernel[".name"].text),
                       kernel[".max_flat_workgroup_size"].number,
                       kernel[".group_segment_fixed_size"].number,
                       {}});
    for (const Value& parameter : kernel[".args"].items) {
      if (parameter[".value_kind"].text.substr(0, 6) == "hidden") continue;
      kernels.back().parameters.push_back({parameter[".offset"].number, parameter[".size"].number});
    }
  }
  return kernels;
}

}  // namespace flashattn::emulator
