// Moves Sheets to and from 32-bit words, and transposes them there.
#pragma once

#include "cpu/kernel/dequantise.h"
#include "cpu/kernel/prefetcher.h"

namespace flashattn::cpu::FA_TARGET {

// Joins a sheet's rows into one, if they follow each other.
FA_INLINE Sheet in_runs(Sheet sheet) {
  Slice& row = sheet.first_row;
  if (sheet.pitch != row.count * row.stride) return sheet;
  row.count *= sheet.rows;
  return {row, 0, lesser(sheet.rows, 1)};
}

// Calls move(slice, first) for each run of a sheet, whose words are packed from `first` on.
// Meanwhile it prefetches `ahead`.
template <class Move>
FA_INLINE void for_each_run(const Sheet& sheet, const Sheet& ahead, const Move& move) {
  const Sheet runs = in_runs(sheet);
  const Sheet later = in_runs(ahead);
  for (int i = 0; i < greater(runs.rows, later.rows); ++i) {
    if (i < later.rows) prefetch_row(later.row(i));
    if (i < runs.rows) move(runs.row(i), ptrdiff_t{i} * runs.first_row.count);
  }
}

__attribute__((noinline)) inline void read_sheet(const Sheet& from, float* to,
                                                 const Sheet& ahead = {}) {
  for_each_run(from, ahead,
               [&](Slice run, ptrdiff_t at) FA_INLINE_LAMBDA { read_row(run, to + at); });
}

__attribute__((noinline)) inline void write_sheet(const Sheet& to, const float* from,
                                                  const Sheet& ahead = {}) {
  for_each_run(to, ahead,
               [&](Slice run, ptrdiff_t at) FA_INLINE_LAMBDA { write_row(run, from + at); });
}

// Transposes `rows` by `columns` words in whole squares, so both arrays need room for those and a
// vector more. A square may spill into the start of the next row of `to`, which is written later.
__attribute__((noinline)) inline void transpose_words(float* to, ptrdiff_t to_pitch,
                                                      const float* from, ptrdiff_t from_pitch,
                                                      int rows, int columns) {
  for (ptrdiff_t column = 0; column < columns; column += kLanes) {
    for (ptrdiff_t row = (rows - 1) & -kLanes; row >= 0; row -= kLanes) {
      transpose(to + column * to_pitch + row, to_pitch, from + row * from_pitch + column,
                from_pitch);
    }
  }
}

// These two keep the bits of elements of any type, each in a word of its own.

template <class Element>
FA_INLINE void read_bits(Slice from, float* to) {
  const auto* elements = static_cast<const Element*>(from.data);
  const bool moved = move_vectors(from, [&](int i) FA_INLINE_LAMBDA {
    if constexpr (sizeof(Element) == 1) {
      store(to + i, widen_bytes<false>(reinterpret_cast<const char*>(elements + i)));
    } else if constexpr (sizeof(Element) == 2) {
      store(to + i, widen(load<Halves>(elements + i)));
    } else {
      store(to + i, load<Words>(elements + i));
    }
  });
  for (int i = 0; !moved && i < from.count; ++i) store<uint32_t>(to + i, elements[i * from.stride]);
}

template <class Element>
FA_INLINE void write_bits(Slice to, const float* from) {
  auto* elements = static_cast<Element*>(to.data);
  const bool moved = move_vectors(to, [&](int i) FA_INLINE_LAMBDA {
    const auto words = load<Words>(from + i);
    if constexpr (sizeof(Element) == 1) {
      store(elements + i, low_bytes(words));
    } else if constexpr (sizeof(Element) == 2) {
      store(elements + i, __builtin_convertvector(words, Halves));
    } else {
      store(elements + i, words);
    }
  });
  for (int i = 0; !moved && i < to.count; ++i) {
    elements[i * to.stride] = static_cast<Element>(load<uint32_t>(from + i));
  }
}

// Calls `body` with an unsigned integer of the type's size.
template <class Body>
FA_INLINE void with_bits(Type type, const Body& body) {
  if (bytes_of(type) == 1) return body(uint8_t{});
  if (bytes_of(type) == 2) return body(uint16_t{});
  body(uint32_t{});
}

inline void copy_transposed(const Sheet& to, const Sheet& from, const Sheet& next) {
  alignas(64) float rows[kSheetSide * kSheetSide + kLanes];
  alignas(64) float columns[kSheetSide * kSheetSide + kLanes];
  const auto turn = [&] { transpose_words(columns, from.rows, rows, to.rows, from.rows, to.rows); };
  if (to.first_row.type != from.first_row.type) {
    read_sheet(from, rows, to);
    turn();
    write_sheet(to, columns, next);
    return;
  }
  with_bits(to.first_row.type, [&](auto element) FA_INLINE_LAMBDA {
    using Element = decltype(element);
    for_each_run(from, to, [&](Slice run, ptrdiff_t at) FA_INLINE_LAMBDA {
      read_bits<Element>(run, rows + at);
    });
    turn();
    for_each_run(to, next, [&](Slice run, ptrdiff_t at) FA_INLINE_LAMBDA {
      write_bits<Element>(run, columns + at);
    });
  });
}

}  // namespace flashattn::cpu::FA_TARGET
