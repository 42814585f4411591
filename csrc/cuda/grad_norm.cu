// The norm of many gradients together: each block sums a chunk, and one block adds those sums up.
#include <algorithm>

#include "common/grad_norm.h"
#include "cuda/kernels.h"
#include "cuda/pack.cuh"
#include "cuda/tensor_list.cuh"

namespace fastreg::cuda {
namespace {

constexpr int kTurns = 8;  // packs for each thread
constexpr int64_t kNormChunk = kTurns * kThreads * kPack;

// It stays under 4 KB, since a launch copies all of it.
struct GradientList {
  static constexpr int kEntries = 140;
  int count;
  Squares* parts;  // one for each block
  uint32_t first_block[kEntries];
  Gradient entries[kEntries];
};

FASTREG_DEVICE Squares block_sum(Squares own) {
  const double plain = sum_over(kThreads, own.plain);
  return {plain, sum_over(kThreads, own.shrunk)};
}

// This thread's share of a chunk. Both sums are taken, since a branch would hold the loads back.
template <class T, class S>
FASTREG_DEVICE Squares thread_squares(const Gradient& g, int64_t start) {
  using A = Arithmetic<T>;
  constexpr int kTogether = S::kWhole ? 4 : 1;
  A plain = 0;
  A shrunk = 0;
  FASTREG_NO_UNROLL
  for (int turn = 0; turn < kTurns; turn += kTogether) {
    Stored<T> packs[kTogether];
    FASTREG_UNROLL
    for (int k = 0; k < kTogether; ++k) {
      const int64_t i = start + ((turn + k) * kThreads + threadIdx.x) * kPack;
      packs[k] = fetch<T>(g.array.data, S::within(i, 0, g.numel));
    }
    FASTREG_UNROLL
    for (int k = 0; k < kTogether; ++k) {
      const Lanes<A> x = packs[k].widen();
      FASTREG_EACH_LANE(l) {
        const A small = x[l] * kShrink<A>;
        plain = madd(x[l], x[l], plain);
        shrunk = madd(small, small, shrunk);
      }
    }
  }
  return Squares::of<A>(plain, shrunk);
}

__global__ void __launch_bounds__(kThreads, 4)
    squares_kernel(const __grid_constant__ GradientList list) {
  const int index = find_entry(list);
  const Gradient& g = list.entries[index];
  const int64_t start = (blockIdx.x - list.first_block[index]) * kNormChunk;
  const bool whole = start + kNormChunk <= g.numel && aligned(g.array.data);
  Squares own;
  Types::with(g.array.dtype, [&]<class T>(T) {
    own = whole ? thread_squares<T, FastSpan<T>>(g, start) : thread_squares<T, Span>(g, start);
  });
  const Squares sum = block_sum(own);
  if (threadIdx.x == 0) list.parts[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kThreads)
    merge_squares_kernel(const Squares* parts, int64_t count, double* norm) {
  Squares own{};
  for (int64_t i = threadIdx.x; i < count; i += kThreads) own += parts[i];
  const Squares sum = block_sum(own);
  if (threadIdx.x == 0) *norm = sum.norm();
}

}  // namespace

void grad_norm(const GradNorm& a, Context& context) {
  int64_t count = 0;
  for (const Gradient& g : a.tensors) count += ceil_div(g.numel, kNormChunk);
  Squares* const parts = allocate<Squares>(count, context);

  Squares* next = parts;
  for (auto rest = a.tensors; !rest.empty();) {
    GradientList list{.parts = next};
    int64_t blocks = 0;
    for (const Gradient& g : rest.first(std::min(rest.size(), std::size(list.entries)))) {
      list.first_block[list.count] = blocks;
      list.entries[list.count++] = g;
      blocks += ceil_div(g.numel, kNormChunk);
    }
    launch("the gradients' norm", squares_kernel, {blocks, kSharedBytes}, context, list);
    next += blocks;
    rest = rest.subspan(list.count);
  }
  launch("the gradients' norm", merge_squares_kernel, {1, kSharedBytes}, context, parts, count,
         a.norm);
}

}  // namespace fastreg::cuda
