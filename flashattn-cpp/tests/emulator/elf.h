// Reads the sections of an ELF file that the build has made.
#pragma once

#include <elf.h>

#include <cstring>
#include <string_view>

#include "tests/emulator/failure.h"

namespace flashattn::emulator {

template <class Value>
Value read_at(std::string_view bytes, size_t offset) {
  require(offset <= bytes.size() && sizeof(Value) <= bytes.size() - offset, hip::kInvalidImage,
          "a binary is cut short");
  Value value;
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

class Elf {
 public:
  explicit Elf(std::string_view file) : file_(file), header_(read_at<Elf64_Ehdr>(file, 0)) {}

  const Elf64_Ehdr& header() const { return header_; }

  Elf64_Shdr section(size_t index) const {
    return read_at<Elf64_Shdr>(file_, header_.e_shoff + index * sizeof(Elf64_Shdr));
  }

  Elf64_Shdr first_section(uint32_t type) const {
    for (size_t index = 0; index < header_.e_shnum; ++index) {
      if (section(index).sh_type == type) return section(index);
    }
    throw Failure{hip::kInvalidImage, "a binary lacks its symbols or its notes"};
  }

  std::string_view content(const Elf64_Shdr& section) const {
    return file_.substr(section.sh_offset, section.sh_size);
  }

 private:
  std::string_view file_;
  Elf64_Ehdr header_;
};

}  // namespace flashattn::emulator
