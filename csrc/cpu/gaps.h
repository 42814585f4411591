// Reading an array whose rows have gaps between them, with loops that take a dense one.
#pragma once

#include "cpu/channels.h"

namespace fastreg::cpu {

// Copies `count` elements together, from a column of one row on.
template <class T>
__attribute__((noinline)) void gather(const T* row, int64_t column, const Gaps gaps, int64_t count,
                                      T* to) {
  const int64_t head = std::min(gaps.length - column, count);
  to = std::copy_n(row + column, head, to);
  const int64_t rows = (count - head) / gaps.length;
  const int64_t tail = (count - head) % gaps.length;
  const int64_t ahead = round_up(2 * kLeadBytes / sizeof(T), std::max<int64_t>(gaps.pitch, 1));
  const int64_t length = gaps.length;
  constexpr int64_t kChunk = 16 / sizeof(T);
  for (int64_t r = 0; r < rows; ++r) {
    const T* const from = row + (r + 1) * gaps.pitch;
    for (int64_t k = 0; k < length; k += 4 * kChunk) prefetch(from, ahead + k);
    if (length < kChunk || length > 8 * kChunk) {
      std::memcpy(to + r * length, from, length * sizeof(T));
      continue;
    }
    for (int64_t k = 0; k < length; k += kChunk) {  // a call would cost more than the row
      const int64_t at = std::min<int64_t>(k, length - kChunk);
      std::memcpy(to + r * length + at, from + at, 16);
    }
  }
  if (tail) std::copy_n(row + (rows + 1) * gaps.pitch, tail, to + rows * gaps.length);
}

// Calls f(piece, from) for pieces that cover `tile`, where from[i] is element i for each i in the
// piece. Long rows are read where they are. What is short, or shares a vector with the next row, is
// first copied together.
template <class T, class F>
void across_gaps(const T* array, Gaps gaps, Tile tile, F f) {
  if (!gaps.length) return f(tile, array);
  constexpr int64_t kLong = 256;
  constexpr int64_t kBuffer = 2048;
  T buffer[kBuffer];
  for (int64_t run = 0; run < tile.count; ++run) {
    const int64_t begin = tile.begin + run * tile.stride;
    const int64_t end = begin + tile.length;
    for (int64_t i = begin, length; i < end; i += length) {
      const T* row = array + i / gaps.length * gaps.pitch;
      const int64_t column = i % gaps.length;
      const int64_t rest = gaps.length - column;
      const T* piece = buffer;
      if (rest >= std::min(end - i, kLong)) {
        length = rest >= end - i ? end - i : rest / kAlignment * kAlignment;
        piece = row + column;
      } else {
        length = std::min(end - i, gaps.length > kLong ? round_up(rest, kAlignment) : kBuffer);
        gather(row, column, gaps, length, buffer);
      }
      f(Tile{i, length}, piece - i);
    }
  }
}

}  // namespace fastreg::cpu
