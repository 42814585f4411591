// Per-channel work on a dense array of shape (rows, channels, inner). The walks here know no
// formula. Work with no channels is walked as one channel.
//
// The channels are cut into slabs and each slab's packs into parts; a block takes one part of one
// slab. A slab is one channel if planes are large. Otherwise it is a few, and each thread stays in
// one column of packs. Either way a thread's lanes keep their channels, so coefficients and sums
// live in registers. Every sum has an order that the plan fixes: there is no floating-point atomic.
#pragma once

#include "cuda/pack.cuh"

namespace fastreg::cuda {

inline constexpr int kMaxSlab = 64;  // channels

struct Plan {
  struct Kernel {
    bool sums;     // over each channel, so that blocks which share one have to merge
    int resident;  // blocks on a multiprocessor
  };

  int64_t rows, channels, inner;
  bool planar;
  int slab_channels;
  Divisor slabs;
  Divisor width;  // packs in one row of a slab
  int workers;    // threads that take packs; a multiple of `width` unless planar
  int steps;      // packs for each of them
  int64_t parts;

  // A worker's next pack is `shift` columns across and `jump` elements further on, or `wrap` more
  // if that is past the end of its row.
  int shift;
  int64_t jump, wrap;
  Divisor per_step;   // workers
  Divisor per_plane;  // inner
  int block_lanes;    // that belong to one channel; a planar worker's eight count as one

  Plan(int64_t numel, Axis axis, Kernel kernel);

  FASTREG_INLINE int64_t row_length() const { return channels * inner; }
  FASTREG_INLINE int64_t blocks() const { return slabs.value() * parts; }
  FASTREG_INLINE int block_packs() const { return steps * workers; }
  // Whether some packs are partial.
  bool ragged() const { return (planar ? inner : row_length()) % kPack != 0; }

  // Whether a walk of these arrays may use WholeSpan.
  template <class... Arrays>
  bool is_whole_in(Arrays... arrays) const {
    return !ragged() && width.value() < INT32_MAX - kThreads && aligned(arrays.data...);
  }

  // Threads that share a byte of the mask set their bits with atomics, so it has to start as zeros.
  void prepare_mask(const Mask& mask, Context& context) const;
};

// The shared memory that a block takes `kSums` sums in.
template <class A, int kSums>
struct SumSpace {
  double totals[kSums][kMaxSlab];
  A cells[kSums][kThreads * kPack + kMaxSlab];
};

// How many threads add up each of `count` series, if a block is to do all at once.
FASTREG_INLINE int team_for(int count) {
  int team = kWarp;
  while (team * count > kThreads) team /= 2;
  return team;
}

// A block's share of a plan.
class Tile {
 public:
  FASTREG_DEVICE Tile(const Plan& plan, uint32_t block)
      : plan(plan),
        part(plan.slabs.quotient(block)),
        first(plan.slabs.remainder(block) * plan.slab_channels),
        channels(plan.channels - first < plan.slab_channels ? plan.channels - first
                                                            : plan.slab_channels) {}

  const Plan& plan;
  const uint32_t part;
  const int64_t first;  // channel
  const int channels;

  // Thread c looks after the slab's channel c.
  FASTREG_DEVICE bool has_channel() const { return threadIdx.x < channels; }
  FASTREG_DEVICE int64_t channel() const { return first + threadIdx.x; }

  FASTREG_DEVICE int64_t first_pack() const { return int64_t{part} * plan.block_packs(); }

  // Each lane's value of an array with one for each of the slab's channels.
  template <class A>
  FASTREG_DEVICE Lanes<A> spread(const A* values) const {
    Lanes<A> lanes;
    if (plan.planar) {
      FASTREG_EACH_LANE(l) lanes[l] = values[0];
    } else {
      for_each_lane([&](int l, int c, int) { lanes[l] = c < channels ? values[c] : 0; });
    }
    return lanes;
  }

  // How many elements of each of its channels the block has.
  FASTREG_DEVICE int64_t count() const {
    return elements_before(first_pack() + plan.block_packs()) - elements_before(first_pack());
  }

  // Adds up the threads' lanes by channel, into space.totals. The whole block must call it.
  template <class A, int kSums>
  FASTREG_DEVICE void total(const Lanes<A> (&lanes)[kSums], SumSpace<A, kSums>& space) const {
    const int pitch = plan.block_lanes | 1;  // odd, so that channels lie in different banks
    FASTREG_UNROLL
    for (int sum = 0; sum < kSums; ++sum) {
      const Lanes<A>& v = lanes[sum];
      A* const cells = space.cells[sum];
      if (plan.planar) {
        cells[threadIdx.x] = ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
      } else if (threadIdx.x < plan.workers) {
        for_each_lane([&](int l, int c, int place) {
          if (c < channels) cells[c * pitch + place] = v[l];
        });
      }
    }
    __syncthreads();
    add_up(space, plan.block_lanes, [&](int sum, int c) { return &space.cells[sum][c * pitch]; });
  }

