// A block's LDS: the variables in the section flashattn_lds, and who has touched each byte.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" __attribute__((visibility("hidden"))) unsigned char __start_flashattn_lds[],  // NOLINT
    __stop_flashattn_lds[];                                                              // NOLINT

namespace flashattn::emulator::lds {

inline constexpr unsigned kBytes = 64 * 1024;

// For each byte of the section, a bit for each wave that has read or written it since the last
// barrier. Waves 8 apart share a bit. Bytes that the block may not use have all of both.
struct Marks {
  uint8_t* readers;
  uint8_t* writers;
  uint8_t own;  // the running wave's bit
  // That bit in every byte.
  uint64_t own_bits;
};

inline Marks marks;

void start_kernel(unsigned dynamic_bytes);
// Fills the block's LDS with NaN.
void start_block();
void pass_barrier();

inline void enter_wave(int wave) {
  marks.own = 1U << wave % 8;
  marks.own_bits = marks.own * 0x0101010101010101U;
}

// Stops the kernel if the bytes are out of bounds, or if only the order of the waves decides what
// is read. Else marks them.
void access(size_t offset, size_t bytes, bool write);

}  // namespace flashattn::emulator::lds
