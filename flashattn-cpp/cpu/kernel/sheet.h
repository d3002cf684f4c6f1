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

}  // namespace flashattn::cpu::FA_TARGET