  // Sets each of space.totals to the sum of the `count` values that start at terms(sum, c). The
  // whole block must call it.
  template <class A, int kSums, class Terms>
  FASTREG_DEVICE void add_up(SumSpace<A, kSums>& space, int count, Terms terms) const {
    constexpr int kTogether = 8;  // loads that are under way at once
    const int team = team_for(kSums * channels);
    const int series = threadIdx.x >> __popc(team - 1);
    const int member = threadIdx.x & (team - 1);
    const int c = series / kSums;
    const int sum = series % kSums;
    double total = 0;
    if (c < channels) {
      const auto* const values = terms(sum, c);
      FASTREG_NO_UNROLL
      for (int k = member; k < count; k += kTogether * team) {
        std::decay_t<decltype(*values)> loaded[kTogether];
        FASTREG_UNROLL
        for (int j = 0; j < kTogether; ++j) {
          loaded[j] = k + j * team < count ? values[k + j * team] : 0;
        }
        FASTREG_UNROLL
        for (int j = 0; j < kTogether; ++j) total += loaded[j];
      }
    }
    total = team_sum(total, team);
    if (c < channels && member == 0) space.totals[sum][c] = total;
    __syncthreads();
  }

 private:
  // Calls f(lane, its channel in the slab, its place among the block's lanes of that channel). Not
  // for a planar plan.
  template <class F>
  FASTREG_DEVICE void for_each_lane(F f) const {
    const int inner = plan.inner;
    const int row = plan.width.quotient(threadIdx.x);
    const int start = (threadIdx.x - row * static_cast<int>(plan.width.value())) * kPack;
    int c = plan.per_plane.quotient(start);
    int place = start - c * inner;
    FASTREG_EACH_LANE(l) {
      f(l, c, row * inner + place);
      if (++place == inner) {
        place = 0;
        ++c;
      }
    }
  }

  FASTREG_DEVICE int64_t elements_before(int64_t pack) const {
    const int64_t row = plan.width.quotient(pack);
    if (row >= plan.rows) return plan.rows * plan.inner;
    const int64_t lead = (row * plan.channels + first) * plan.inner % kPack;
    const int64_t column = plan.width.remainder(pack);
    return row * plan.inner + clamp<int64_t>(column * kPack - lead, 0, plan.inner);
  }
};

// A thread's way through its packs of a tile. fetch(step, span) loads one pack of each array.
//
// A batch of packs is loaded while the one before it is used. The constructor starts the first
// batch, which so overlaps with whatever the block has to work out before it can use any. Loading
// one pack at a time is no better: a warp that waits for one load waits for the later ones too.
template <class S, int kBatch, class Fetch>
class Walk {
 public:
  FASTREG_DEVICE Walk(const Tile& tile, Fetch fetch) : tile_(tile), fetch_(fetch) { restart(); }

  FASTREG_DEVICE void restart() {
    const Plan& plan = tile_.plan;
    const int64_t pack = tile_.first_pack() + threadIdx.x;
    const int64_t column = plan.width.remainder(pack);
    column_ = column;
    offset_ =
        plan.width.quotient(pack) * plan.row_length() + tile_.first * plan.inner + column * kPack;
    // The last slab may be narrower than the others.
    const bool works =
        threadIdx.x < plan.workers && (plan.planar || column * kPack < tile_.channels * plan.inner);
    const int ahead = clamp<int64_t>(plan.rows * plan.width.value() - pack, 0, plan.block_packs());
    steps_ = works ? plan.per_step.quotient(ahead + plan.workers - 1) : 0;
    load(0);
  }

  // Calls use(step, span, fetched) for each pack.
  template <class Use>
  FASTREG_DEVICE void for_each(Use use) {
    FASTREG_NO_UNROLL
    for (int step = 0; step < steps_; step += kBatch) {
      const Batch batch = next_;
      load(step + kBatch);
      FASTREG_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        const S s = batch.spans[k];
        if (step + k < steps_ && s.n > 0) use(step + k, s, batch.fetched[k]);
      }
    }
  }

 private:
  using Column = std::conditional_t<S::kWhole, int, int64_t>;

  struct Batch {
    S spans[kBatch];
    std::invoke_result_t<Fetch, int, S> fetched[kBatch];
  };

  FASTREG_DEVICE void load(int step) {
    FASTREG_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      const S s = next_.spans[k] = advance();
      if (step + k < steps_ && s.n > 0) next_.fetched[k] = fetch_(step + k, s);
    }
  }

  // Returns the next pack, and moves on.
  FASTREG_DEVICE S advance() {
    const Plan& plan = tile_.plan;
    const int64_t begin = offset_ - int64_t{column_} * kPack;
    // A plane's packs are the array's aligned ones, so only its first and last are partial.
    const int lead = !S::kWhole && plan.planar ? begin & (kPack - 1) : 0;
    const S s = S::within(offset_ - lead, begin, begin + tile_.channels * plan.inner);
    const Column width = plan.width.value();
    column_ += plan.shift;
    const bool wraps = column_ >= width;
    if (wraps) column_ -= width;
    offset_ += plan.jump;
    if (wraps) offset_ += plan.wrap;
    return s;
  }

  const Tile& tile_;
  Fetch fetch_;
  int steps_;
  int64_t offset_;  // of the next pack to load
  Column column_;   // its place in its row of the slab
  Batch next_ = {};
};

template <class S, int kBatch, class Fetch>
FASTREG_DEVICE Walk<S, kBatch, Fetch> start_walk(const Tile& tile, Fetch fetch) {
  return {tile, fetch};
}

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
