// A transposing copy on a CPU. copy_() takes one element from each row in turn, and rows whose
// length is a multiple of a power of two evict each other from the caches before their next turn.
#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstring>

#include "common/backend.h"

namespace fastreg::ops {

// The columns that are read in one walk down the rows: about a cache line.
constexpr int64_t kTransposeStrip = 16;

// Element (row, column) of one matrix goes to (column, row) of the other. Pitches are in bytes, and
// `T` is an integer of an element's size.
template <class T>
struct Transposition {
  typedef T Four __attribute__((vector_size(4 * sizeof(T))));
  static constexpr int64_t kSize = sizeof(T), kRowsAhead = 8;

  char* to;
  const char* from;
  int64_t to_pitch, from_pitch;

  FASTREG_INLINE const char* source(int64_t row, int64_t column) const {
    return from + row * from_pitch + column * kSize;
  }

  FASTREG_INLINE char* target(int64_t row, int64_t column) const {
    return to + column * to_pitch + row * kSize;
  }

  FASTREG_INLINE void copy_four_by_four(int64_t row, int64_t column) const {
    Four a, b, c, d;
    std::memcpy(&a, source(row, column), sizeof(Four));
    std::memcpy(&b, source(row + 1, column), sizeof(Four));
    std::memcpy(&c, source(row + 2, column), sizeof(Four));
    std::memcpy(&d, source(row + 3, column), sizeof(Four));
    const Four low_ab = __builtin_shufflevector(a, b, 0, 4, 1, 5);
    const Four low_cd = __builtin_shufflevector(c, d, 0, 4, 1, 5);
    const Four high_ab = __builtin_shufflevector(a, b, 2, 6, 3, 7);
    const Four high_cd = __builtin_shufflevector(c, d, 2, 6, 3, 7);
    const Four first = __builtin_shufflevector(low_ab, low_cd, 0, 1, 4, 5);
    const Four second = __builtin_shufflevector(low_ab, low_cd, 2, 3, 6, 7);
    const Four third = __builtin_shufflevector(high_ab, high_cd, 0, 1, 4, 5);
    const Four fourth = __builtin_shufflevector(high_ab, high_cd, 2, 3, 6, 7);
    std::memcpy(target(row, column), &first, sizeof(Four));
    std::memcpy(target(row, column + 1), &second, sizeof(Four));
    std::memcpy(target(row, column + 2), &third, sizeof(Four));
    std::memcpy(target(row, column + 3), &fourth, sizeof(Four));
  }

  FASTREG_INLINE void copy(int64_t rows, int64_t columns) const {
    const int64_t whole_rows = rows / 4 * 4;
    const int64_t whole_columns = columns / 4 * 4;
    for (int64_t begin = 0; begin < whole_columns; begin += kTransposeStrip) {
      const int64_t end = std::min(begin + kTransposeStrip, whole_columns);
      for (int64_t row = 0; row < whole_rows; row += 4) {
        const int64_t ahead = std::min(row + kRowsAhead, rows - 4);
        for (int k = 0; k < 4; ++k) __builtin_prefetch(source(ahead + k, end - 1));
        for (int64_t column = begin; column < end; column += 4) copy_four_by_four(row, column);
      }
    }
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = column < whole_columns ? whole_rows : 0; row < rows; ++row) {
        std::memcpy(target(row, column), source(row, column), kSize);
      }
    }
  }

  // TensorIterator's two-dimensional loop. Each dimension has the target's stride, then the
  // source's.
  static void loop(char** data, const int64_t* strides, int64_t rows, int64_t columns) {
    const Transposition matrices{
        .to = data[0], .from = data[1], .to_pitch = strides[2], .from_pitch = strides[1]};
    matrices.copy(rows, columns);
  }
};

// The tensors have one shape and one dtype, of two or four bytes. `to` is dense, and `from` has a
// stride of 1 in what is the second innermost dimension of `to`.
inline void copy_transposed(const at::Tensor& to, const at::Tensor& from) {
  auto elements = at::TensorIteratorConfig().add_output(to).add_const_input(from).build();
  auto* loop = to.itemsize() == 2 ? &Transposition<uint16_t>::loop : &Transposition<uint32_t>::loop;
  elements.for_each(at::TensorIteratorBase::loop2d_t(loop));
}

}  // namespace fastreg::ops
