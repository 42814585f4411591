// The norm of many gradients together.
#include "common/grad_norm.h"

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/tensor_list.h"

namespace fastreg::cpu {
namespace {

constexpr int64_t kPart = 8192;  // elements that one thread sums, whatever their number
constexpr int kChain = 32;       // terms that a lane adds before its sum moves to a double

template <class T>
__attribute__((noinline)) double sum_squares(const T* x, int64_t length, Arithmetic<T> scale) {
  using V = Wide<T>;
  constexpr int64_t kRun = kChain * kLanesOf<V>;
  Vec<double> total{};
  for (int64_t begin = 0; begin < length; begin += kRun) {
    V sum{};
    for_each_vector<V>(begin, std::min(begin + kRun, length), [&](int64_t i, int n) FASTREG_LAMBDA {
      const V scaled = read_ahead(x, i, n) * scale;
      sum = madd(scaled, scaled, sum);
    });
    total += widen_sum(sum);
  }
  return sum_lanes(total);
}

template <class T>
Squares squares_of(const T* x, int64_t length) {
  using A = Arithmetic<T>;
  const double plain = sum_squares(x, length, 1);
  return Squares::of<A>(plain, std::isfinite(plain) ? 0 : sum_squares(x, length, kShrink<A>));
}

}  // namespace

void grad_norm(const GradNorm& a, Context&) {
  std::vector<int64_t> first_part{0};
  for (const Gradient& t : a.tensors) {
    first_part.push_back(first_part.back() + ceil_div(t.numel, kPart));
  }
  std::vector<Squares> parts(first_part.back());
  const auto unit = [](const Gradient&) { return kPart; };
  for_each_share(a.tensors, kLightGrain, unit, [&](size_t k, int64_t begin, int64_t end) {
    const Array array = a.tensors[k].array;
    Types::with(array.dtype, [&]<class T>(T) {
      for (int64_t i = begin; i < end; i += kPart) {
        const T* const x = static_cast<const T*>(array.data) + i;
        parts[first_part[k] + i / kPart] = squares_of(x, std::min(kPart, end - i));
      }
    });
  });
  Squares total{};
  for (const Squares& part : parts) total += part;
  *a.norm = total.norm();
}

}  // namespace fastreg::cpu
