// Small matrices in working memory: copying them in and out, and multiplying them.
#pragma once

#include "cpu/memory.h"

namespace fastreg::cpu {

// Sizes are padded to multiples of this, so that every loop takes whole vectors.
inline constexpr int64_t kMatrixStep = 16;

// Part of one of a batch of matrices.
struct Window {
  const Matrices& of;
  int64_t offset;  // of its first element
  int64_t rows, columns;
};

template <class A>
struct Matrix {
  A* data;
  int64_t rows, columns;
  int64_t pitch;  // between rows

  A* operator[](int64_t row) const { return data + row * pitch; }
  void clear(int64_t first_row = 0) const {
    const Matrix m = *this;
    for (int64_t row = first_row; row < m.rows; ++row) {
      for (int64_t c = 0; c < m.columns; c += kWidth<A>) store(m[row] + c, Lanes<A>{});
    }
  }

  // Whether `window` has this shape and type as it lies, and so needs no copy.
  bool fits(const Window& window) const {
    const Matrices& of = window.of;
    return window.rows == rows && window.columns == columns && of.column_stride == 1 &&
           of.row_stride >= columns && of.row_stride < kLongestPitch &&
           of.dtype == DType::Float32 && std::is_same_v<A, float>;
  }

 private:
  static constexpr int64_t kLongestPitch = 1 << 16;  // oneDNN's offsets are 32-bit
};

// Widens `from` into the top left of `to`, and zeroes the rest.
template <class A>
void read_window(const Window& from, Matrix<A> to);

// Rounds the top left of `from` into `to`, with row r multiplied by factors[r * factor_stride].
template <class A>
void write_window(Matrix<A> from, const A* factors, int64_t factor_stride, const Window& to);

// Both sizes are multiples of kMatrixStep.
template <class A>
Matrix<A> transposed(Matrix<A> from, A* to, int64_t pitch);

// The next two are products with a few rows. They read `right` where it lies, which needs a column
// stride of 1.

// out = left right^T, with zeros in any further columns of `out`.
template <class A>
void dot_rows(Matrix<A> left, const Window& right, Matrix<A> out);

// out += left right, or with `transposes` the same of left^T.
template <class A>
void add_rows(Matrix<A> left, bool transposes, const Window& right, Matrix<A> out);

// Multiplies by oneDNN's small-matrix kernels, as torch exports them.
//
// Where the processor multiplies bfloat16, operands are first rounded to it, each side in a layout
// of its own. Elsewhere `left` and `right` leave them as they are.
template <class A>
class Multiplier {
 public:
  Multiplier(DType inputs, bool allows_onednn);
  ~Multiplier();

  bool rounds() const { return narrow_; }

  // The result may be in `spare`, which has room for `m`. That may be m.data.
  Matrix<A> left(Matrix<A> m, A* spare) const;
  Matrix<A> left(Matrix<A> m) const { return left(m, m.data); }
  // In place. `m` has an even number of rows.
  Matrix<A> right(Matrix<A> m) const;

  // out = left right, or out += that. The sizes are out's, and left's columns.
  void multiply(Matrix<A> left, Matrix<A> right, Matrix<A> out, bool adds) const;

 private:
  bool narrow_;
};

}  // namespace fastreg::cpu
