// Per-channel work on a dense array of shape (rows, channels, inner). The walks here know no
// formula.
//
// The channels are cut into slabs and each slab's packs into parts; a block takes one part of one
// slab. A slab is one channel if planes are large. Otherwise it is a few, and each thread stays in
// one column of packs. Either way a thread's lanes keep their channels, so coefficients and sums
// live in registers. Every sum has an order that the plan fixes: there is no floating-point atomic.
#pragma once

#include "cuda/pack.cuh"

namespace fastreg::cuda {

inline constexpr int kMaxSlab = 64;   // channels
inline constexpr int kMaxSteps = 64;  // terms that a lane adds in float

struct Plan {
  int64_t rows, channels, inner;
  bool planar;
  int slab_channels;
  int64_t slabs;
  int64_t width;  // packs in one row of a slab
  int workers;    // threads that take packs; a multiple of `width` unless planar
  int steps;      // packs for each of them
  int64_t parts;

  Plan(int64_t numel, Axis axis);

  FASTREG_INLINE int64_t blocks() const { return slabs * parts; }
  // Whether some packs do not start on a byte of the mask.
  bool ragged() const { return planar ? inner % kPack != 0 : channels * inner % kPack != 0; }
};

// The shared memory that a block sums in.
template <class A>
struct SumSpace {
  double totals[2][kMaxSlab];
  A cells[kThreads * kPack];
};

// A block's share of a plan.
class Tile {
 public:
  FASTREG_DEVICE Tile(const Plan& plan, uint32_t block)
      : part(block / static_cast<uint32_t>(plan.slabs)),
        first((block - part * plan.slabs) * plan.slab_channels),
        channels(plan.channels - first < plan.slab_channels ? plan.channels - first
                                                            : plan.slab_channels),
        plan_(plan) {}

  const uint32_t part;
  const int64_t first;  // channel
  const int channels;

  // Each lane's value of an array with one for each of the slab's channels.
  template <class A>
  FASTREG_DEVICE Lanes<A> spread(const A* values) const {
    Lanes<A> lanes;
    const uint32_t inner = plan_.planar ? kPack : plan_.inner;
    const uint32_t start =
        plan_.planar ? 0 : threadIdx.x % static_cast<uint32_t>(plan_.width) * kPack;
    uint32_t c = start / inner, place = start % inner;
    FASTREG_EACH_LANE(l) {
      lanes[l] = c < channels ? values[c] : 0;
      if (++place == inner) place = 0, ++c;
    }
    return lanes;
  }

  // For each of this thread's packs, calls use(step, span, fetch(step, span)), with the fetches of
  // kBatch packs ahead of their uses.
  template <int kBatch, class Fetch, class Use>
  FASTREG_DEVICE void walk(Fetch fetch, Use use) const {
    if (threadIdx.x >= plan_.workers) return;
    const int64_t start = first_pack() + threadIdx.x, width = plan_.width;
    const int64_t row_length = plan_.channels * plan_.inner, run = channels * plan_.inner;
    const int64_t numel = plan_.rows * row_length;
    const int64_t jump = plan_.workers / width * row_length;
    const int shift = plan_.workers % width, snap = plan_.planar ? kPack - 1 : 0;
    int64_t begin = start / width * row_length + first * plan_.inner, column = start % width;

    for (int step = 0; step < plan_.steps; step += kBatch) {
      Span spans[kBatch];
      decltype(fetch(0, Span{})) fetched[kBatch];
      FASTREG_UNROLL
      for (int b = 0; b < kBatch; ++b) {
        // A plane's packs are the array's aligned ones, so only its first and last are partial.
        spans[b] = Span::within(begin - (begin & snap) + column * kPack, begin, begin + run);
        if (begin >= numel || step + b >= plan_.steps) spans[b].n = 0;
        fetched[b] = fetch(step + b, spans[b]);
        begin += jump, column += shift;
        if (column >= width) begin += row_length, column -= width;
      }
      FASTREG_UNROLL
      for (int b = 0; b < kBatch; ++b) {
        if (spans[b].n > 0) use(step + b, spans[b], fetched[b]);
      }
    }
  }

  // How many elements of each of its channels the block has.
  FASTREG_DEVICE int64_t count() const {
    return elements_before(first_pack() + plan_.steps * plan_.workers) -
           elements_before(first_pack());
  }

  // Adds up the threads' lanes by channel, into space.totals[which]. The whole block must call it.
  template <class A>
  FASTREG_DEVICE void total(const Lanes<A>& lanes, SumSpace<A>& space, int which) const {
    // The cells are a matrix in which each channel has `span` adjacent columns.
    uint32_t span = kThreads, rows = 1, pitch = 0;
    if (plan_.planar) {
      space.cells[threadIdx.x] = ((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) +
                                 ((lanes[4] + lanes[5]) + (lanes[6] + lanes[7]));
    } else {
      span = plan_.inner, pitch = plan_.width * kPack, rows = plan_.workers * kPack / pitch;
      FASTREG_EACH_LANE(l) space.cells[threadIdx.x * kPack + l] = lanes[l];
    }
    __syncthreads();
    int team = kWarp;
    while (team * channels > kThreads) team /= 2;
    const int c = threadIdx.x / team, member = threadIdx.x % team;
    double sum = 0;
    if (c < channels) {
      for (uint32_t k = member; k < rows * span; k += team) {
        sum += space.cells[k / span * pitch + c * span + k % span];
      }
    }
    sum = team_sum(sum, team);
    if (c < channels && member == 0) space.totals[which][c] = sum;
    __syncthreads();
  }

 private:
  FASTREG_DEVICE int64_t first_pack() const { return int64_t{part} * plan_.steps * plan_.workers; }

  FASTREG_DEVICE int64_t elements_before(int64_t pack) const {
    const int64_t row = pack / plan_.width, column = pack % plan_.width;
    if (row >= plan_.rows) return plan_.rows * plan_.inner;
    const int64_t lead = (row * plan_.channels + first) * plan_.inner % kPack;
    return row * plan_.inner + clamp<int64_t>(column * kPack - lead, 0, plan_.inner);
  }

  const Plan& plan_;
};

// Each part's sums, as [sum][channel][part] in global memory.
struct PartialSums {
  double* values;
  int64_t parts, series;  // series = sums * channels

  FASTREG_DEVICE double& at(int64_t index, int64_t part) const {
    return values[index * parts + part];
  }

  // One warp adds each series up, and its first lane calls done(index, total).
  template <class F>
  FASTREG_DEVICE void merge(F done) const {
    const int64_t warps = int64_t{gridDim.x} * (kThreads / kWarp);
    for (int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarp; index < series;
         index += warps) {
      double sum = 0;
      for (int64_t part = threadIdx.x % kWarp; part < parts; part += kWarp) sum += at(index, part);
      sum = team_sum(sum, kWarp);
      if (threadIdx.x % kWarp == 0) done(index, sum);
    }
  }

  static PartialSums allocate(const Plan& plan, int sums, Context& context) {
    const int64_t series = sums * plan.channels;
    return {static_cast<double*>(context.allocate(series * plan.parts * sizeof(double))),
            plan.parts, series};
  }
};

// Launches a kernel that merges `sums`, and writes series k to totals[k * stride].
void merge(PartialSums sums, Array totals, int64_t stride, Context& context);

}  // namespace fastreg::cuda
