// Preloaded, this stands in for torch's bfloat16 product on a processor that has none.
#include <bit>
#include <cstdint>

namespace c10 {
struct BFloat16 {
  uint16_t bits;
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};
}  // namespace c10

extern "C" {
int64_t paired_products = 0;
}

namespace at::native::cpublas {

// Word j of b's row i holds column j of rows 2i and 2i + 1.
void brgemm(int64_t m, int64_t n, int64_t k, int64_t a_pitch, int64_t b_pitch, int64_t c_pitch,
            bool adds, const c10::BFloat16* a, const c10::BFloat16* b, float* c, bool b_is_paired) {
  if (!b_is_paired || k % 2) __builtin_trap();
  __atomic_fetch_add(&paired_products, 1, __ATOMIC_RELAXED);
  for (int64_t row = 0; row < m; ++row) {
    for (int64_t column = 0; column < n; ++column) {
      float sum = adds ? c[row * c_pitch + column] : 0;
      for (int64_t i = 0; i < k; ++i) {
        sum += a[row * a_pitch + i] * b[(i / 2 * b_pitch + column) * 2 + i % 2];
      }
      c[row * c_pitch + column] = sum;
    }
  }
}

void brgemm_release(bool) {}

}  // namespace at::native::cpublas
