// Copies a Sheet to its transpose.
#pragma once

#include "cpu/kernel/sheet.h"

namespace flashattn::cpu::FA_TARGET {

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

// Transposes the kPerWord x kPerWord elements that each lane has in so many vectors.
template <int kPerWord, int kStep = kPerWord / 2>
FA_INLINE void transpose_within_words(Words* rows) {
  if constexpr (kStep > 0) {
    constexpr int kBits = 32 / kPerWord * kStep;
    constexpr uint32_t kLow = kBits == 16 ? 0x0000FFFFU : 0x00FF00FFU;
    FA_UNROLL
    for (int i = 0; i < kPerWord; ++i) {
      if ((i & kStep) != 0) continue;
      const Words a = rows[i];
      const Words b = rows[i + kStep];
      rows[i] = (a & kLow) | (b << kBits & ~kLow);
      rows[i + kStep] = (a >> kBits & kLow) | (b & ~kLow);
    }
    transpose_within_words<kPerWord, kStep / 2>(rows);
  }
}

// Transposes a square whose rows are one vector each. Pitches are in elements.
template <class Element>
FA_INLINE void transpose_square(Element* to, ptrdiff_t to_pitch, const Element* from,
                                ptrdiff_t from_pitch) {
  constexpr int kPerWord = sizeof(float) / sizeof(Element);
  Floats squares[kPerWord][kLanes];
  FA_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    Words rows[kPerWord];
    FA_UNROLL
    for (int j = 0; j < kPerWord; ++j, from += from_pitch) rows[j] = load<Words>(from);
    transpose_within_words<kPerWord>(rows);
    FA_UNROLL
    for (int j = 0; j < kPerWord; ++j) squares[j][i] = cast<Floats>(rows[j]);
  }
  FA_UNROLL
  for (int j = 0; j < kPerWord; ++j) {
    swap_quarters<kLanes / 2>(squares[j], EachLane{});
    FA_UNROLL
    for (int i = 0; i < kLanes; ++i) store(to + (i * kPerWord + j) * to_pitch, squares[j][i]);
  }
}

// Copies a sheet of one type in such squares, of which the last may overlap the one before. Returns
// false instead if it is narrower than one. A strip of them gathers in L1, so that the target is
// written in runs.
template <class Element>
FA_INLINE bool copy_squares(Sheet to, Sheet from, Sheet next) {
  constexpr int kSide = sizeof(Floats) / sizeof(Element);
  if (to.rows < kSide || from.rows < kSide) return false;
  const auto at = [](const Sheet& sheet, ptrdiff_t row, ptrdiff_t column) FA_INLINE_LAMBDA {
    return static_cast<Element*>(sheet.first_row.data) + row * sheet.pitch + column;
  };
  alignas(64) Element strip[kSide][kCopySide];
  for (int i = 0; i < to.rows; i += kSide) {
    const int first = lesser(i, to.rows - kSide);
    for (int j = 0; j < from.rows; j += kSide) {
      const int column = lesser(j, from.rows - kSide);
      for (int row = first; row < first + kSide; ++row)
        __builtin_prefetch(at(to, row, column), 0, 2);
      transpose_square(strip[0] + column, kCopySide, at(from, column, first), from.pitch);
    }
    for (int row = first; row < first + kSide; ++row) {
      const int ahead = row < next.rows ? next.first_row.count : 0;
      for (int j = 0; j < from.rows; j += kSide) {
        const int column = lesser(j, from.rows - kSide);
        if (j < ahead) __builtin_prefetch(at(next, row, j), 0, 2);
        store(at(to, row, column), load<Words>(strip[row - first] + column));
      }
    }
  }
  return true;
}

// For any types, and sides of up to kSheetSide.
inline void copy_as_words(const Sheet& to, const Sheet& from, const Sheet& next) {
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

// Up to kSheetSide rows and columns, from the given ones on.
FA_INLINE Sheet part_of(const Sheet& sheet, int row, int column) {
  Slice first_row = from_element(sheet.row(row), column);
  first_row.count = lesser(first_row.count, kSheetSide);
  return {first_row, sheet.pitch, lesser(sheet.rows - row, kSheetSide)};
}

inline void copy_transposed(const Sheet& to, const Sheet& from, const Sheet& next) {
  bool is_copied = false;
  if (to.first_row.type == from.first_row.type) {
    with_bits(to.first_row.type, [&](auto element) FA_INLINE_LAMBDA {
      is_copied = copy_squares<decltype(element)>(to, from, next);
    });
  }
  for (int i = 0; !is_copied && i < from.rows; i += kSheetSide) {
    for (int j = 0; j < to.rows; j += kSheetSide) {
      const bool is_in_next = i < next.rows && j < next.first_row.count;
      copy_as_words(part_of(to, j, i), part_of(from, i, j),
                    is_in_next ? part_of(next, i, j) : Sheet{});
    }
  }
}

}  // namespace flashattn::cpu::FA_TARGET
