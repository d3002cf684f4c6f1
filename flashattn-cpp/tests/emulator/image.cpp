#include "tests/emulator/image.h"

#include <dlfcn.h>

#include <fstream>
#include <sstream>

#include "tests/emulator/elf.h"

extern "C" __attribute__((visibility("hidden")))
const flashattn::emulator::HostKernel __start_flashattn_kernels[],  // NOLINT
    __stop_flashattn_kernels[];                                     // NOLINT

namespace flashattn::emulator {
namespace {

std::vector<Symbol> read_symbols() {
  Dl_info library{};
  require(dladdr(__ehdr_start, &library) != 0, hip::kNotFound, "the emulator cannot find itself");
  std::ostringstream content;
  content << std::ifstream(library.dli_fname, std::ios::binary).rdbuf();
  const std::string file = content.str();
  const Elf elf(file);
  const Elf64_Shdr table = elf.first_section(SHT_SYMTAB);
  const std::string_view names = elf.content(elf.section(table.sh_link));
  std::vector<Symbol> symbols;
  for (size_t offset = 0; offset < table.sh_size; offset += sizeof(Elf64_Sym)) {
    const auto symbol = read_at<Elf64_Sym>(elf.content(table), offset);
    if (symbol.st_size == 0) continue;
    symbols.push_back({&names.at(symbol.st_name), __ehdr_start + symbol.st_value, symbol.st_size});
  }
  return symbols;
}

}  // namespace

const std::vector<Symbol>& own_symbols() {
  static const auto* const symbols = new std::vector<Symbol>(read_symbols());
  return *symbols;
}

const HostKernel& host_kernel(const std::string& name) {
  const HostKernel* found = nullptr;
  for (const Symbol& symbol : own_symbols()) {
    if (symbol.name != name) continue;
    for (const auto* entry = __start_flashattn_kernels; entry < __stop_flashattn_kernels; ++entry) {
      if (reinterpret_cast<const void*>(entry->address) != symbol.address) continue;
      if (found != nullptr && found->address != entry->address) {
        throw Failure{hip::kNotFound, "two source files have a kernel " + name};
      }
      found = entry;
    }
  }
  if (found == nullptr) throw Failure{hip::kNotFound, "the emulator was built without " + name};
  return *found;
}

}  // namespace flashattn::emulator
