#include "cpu/matrix.h"

#include "cpu/shuffle.h"

// From ATen/native/CPUBlas.h, which takes longer to parse than all of this takes to compile.
namespace at::native::cpublas {
void brgemm(int64_t m, int64_t n, int64_t k, int64_t a_pitch, int64_t b_pitch, int64_t c_pitch,
            bool adds, const float* a, const float* b, float* c, bool b_is_paired);
void brgemm(int64_t m, int64_t n, int64_t k, int64_t a_pitch, int64_t b_pitch, int64_t c_pitch,
            bool adds, const c10::BFloat16* a, const c10::BFloat16* b, float* c, bool b_is_paired);
void brgemm_release(bool b_is_paired);
}  // namespace at::native::cpublas

namespace fastreg::cpu {
namespace {

namespace blas = at::native::cpublas;

// A mask may be float32 beside doubles. No other dtypes of two arithmetic types meet.
template <class A, class F>
void with_type(DType dtype, F f) {
  Types::with(dtype, [&]<class T>(T t) {
    if constexpr (std::is_same_v<Arithmetic<T>, A> || std::is_same_v<T, float>) f(t);
  });
}

// Four floats from each of as many rows as fill a vector, which are `pitch` apart.
template <int kFloats = kLanes<float>>
FASTREG_INLINE Vec<float, kFloats> load_quads(const float* from, int64_t pitch) {
  if constexpr (kFloats == 4) {
    return detail::get<Vec<float, 4>>(from);
  } else {
    const auto low = load_quads<kFloats / 2>(from, pitch);
    const auto high = load_quads<kFloats / 2>(from + kFloats / 8 * pitch, pitch);
    return [=]<int... I>(std::integer_sequence<int, I...>) FASTREG_LAMBDA {
      return __builtin_shufflevector(low, high, I...);
    }(std::make_integer_sequence<int, kFloats>{});
  }
}

// In each four lanes, takes runs of kRun from a and b in turn, from lane kFirst on.
template <int kRun, int kFirst>
FASTREG_INLINE Vec<float> zip(Vec<float> a, Vec<float> b) {
  return shuffle<[](int l) {
    const int run = l % 4 / kRun;
    return run % 2 * kLanes<float> + l / 4 * 4 + kFirst + run / 2 * kRun + l % kRun;
  }>(a, b);
}

// Four columns of a vector's worth of rows. No shuffle crosses 16 bytes, which would be slow.
FASTREG_INLINE void transpose_strip(const float* from, int64_t from_pitch, float* to,
                                    int64_t to_pitch) {
  const auto row = [=](int r)
                       FASTREG_LAMBDA { return load_quads(from + r * from_pitch, 4 * from_pitch); };
  const Vec<float> early_01 = zip<1, 0>(row(0), row(1));
  const Vec<float> early_23 = zip<1, 0>(row(2), row(3));
  const Vec<float> late_01 = zip<1, 2>(row(0), row(1));
  const Vec<float> late_23 = zip<1, 2>(row(2), row(3));
  store(to, zip<2, 0>(early_01, early_23));
  store(to + to_pitch, zip<2, 2>(early_01, early_23));
  store(to + 2 * to_pitch, zip<2, 0>(late_01, late_23));
  store(to + 3 * to_pitch, zip<2, 2>(late_01, late_23));
}

Matrix<float> as_bfloat16(Matrix<float> m, float* to) {
  for (int64_t row = 0; row < m.rows; ++row) {
    auto* const narrow = reinterpret_cast<BFloat16*>(to + row * m.pitch);
    for (int64_t c = 0; c < m.columns; c += kWidth<float>) store(narrow + c, load(m[row] + c));
  }
  return {to, m.rows, m.columns, m.pitch};
}

// Word c of row r gets column c of rows 2r and 2r + 1, as the processor's dot product takes them.
Matrix<float> as_bfloat16_pairs(Matrix<float> m) {
  using V = Vec<float>;
  const auto bits = [](const float* from) FASTREG_LAMBDA {
    return detail::Format<BFloat16>::round_upper(load_as<V>(from));
  };
  for (int64_t row = 0; row < m.rows; row += 2) {
    for (int64_t c = 0; c < m.columns; c += kLanes<float>) {
      detail::put(m[row / 2] + c, bits(m[row] + c) >> 16 | (bits(m[row + 1] + c) & 0xffff0000));
    }
  }
  return m;
}

void multiply_bfloat16(Matrix<float> left, Matrix<float> right, Matrix<float> out, bool adds) {
  blas::brgemm(out.rows, out.columns, left.columns, 2 * left.pitch, right.pitch, out.pitch, adds,
               reinterpret_cast<BFloat16*>(left.data), reinterpret_cast<BFloat16*>(right.data),
               out.data, /*b_is_paired=*/true);
}

// By trying one: torch's own could_pack() denies it on processors where it works.
bool multiplies_bfloat16() {
  constexpr int64_t kSide = kMatrixStep;
  float values[3][kSide * kSide] = {};
  const Matrix<float> identity{values[0], kSide, kSide, kSide};
  const Matrix<float> numbers{values[1], kSide, kSide, kSide};
  const Matrix<float> product{values[2], kSide, kSide, kSide};
  for (int i = 0; i < kSide; ++i) identity[i][i] = 1;
  for (int i = 0; i < kSide * kSide; ++i) numbers.data[i] = i;
  try {
    multiply_bfloat16(as_bfloat16(identity, identity.data), as_bfloat16_pairs(numbers), product,
                      /*adds=*/false);
    blas::brgemm_release(true);
  } catch (const std::exception&) {
    return false;
  }
  return count_scalars(kSide * kSide, [&](int64_t i) { return product.data[i] != i; }) == 0;
}

// torch exports no such kernel for doubles. `out` has an even number of rows.
void multiply_doubles(Matrix<double> left, Matrix<double> right, Matrix<double> out, bool adds) {
  using V = Vec<double>;
  constexpr int kVectors = kMatrixStep / kLanes<double>;
  for (int64_t c = 0; c < out.columns; c += kMatrixStep) {
    for (int64_t row = 0; row < out.rows; row += 2) {
      const auto place = [=](int j) FASTREG_LAMBDA {
        return reinterpret_cast<V*>(out[row + j % 2] + c) + j / 2;
      };
      V sums[2 * kVectors];
      FASTREG_UNROLL
      for (int j = 0; j < 2 * kVectors; ++j) sums[j] = adds ? *place(j) : V{};
      for (int64_t k = 0; k < left.columns; ++k) {
        const V* const from = reinterpret_cast<const V*>(right[k] + c);
        FASTREG_UNROLL
        for (int j = 0; j < 2 * kVectors; ++j) {
          sums[j] = madd(splat<V>(left[row + j % 2][k]), from[j / 2], sums[j]);
        }
      }
      FASTREG_UNROLL
      for (int j = 0; j < 2 * kVectors; ++j) *place(j) = sums[j];
    }
  }
}

// Calls f(first) with a pointer to the window's first element, if A is its arithmetic type.
template <class A, class F>
void with_elements(const Window& window, F f) {
  Types::with(window.of.dtype, [&]<class T>(T) {
    if constexpr (std::is_same_v<Arithmetic<T>, A>)
      f(static_cast<T*>(window.of.data) + window.offset);
  });
}

}  // namespace

template <class A>
void read_window(const Window& from, Matrix<A> to) {
  const int64_t columns = from.columns;
  const int64_t row_stride = from.of.row_stride;
  const int64_t column_stride = from.of.column_stride;
  with_type<A>(from.of.dtype, [&]<class T>(T) {
    const T* source = static_cast<const T*>(from.of.data) + from.offset;
    for (int64_t row = 0; row < from.rows; ++row, source += row_stride) {
      A* const target = to[row];
      int64_t done = 0;
      if constexpr (std::is_same_v<Arithmetic<T>, A>) {
        for (; column_stride == 1 && done < columns; done += kLanes<A>) {
          const int n = std::min<int64_t>(columns - done, kLanes<A>);
          prefetch(source, 8 * row_stride + done);
          store(target + done, load_as<Vec<A>>(source + done, n));
        }
      }
      for (; done < columns; ++done) target[done] = static_cast<A>(source[done * column_stride]);
      for (; done < to.columns; ++done) target[done] = 0;
    }
  });
  to.clear(from.rows);
}

template <class A>
void write_window(Matrix<A> from, const A* factors, int64_t factor_stride, const Window& to) {
  const int64_t row_stride = to.of.row_stride;
  with_elements<A>(to, [&](auto* target) {
    for (int64_t row = 0; row < to.rows; ++row, target += row_stride) {
      const A factor = factors[row * factor_stride];
      for_each_vector<Vec<A>>(0, to.columns, [=](int64_t c, int n) FASTREG_LAMBDA {
        prefetch(target, 8 * row_stride + c);
        store(target + c, load_as<Vec<A>>(from[row] + c) * factor, n);
      });
    }
  });
}

template <class A>
void dot_rows(Matrix<A> left, const Window& right, Matrix<A> out) {
  using V = Vec<A>;
  const int64_t stride = right.of.row_stride;
  const int64_t size = right.columns;
  out.clear();
  with_elements<A>(right, [&](const auto* source) {
    for (int64_t k = 0; k < right.rows; ++k, source += stride) {
      for (int64_t row = 0; row < out.rows; ++row) {
        V sum{};
        for_each_vector<V>(0, size, [&](int64_t c, int n) FASTREG_LAMBDA {
          prefetch(source, 8 * stride + c);
          sum = madd(load_as<V>(left[row] + c), load_as<V>(source + c, n), sum);
        });
        out[row][k] = sum_lanes(sum);
      }
    }
  });
}

template <class A>
void add_rows(Matrix<A> left, bool transposes, const Window& right, Matrix<A> out) {
  using V = Vec<A>;
  constexpr int W = kLanes<A>;
  const int64_t stride = right.of.row_stride;
  const int64_t terms = right.rows;
  const int64_t size = right.columns;
  const int64_t row_step = transposes ? 1 : left.pitch;
  const int64_t term_step = transposes ? left.pitch : 1;
  with_elements<A>(right, [&](const auto* source) {
    // Adds to `vectors` vectors of a row from column c on. Each has n lanes.
    const auto add = [=](auto vectors, int64_t row, int64_t c, int n) FASTREG_LAMBDA {
      V sums[vectors];
      FASTREG_UNROLL
      for (int j = 0; j < vectors; ++j) sums[j] = load_as<V>(out[row] + c + j * W);
      for (int64_t k = 0; k < terms; ++k) {
        const V factor = splat<V>(left.data[row * row_step + k * term_step]);
        FASTREG_UNROLL
        for (int j = 0; j < vectors; ++j) {
          const auto* const from = source + k * stride + c + j * W;
          prefetch(from, 8 * stride);
          sums[j] = madd(factor, load_as<V>(from, n), sums[j]);
        }
      }
      FASTREG_UNROLL
      for (int j = 0; j < vectors; ++j) store(out[row] + c + j * W, sums[j]);
    };
    for (int64_t row = 0; row < out.rows; ++row) {
      int64_t c = 0;
      for (; c + 4 * W <= size; c += 4 * W) add(std::integral_constant<int, 4>{}, row, c, W);
      for_each_vector<V>(c, size, [&](int64_t rest, int n) FASTREG_LAMBDA {
        add(std::integral_constant<int, 1>{}, row, rest, n);
      });
    }
  });
}

template <class A>
Matrix<A> transposed(Matrix<A> from, A* data, int64_t pitch) {
  const Matrix<A> to{data, from.columns, from.rows, pitch};
  if constexpr (std::is_same_v<A, float>) {
    // A cache line of rows by one of columns at a time, since either pitch may be a power of two.
    for (int64_t top = 0; top < from.rows; top += kMatrixStep) {
      for (int64_t left = 0; left < from.columns; left += kMatrixStep) {
        FASTREG_UNROLL
        for (int row = 0; row < kMatrixStep; ++row)
          prefetch(from[top + row], kMatrixStep * from.pitch + left);
        for (int64_t c = left; c < left + kMatrixStep; c += 4) {
          for (int64_t row = top; row < top + kMatrixStep; row += kLanes<float>) {
            transpose_strip(from[row] + c, from.pitch, to[c] + row, pitch);
          }
        }
      }
    }
  } else {
    for (int64_t c = 0; c < from.columns; ++c) {
      for (int64_t row = 0; row < from.rows; ++row) to[c][row] = from[row][c];
    }
  }
  return to;
}

template <class A>
Multiplier<A>::Multiplier(DType inputs, bool allows_onednn) : narrow_(false) {
  if (inputs != DType::BFloat16 || !allows_onednn) return;
  static const bool works = multiplies_bfloat16();
  narrow_ = works;
}

template <class A>
Multiplier<A>::~Multiplier() {
  if (narrow_) blas::brgemm_release(true);  // AMX's registers
}

template <class A>
Matrix<A> Multiplier<A>::left(Matrix<A> m, A* spare) const {
  if constexpr (std::is_same_v<A, float>) {
    if (narrow_) return as_bfloat16(m, spare);
  }
  return m;
}

template <class A>
Matrix<A> Multiplier<A>::right(Matrix<A> m) const {
  if constexpr (std::is_same_v<A, float>) {
    if (narrow_) return as_bfloat16_pairs(m);
  }
  return m;
}

template <class A>
void Multiplier<A>::multiply(Matrix<A> left, Matrix<A> right, Matrix<A> out, bool adds) const {
  if constexpr (std::is_same_v<A, double>) {
    multiply_doubles(left, right, out, adds);
  } else if (narrow_) {
    multiply_bfloat16(left, right, out, adds);
  } else {
    blas::brgemm(out.rows, out.columns, left.columns, left.pitch, right.pitch, out.pitch, adds,
                 left.data, right.data, out.data, /*b_is_paired=*/false);
  }
}

template class Multiplier<float>;
template class Multiplier<double>;
template void read_window(const Window&, Matrix<float>);
template void read_window(const Window&, Matrix<double>);
template void write_window(Matrix<float>, const float*, int64_t, const Window&);
template void write_window(Matrix<double>, const double*, int64_t, const Window&);
template void dot_rows(Matrix<float>, const Window&, Matrix<float>);
template void dot_rows(Matrix<double>, const Window&, Matrix<double>);
template void add_rows(Matrix<float>, bool, const Window&, Matrix<float>);
template void add_rows(Matrix<double>, bool, const Window&, Matrix<double>);
template Matrix<float> transposed(Matrix<float>, float*, int64_t);
template Matrix<double> transposed(Matrix<double>, double*, int64_t);

}  // namespace fastreg::cpu
