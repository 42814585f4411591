// Reading an array whose rows have gaps between them, with loops that take a dense one.
#pragma once

#include "cpu/channels.h"

namespace fastreg::cpu {

// Calls f(piece, from) for pieces that cover `tile`, where from[i] is element i for each i in the
// piece. Long rows are read where they are. What is short, or shares a vector with the next row, is
// first copied together.
template <class T, class F>
void across_gaps(const T* array, Gaps gaps, Tile tile, F f) {
  if (!gaps.length) return f(tile, array);
  constexpr int64_t kLong = 256, kBuffer = 2048;
  T buffer[kBuffer];
  for (int64_t run = 0; run < tile.count; ++run) {
    const int64_t begin = tile.begin + run * tile.stride, end = begin + tile.length;
    for (int64_t i = begin, length; i < end; i += length) {
      const T* row = array + i / gaps.length * gaps.pitch;
      int64_t column = i % gaps.length;
      const int64_t rest = gaps.length - column;
      const T* piece = buffer;
      if (rest >= std::min(end - i, kLong)) {
        length = rest >= end - i ? end - i : rest / kAlignment * kAlignment;
        piece = row + column;
      } else {
        length = std::min(end - i, gaps.length > kLong ? round_up(rest, kAlignment) : kBuffer);
        for (int64_t done = 0, count; done < length; done += count, row += gaps.pitch, column = 0) {
          count = std::min(gaps.length - column, length - done);
          std::copy_n(row + column, count, buffer + done);
        }
      }
      f(Tile{i, length}, piece - i);
    }
  }
}

}  // namespace fastreg::cpu
